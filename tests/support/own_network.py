"""Runs a command in a network namespace that has loopback alone."""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def in_own_network(command):
    """For a program that binds every interface, where the host allows a namespace."""
    from tests.support.sglang_server import can_unshare

    return ["unshare", "-n", sys.executable, __file__, *command] if can_unshare() else command


if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
