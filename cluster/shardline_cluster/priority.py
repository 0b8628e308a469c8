"""Undoes Ray's worker niceness of 15, at which any other busy program on the node stalls a rank."""

import contextlib
import os

import psutil

NICENESS = "RAY_worker_niceness"


def restore_priority() -> bool:
    """Gives this worker its raylet's niceness, unless the node chose another. Returns False if it may not."""
    wanted = psutil.Process(os.getppid()).nice()
    try:
        for thread in () if NICENESS in os.environ else psutil.Process().threads():  # each has its own on Linux
            with contextlib.suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, thread.id, wanted)
    except PermissionError:
        return False
    return True
