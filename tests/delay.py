"""A network cable that delays every frame, for kernels without netem. Run as a program, it carries the frames."""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque

TUNSETIFF, TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


@contextlib.contextmanager
def delayed_cable(ends, seconds):
    """Makes two interfaces with these names in this thread's namespace. Each way takes `seconds`."""
    taps = [os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK) for _ in ends]
    for tap, name in zip(taps, ends, strict=True):
        fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", name.encode(), TAP_WITHOUT_HEADER))
    carrier = subprocess.Popen([sys.executable, __file__, str(seconds), *map(str, taps)], pass_fds=taps)
    for tap in taps:
        os.close(tap)
    try:
        yield
    finally:
        carrier.kill()
        carrier.wait()


def carry(seconds, one, other):
    with contextlib.suppress(PermissionError):  # a busy core would add to the delay
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    frames = deque()
    while True:
        readable, _, _ = select.select(
            [one, other], [], [], max(frames[0][0] - time.monotonic(), 0) if frames else None
        )
        due = time.monotonic() + seconds
        for tap in readable:
            with contextlib.suppress(BlockingIOError):
                while True:
                    frames.append((due, one + other - tap, os.read(tap, 1 << 16)))
        while frames and frames[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # that end is down
                os.write(*frames.popleft()[1:])


if __name__ == "__main__":
    carry(float(sys.argv[1]), *map(int, sys.argv[2:]))
