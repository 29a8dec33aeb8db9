"""SGLang's own router, and steady traffic."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.sglang.helpers import eventually

SITE = Path(sys.prefix) / "router-site"
MAX_REQUESTS = 2000
# What `sglang_router.launch_router` does, without the imports of its Python stand-in.
LAUNCH = """
import argparse
from sglang_router.router import Router, RouterArgs
parser = argparse.ArgumentParser()
RouterArgs.add_cli_args(parser, use_router_prefix=False)
Router.from_args(RouterArgs.from_cli_args(parser.parse_args(), use_router_prefix=False)).start()
"""


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as door:
        return str(door.getsockname()[1])


@contextlib.contextmanager
def router(urls, folder):
    """Yields an HTTP client of a router that looks at each server's health every second."""
    port = _free_port()
    command = [sys.executable, "-c", LAUNCH, "--worker-urls", *urls, "--policy", "round_robin"]
    # Both of its listeners bind every interface by default.
    command += ["--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", _free_port()]
    command += ["--health-check-interval-secs", "1", "--worker-startup-check-interval", "1"]
    command += ["--health-failure-threshold", "1", "--health-success-threshold", "1"]
    command += ["--health-check-timeout-secs", "60"]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"PYTHONPATH": str(SITE), "HF_HUB_OFFLINE": "1"}
    with (
        (folder / "router.log").open("w") as log,
        subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):

        def is_ready():
            assert process.poll() is None, (folder / "router.log").read_text()
            with contextlib.suppress(httpx.TransportError):
                return len(healthy(http)) == len(urls)

        try:
            eventually(is_ready, 120)
            yield http
        finally:
            process.kill()


def healthy(http):
    """The servers that the router sends to."""
    return {worker["url"] for worker in http.get("/workers").json()["workers"] if worker["is_healthy"]}


@dataclass
class Reply:
    id: str
    tokens: list
    sent: float


class Traffic(threading.Thread):
    """Sends one request after another. `send(number)` returns the request's id and its tokens."""

    def __init__(self, send):
        super().__init__()
        self.replies, self._send, self._over, self._error = [], send, threading.Event(), None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self.join()
        assert self._error is None, self._error

    def run(self):
        try:
            for number in itertools.takewhile(lambda _: not self._over.wait(0.1), range(MAX_REQUESTS)):
                sent = time.time()
                self.replies.append(Reply(*self._send(number), sent))
        except Exception as error:
            self._error = error

    def next(self, count):
        """Waits for replies to requests that are sent from now on."""
        now = time.time()
        eventually(lambda: self._error or sum(reply.sent > now for reply in self.replies) >= count)
        assert self._error is None, self._error
        return [reply for reply in self.replies if reply.sent > now][:count]
