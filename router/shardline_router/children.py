"""Starts the processes to which the router hands work on a client's input that might crash or never end."""

import socket
import subprocess
import sys


def start_child(module: str) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Runs a module with a socket as its standard input, and returns the other end and the process.

    The module must end when that socket closes, so that it cannot outlive the router.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        return ours, subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
