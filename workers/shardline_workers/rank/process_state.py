"""Reads the states of a process's threads from /proc, to tell a rank that is short of cores from one that hangs."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import Literal

ProcessState = Literal["stopped", "working", "asleep", "gone"]

WORKING = set("RD")  # running or waiting for a core; waiting for a disk
SAMPLES, SAMPLE_SECONDS = 5, 0.04


def others_are_working() -> bool:
    """Returns whether any thread of this process other than the caller is runnable or waiting for a disk."""
    states = _thread_states(os.getpid())
    states.pop(threading.get_native_id(), None)
    return not WORKING.isdisjoint(states.values())


def process_state(pid: int) -> ProcessState:
    """Classifies a process from several samples, since even an idle one has threads that wake now and then."""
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
