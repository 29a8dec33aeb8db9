"""Has the code of a commit write a store, and keeps it with that daemon's own account of it, for the tests.

python scripts/make_store_sample.py COMMIT
"""

import io
import os
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = ROOT / "tests/server/samples"


def fill(commit: str, folder: Path) -> None:
    """Runs with the commit's own daemon, agents and test helpers."""
    from tests.server.checkpoints import manifest_of, update
    from tests.server.helpers import Api
    from tests.support.daemon import Daemon
    from tests.support.toy_engine import ToyRank
    from weighbridge.v1 import checker_pb2

    with Daemon(folder, "--no-hub") as daemon, Api(daemon.address) as api, ExitStack() as stack:
        options = {"allow_reset": True, "weight_version": "1", "seed": 1, "labels": {"pool": "rollout"}}
        sound = [
            stack.enter_context(ToyRank(daemon.address, "sound", rank=rank, world_size=2, group_id="g", **options))
            for rank in range(2)
        ]
        wrong = stack.enter_context(ToyRank(daemon.address, "wrong", **options))
        for version in "12":
            manifest = manifest_of(wrong, folder, int(version))
            api.PublishManifest(key={"run": "grpo", "weight_version": version}, manifest=manifest)
        api.keep("sound")
        api.ResetTensors(engine="sound", request_id="first")
        api.compare("sound")
        api.Restore(engine="sound")
        api.compare("sound")
        update([*sound, wrong], "2", 2)
        api.Snapshot(engine="wrong")
        api.VerifyReplicas(engines=["sound", "wrong"])
        wrong.run("flip()")
        for engine in ("sound", "wrong"):
            api.Verify(engine=engine, published={"run": "grpo"})
        records = [
            api.ListHistory(id=one.id, document_of_rank=0 if one.kind in ("snapshot", "manifest") else None).records[0]
            for one in api.ListHistory(limit=100).records
        ]
        daemon.kill()

    with closing(sqlite3.connect(daemon.state_dir / "weighbridge.db")) as db:
        facts = {name: db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")}
        lines = [f"-- Written by the daemon of commit {commit}. Every later release must open it, so never edit this."]
        lines += [*(f"PRAGMA {name} = {value};" for name, value in facts.items()), *db.iterdump(), ""]
    sample = SAMPLES / f"store-{facts['user_version']}-{commit}.sql"
    sample.write_text("\n".join(lines))
    sample.with_suffix(".binpb").write_bytes(checker_pb2.ListHistoryResponse(records=records).SerializeToString())


def main(commit: str) -> None:
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as name, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tree = Path(name)
        tar.extractall(tree, filter="data")
        (tree / "sitecustomize.py").write_text("import socket\nsocket.gethostname = lambda: 'host'\n")
        path = os.pathsep.join(str(tree / part) for part in ("", "clients/python", "daemon", "tensorcast"))
        command = [sys.executable, Path(__file__).resolve(), commit, tree]
        subprocess.run(command, cwd=tree, env=os.environ | {"PYTHONPATH": path}, check=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        import weighbridge.server

        assert Path(weighbridge.server.__file__).is_relative_to(sys.argv[2]), "the commit's code is not in use"
        fill(sys.argv[1], Path(sys.argv[2]))
    else:
        main(*sys.argv[1:2] or sys.exit(__doc__))
