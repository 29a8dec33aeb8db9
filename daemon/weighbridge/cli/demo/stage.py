"""The demo's folder and processes."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from weighbridge.cli import terminal
from weighbridge.cli.children import Child
from weighbridge.cli.common import CliError, Status, line, progress
from weighbridge.cli.signals import Signals

PYTHON = Path(sys.executable).name
_LOG_LINES_SHOWN = 10
_KEPT = ("WEIGHBRIDGE_CACHE_DIR", "WEIGHBRIDGE_DEBUG")


class Stage:
    """Runs commands in one folder, and has `cleanup` stop all that it starts."""

    def __init__(self, folder: Path, cleanup: ExitStack, signals: Signals) -> None:
        self.folder = folder
        self._cleanup, self._signals = cleanup, signals
        # The user's own daemon, token and labels have no part in the demo.
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("WEIGHBRIDGE") or name in _KEPT
        }
        self.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])

    def start(self, name: str, module: str, *arguments: str) -> Child:
        with (self.folder / f"{name}.log").open("w") as log:
            command = [sys.executable, "-m", module, *arguments]
            return self._spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)

    def wait_for(self, name: str, child: Child, prefix: str) -> str:
        """The rest of the first line of the child's output that starts with `prefix`."""
        with progress() as shown:
            shown.update(f"starting the {name}")
            for text in child.stdout or ():
                if text.startswith(prefix):
                    return text.removeprefix(prefix).strip()
        raise CliError(f"the demo's {name} did not start:\n{self._log(name)}", Status.INCONCLUSIVE)

    def run(self, *words: str, expect: Status = Status.PASS) -> None:
        """Shows a command as a user would type it, runs it, and ends the demo if its exit status is another."""
        _show_command(words)
        command = [sys.executable, "-m", "weighbridge.cli", *words[1:]] if words[0] == "weighbridge" else list(words)
        status = self._spawn(command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT).wait()
        if terminal.stdout.error:
            raise CliError("the demo's output is no longer read", Status.INCONCLUSIVE)
        if status != expect:
            raise CliError(
                f"the demo failed: that should have exited with {expect:d}, not {status}\n{self._log('engine')}",
                Status.INCONCLUSIVE,
            )

    def ask(self, *arguments: str) -> Any:
        """What a `weighbridge` command prints with --json. Nothing is shown."""
        return json.loads(self.start("query", "weighbridge.cli", *arguments, "--json").communicate()[0])

    def _spawn(self, command: list[str], **streams: Any) -> Child:
        with self._signals.deferred():
            child = self._cleanup.enter_context(Child(command, cwd=self.folder, env=self.environment, **streams))
            self._cleanup.callback(child.stop)
        return child

    def _log(self, name: str) -> str:
        return "\n".join((self.folder / f"{name}.log").read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:])


def _show_command(words: tuple[str, ...], width: int = 76) -> None:
    """Long commands are continued as in a shell, and an option stays with its value."""
    phrases: list[str] = []
    for before, word in zip(("", *words), map(shlex.quote, words), strict=False):
        if before.startswith("-") and not word.startswith("-"):
            phrases[-1] += f" {word}"
        else:
            phrases.append(word)
    lines = ["$"]
    for phrase in phrases:
        if len(lines[-1]) + 1 + len(phrase) > width:
            lines[-1] += " \\"
            lines.append("   ")
        lines[-1] += f" {phrase}"
    line()
    for text in lines:
        line((text, "cyan"), wrap=False)
