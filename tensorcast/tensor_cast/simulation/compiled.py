"""Where the simulator's compiled modules lie. The build runs this file too, so it imports nothing of the package.

mypyc compiles them from the sources beside this file, which run as they are if that was not done. The folder is named
after those sources, so a build of other sources is never loaded.
"""

import zlib
from pathlib import Path

_HERE = Path(__file__).parent
_NAMES = ("cluster", "events", "kv_cache", "req", "router", "running_batch", "server", "timing")
SOURCES = [_HERE / f"{name}.py" for name in _NAMES] + sorted(_HERE.glob("schedulers/[a-z]*.py"))
FOLDER = _HERE / "_compiled" / f"{zlib.crc32(b''.join(path.read_bytes() for path in SOURCES)):08x}"
