"""What a command needs, in one place: options, output and exit statuses."""

from weighbridge.cli.files import check_writable, write_file, write_or_rescue
from weighbridge.cli.json_output import print_json
from weighbridge.cli.options import Daemon, EngineArgument, JsonOption, with_daemon
from weighbridge.cli.progress import Progress, progress
from weighbridge.cli.status import CliError, Status, status_of_code
from weighbridge.cli.terminal import Cell, complain, line, note, print_table, say, warn
from weighbridge.client.text import count, format_bytes, plain
from weighbridge.proto_json import to_dict

__all__ = [
    "Cell",
    "CliError",
    "Daemon",
    "EngineArgument",
    "JsonOption",
    "Progress",
    "Status",
    "check_writable",
    "complain",
    "count",
    "format_bytes",
    "line",
    "note",
    "plain",
    "print_json",
    "print_table",
    "progress",
    "say",
    "status_of_code",
    "to_dict",
    "warn",
    "with_daemon",
    "write_file",
    "write_or_rescue",
]
