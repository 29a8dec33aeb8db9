"""`--json`: a command's result on stdout, or else its error."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from weighbridge.cli.terminal import write
from weighbridge.proto_json import to_dict

if TYPE_CHECKING:
    from google.protobuf.message import Message


@dataclass
class _Output:
    asked_for: bool = False
    begun: bool = False
    one_a_line: bool = False


_output = _Output()


def expect_json(arguments: list[str]) -> None:
    """Before the arguments are parsed, so that a mistake in them is JSON too. Those after `--` are not ours."""
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    _output.asked_for, _output.begun, _output.one_a_line = "--json" in own, False, False


def print_json(value: "Message | dict[str, Any]", one_line: bool = False) -> None:
    fields = value if isinstance(value, dict) else to_dict(value)
    _output.begun, _output.one_a_line = True, one_line
    write(json.dumps(fields, indent=None if one_line else 2) + "\n")


def print_error(code: str, message: str) -> None:
    """Nothing follows a whole document, which would then no longer parse."""
    if _output.asked_for and (_output.one_a_line or not _output.begun):
        print_json({"error": {"code": code, "message": message}}, one_line=True)
