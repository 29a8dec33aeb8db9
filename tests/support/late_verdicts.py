"""A daemon whose next failure can be kept waiting, as one does that takes long to judge and to measure."""

import asyncio
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.server.helpers import eventually
from tests.support.daemon import SERVE


class LateVerdicts:
    def __init__(self, folder):
        self.prefix = sys.executable, "-m", __name__, folder
        self._folder = folder

    @contextmanager
    def held(self, cause):
        """The failure that follows from `cause()` is taken in when the block ends."""
        (self._folder / "hold").touch()
        result = cause()
        eventually((self._folder / "held").exists, seconds=120)
        try:
            yield result
        finally:
            (self._folder / "held").unlink()
            eventually((self._folder / "taken").exists, seconds=120)
            (self._folder / "taken").unlink()


def _serve(folder, command):
    from weighbridge.server.commands import checks

    observe = checks.observe

    async def late(*arguments):
        if arguments[-1].report.verdict != checks.pb.VERDICT_FAIL or not (folder / "hold").exists():
            return await observe(*arguments)
        held = (folder / "hold").rename(folder / "held")
        while held.exists():
            await asyncio.sleep(0.01)
        await observe(*arguments)
        return (folder / "taken").touch()

    checks.observe, sys.argv = late, command[2:]
    runpy.run_module(SERVE[2], run_name="__main__")


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), sys.argv[2:])
