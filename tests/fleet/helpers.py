"""Toy engines under a real daemon. The run, the pool and the first engine all go by the test's name."""

import functools
import io
import json
import sqlite3
import subprocess
import sys
from contextlib import closing, redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from tests.server.checkpoints import manifest_of, update, write_checkpoint
from tests.server.helpers import FAIL, PASS
from tests.server.helpers import eventually as _eventually
from weighbridge.cli.main import main

WRONG = "layers.1.weight"
"""The tensor that a toy rank's `flip()` changes."""

eventually = functools.partial(_eventually, seconds=120)


class Fleet:
    def __init__(self, daemon, client, name, folder, start_ranks, flags):
        self.daemon, self.client, self.name, self.folder = daemon, client, name, folder
        self._start_ranks, self._flags, self._writer = start_ranks, flags, None
        self.selector = f"pool={name}"

    def start(self, suffix="", world_size=1, version="1", *, from_disk=False, **options):
        """An engine that holds the weights of seed `version`."""
        options = {"allow_quarantine": True, "labels": {"pool": self.name}, "seed": int(version or 0)} | options
        ranks = self._start_ranks(
            self.daemon.address,
            self.name + suffix,
            world_size,
            weight_version=version,
            env={"TMPDIR": str(self._flags)},
            **options,
        )
        self._writer = self._writer or ranks[0]
        if from_disk:
            self.update(ranks, version, from_disk=True)
        return ranks

    def checkpoint(self, seed):
        folder = self.folder / f"checkpoint-{seed}"
        return str(folder) if folder.exists() else write_checkpoint(self._writer, folder, int(seed))

    def manifest(self, seed):
        return manifest_of(self._writer, self.folder, int(seed))

    def publish(self, *versions):
        for version in versions:
            self.client.publish_manifest(self.manifest(version), version, run=self.name)

    def update(self, ranks, version, *, seed=None, from_disk=False):
        seed = int(version) if seed is None else seed
        update(ranks, version, seed, self.checkpoint(seed) if from_disk else "")

    def status(self, suffix=""):
        return next(one for one in self.client.status().engines if one.engine == self.name + suffix)

    def until_right(self, suffix=""):
        return eventually(lambda: (status := self.status(suffix)).verdict == PASS and not status.quarantined and status)

    def until_wrong(self, suffix=""):
        return eventually(lambda: (status := self.status(suffix)).verdict == FAIL and status)

    def incident(self, suffix=""):
        """The latest."""
        found = self.client.list_incidents(self.name + suffix)
        return self.client.get_incident(found[0].id) if found else None

    def events(self, suffix=""):
        incident = self.incident(suffix)
        return [event.kind for event in incident.events] if incident else []

    def restart(self):
        self.daemon.kill()
        self.daemon.start()

    def cli(self, *words):
        """Runs `weighbridge` in this process."""
        out, err, arguments = io.StringIO(), io.StringIO(), ["--address", self.daemon.address, *map(str, words)]
        with (
            redirect_stdout(out),
            redirect_stderr(err),
            mock.patch.object(sys, "argv", ["weighbridge", *arguments]),
            pytest.raises(SystemExit) as ending,
        ):
            main()
        return subprocess.CompletedProcess(arguments, ending.value.code, out.getvalue(), err.getvalue())

    def json(self, *words):
        ran = self.cli(*words, "--json")
        return ran.returncode, json.loads(ran.stdout)


def is_out(rank):
    return rank.run("agent.quarantined")


def holds(rank, seed):
    """Read in the rank, with no help from Weighbridge."""
    rank.run("from tests.support.toy_engine import toy_model")
    return rank.run(f"all(map(torch.equal, model.parameters(), toy_model({seed}).parameters()))")


def forget_repairs(daemon):
    """Stands for the hour after which an engine may be repaired three more times. The daemon must be down."""
    with closing(sqlite3.connect(daemon.state_dir / "weighbridge.db")) as db, db:
        db.execute(
            "UPDATE standings SET standing = CAST(json_set(CAST(standing AS TEXT), '$.repairs', json('[]')) AS BLOB)"
        )
