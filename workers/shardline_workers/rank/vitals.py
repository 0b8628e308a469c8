"""What the kernel says of a process's threads, which tells a rank that is short of cores from one that hangs."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import Literal

Vitals = Literal["stopped", "working", "asleep", "gone"]

WORKING = set("RD")  # running or waiting for a core; waiting for a disk
SAMPLES, SAMPLE_SECONDS = 5, 0.04


def others_are_working() -> bool:
    """Whether any thread of this process is, beside the caller."""
    states = _thread_states(os.getpid())
    states.pop(threading.get_native_id(), None)
    return not WORKING.isdisjoint(states.values())


def examine(pid: int) -> Vitals:
    """Over a moment, since even an idle process has threads that wake now and then."""
    samples = []
    for _ in range(SAMPLES):
        samples.append(_thread_states(pid))
        time.sleep(SAMPLE_SECONDS)
    if samples[-1].get(pid, "Z") == "Z":
        return "gone"
    if all(states.get(pid) in ("T", "t") for states in samples):
        return "stopped"
    return "asleep" if any(WORKING.isdisjoint(states.values()) for states in samples) else "working"


def _thread_states(pid: int) -> dict[int, str]:
    states = {}
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError, IndexError):  # it has just ended
                states[int(thread.name)] = chr((thread / "stat").read_bytes().rpartition(b") ")[2][0])
    return states
