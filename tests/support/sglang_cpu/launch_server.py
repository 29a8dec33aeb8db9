"""Starts SGLang on a CPU for the tests. A child that is spawned runs this file's top level again."""

import contextlib
import fcntl
import multiprocessing
import os
import runpy
import socket
import struct
import threading
import traceback
from multiprocessing.connection import Listener

import cloudpickle
import cpu_shims
import torch

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def in_background(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def serve_probes(scheduler):
    """Runs the tests' functions inside this rank: their way to corrupt a live server, and to look inside it."""
    with Listener(f"{os.environ['TEST_PROBE_DIR']}/rank{torch.distributed.get_rank()}.sock") as listener:
        while True:
            with listener.accept() as connection, torch.inference_mode():
                try:
                    reply = True, cloudpickle.loads(connection.recv_bytes())(scheduler)
                except Exception:
                    reply = False, traceback.format_exc()
                connection.send_bytes(cloudpickle.dumps(reply))


def install_probe():
    from sglang.srt.managers.scheduler import Scheduler

    run_event_loop = Scheduler.run_event_loop

    def run_with_probe(scheduler):
        in_background(serve_probes, scheduler)
        run_event_loop(scheduler)

    Scheduler.run_event_loop = run_with_probe


def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def forward_into_namespace(door):
    """`door` was opened outside this network namespace, so it is the one way in. The same port is SGLang's inside."""
    while True:
        outside, _ = door.accept()
        try:
            inside = socket.create_connection(door.getsockname())
        except OSError:
            outside.close()
            continue
        in_background(pump, outside, inside)
        in_background(pump, inside, outside)


def prepare_ranks():
    install_probe()
    if os.environ.get("TEST_LORA"):
        cpu_shims.ignore_pinning()
    if os.environ.get("TEST_DRAFT"):
        cpu_shims.allow_draft()


cpu_shims.allow_torchvision()
if fp8 := os.environ.get("TEST_FP8"):
    cpu_shims.allow_block_fp8(ue8m0=fp8 == "ue8m0")

if __name__ == "__main__":
    if door := os.environ.get("TEST_DOOR_FD"):
        with socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        in_background(forward_into_namespace, socket.socket(fileno=int(door)))
    if os.environ.get("TEST_START_METHOD", "fork") == "fork":
        prepare_ranks()
        multiprocessing.set_start_method("fork")
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
else:
    prepare_ranks()
