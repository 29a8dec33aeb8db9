"""The estimator's commands. `commands` declares them, and imports the module that does the work only when one runs."""

import typer

__all__ = ["COMMANDS", "register"]

COMMANDS = ("estimate", "plan", "rollout", "devices", "calibrate", "reconcile")


def register(app: typer.Typer) -> None:
    from weighbridge.cli.estimator import commands

    for name in COMMANDS:
        app.command()(getattr(commands, name))
