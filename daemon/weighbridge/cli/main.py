"""Builds the `weighbridge` command, and sees to it that only a verdict ends it with status 0 or 1."""

import gc
import importlib
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from weighbridge.cli import estimator, terminal
from weighbridge.cli.json_output import expect_json, print_error
from weighbridge.cli.options import CONNECTION_OPTIONS
from weighbridge.cli.status import Status, report_error

# In the order of --help: each command's module under weighbridge.cli. The estimator's commands follow.
_COMMANDS = {
    "demo": "demo",
    "serve": "serve",
    "engines": "fleet.engines",
    "status": "fleet.overview",
    "guard": "fleet.guards",
    "incidents": "fleet.incidents",
    "quarantine": "fleet.recovery",
    "release": "fleet.recovery",
    "repair": "fleet.recovery",
    "verify": "checking.checks",
    "check": "checking.reload_check",
    "watch": "checking.watch",
    "manifest": "manifest",
    "snapshot": "checking.snapshots",
    "reset": "checking.snapshots",
    "compare": "checking.checks",
    "restore": "checking.snapshots",
    "drop": "checking.snapshots",
    "history": "fleet.history",
    "doctor": "doctor",
}

_GC_ALLOCATIONS = 50_000
"""Between collections. Imports make many objects and little garbage, and are most of a short command's time."""

_EPILOG = "Exit status: 0 pass, 1 the weights are wrong, 2 bad usage or input, 3 inconclusive or unreachable."


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        """Typer would put groups last."""
        names = super().list_commands(ctx)
        return [name for name in _COMMANDS if name in names] + [name for name in names if name not in _COMMANDS]

    def invoke(self, ctx: Any) -> Any:
        """Left to typer, a crash, a closed pipe or an end of file would exit with 1."""
        try:
            return super().invoke(ctx)
        except typer.Exit:
            raise
        except (Exception, KeyboardInterrupt) as error:
            if hasattr(error, "format_message"):
                error.exit_code = Status.USAGE  # type: ignore[union-attr]
                print_error("INVALID_ARGUMENT", error.format_message())
                raise
            raise typer.Exit(report_error(error)) from None


class _Command(TyperCommand):
    """Shows arguments as `ENGINE` and `[ENGINE]`. Typer's own form differs by release, and adds Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [parameter for parameter in self.params if parameter.param_type_name == "argument"]
        return ["[OPTIONS]", *(_name_of(each) if each.required else f"[{_name_of(each)}]" for each in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                sections["Arguments"].append((_name_of(parameter), getattr(parameter, "help", None) or ""))
            elif record := parameter.get_help_record(ctx):
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or "Options", []).append(record)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _name_of(argument: Any) -> str:
    return str(argument.metavar or argument.name.upper()).strip("[]")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        terminal.say(f"weighbridge {version('weighbridge')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", is_eager=True, callback=_print_version)
    ] = False,
) -> None:
    """Proves that a running engine holds the right weights, and predicts a model's speed and memory."""


def build_app(wanted: str = "") -> typer.Typer:
    """With the name of a command, only that one is built, which takes much less time."""
    app = typer.Typer(
        cls=_Commands,
        callback=_root,
        epilog=_EPILOG,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in [wanted] if wanted in _COMMANDS else [] if wanted in estimator.COMMANDS else _COMMANDS:
        module = importlib.import_module(f"weighbridge.cli.{_COMMANDS[name]}")
        if isinstance(command := getattr(module, name), dict):
            group = typer.Typer(help=module.HELP, no_args_is_help=True, rich_markup_mode=None)
            for word, subcommand in command.items():
                group.command(word, cls=_Command)(subcommand)
            app.add_typer(group, name=name)
        else:
            app.command(name)(command)
    if wanted not in _COMMANDS:
        estimator.register(app)
    named = [
        each for each in app.registered_commands if (each.name or getattr(each.callback, "__name__", None)) == wanted
    ]
    app.registered_commands = named or app.registered_commands
    for registered in app.registered_commands:
        registered.cls = _Command
    return app


def _command_first(arguments: list[str]) -> list[str]:
    """Makes `weighbridge --address A engines` mean `weighbridge engines --address A`, as with other clients."""
    position = 0
    while position < len(arguments) and arguments[position].partition("=")[0] in CONNECTION_OPTIONS:
        position += 1 if "=" in arguments[position] else 2
    arguments = [*arguments[position : position + 1], *arguments[:position], *arguments[position + 1 :]]
    return [arguments[0], *_command_first(arguments[1:])] if arguments[:1] == ["guard"] else arguments


def main() -> None:
    gc.set_threshold(_GC_ALLOCATIONS)
    # gRPC's own log lines repeat what our messages say, less clearly. os.environ stays as it is, for children.
    if "GRPC_VERBOSITY" not in os.environ:
        os.putenv("GRPC_VERBOSITY", "NONE")
    status: Any = Status.INCONCLUSIVE
    try:
        arguments = _command_first(sys.argv[1:])
        expect_json(arguments)
        if arguments and arguments[0] in ("estimate", "plan", "rollout"):
            # These multiply no large matrices, and NumPy's import would start a thread that spins for each core.
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        build_app(*arguments[:1])(arguments, prog_name="weighbridge")
    except SystemExit as ending:
        status = ending.code or 0
        # A library's sys.exit("message"), or typer's answer to a closed pipe, is no verdict either.
        if not isinstance(status, int):
            terminal.complain(str(status))
            status = Status.INCONCLUSIVE
        elif status == Status.FAIL and not isinstance(ending.__context__, typer.Exit):
            status = Status.INCONCLUSIVE
    except BaseException as error:
        status = report_error(error)
    lost = terminal.stdout.error
    if lost and not isinstance(lost, BrokenPipeError):
        terminal.complain(f"cannot write to standard output: {lost.strerror}")
        status = status or Status.USAGE
    sys.exit(status)
