"""Has a real engine's rank kill the daemon at the moment when a repair reaches a stage."""

import os

from tests.sglang.helpers import eventually
from weighbridge.agent.commands import Commands
from weighbridge.agent.recovery import flags

STAGES = ("quarantined", "planning", "about to write", "written", "verifying")


def kill_at(stage, pid, flag_folder):
    """Run it in the rank."""
    run, written = Commands.run, []

    def reached(now):
        if now == stage:
            Commands.run = run
            if stage in STAGES[:2]:  # These only read, so the daemon does not wait for the quarantine to be stored.
                eventually(lambda: flags.is_quarantined(flag_folder))
            os.kill(pid, 9)

    def staged(commands, command):
        if command.HasField("survey"):
            reached("verifying" if written else "quarantined")
        elif command.HasField("repair"):
            reached("planning" if command.repair.dry_run else "about to write")
        result = run(commands, command)
        if command.HasField("repair") and not command.repair.dry_run:
            written.append(True)
            reached("written")
        return result

    Commands.run = staged
