"""Runs stages one after another, each a process with a deadline, and goes on whatever becomes of each."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

from benchmarks.gpu import results

ROOT = Path(__file__).parents[2]
LOG = "log.txt"
NO_TESTS = 5  # pytest's status when -k matches nothing
GRACE_SECONDS = 2  # for a late stage to print where its threads are


class Stage(NamedTuple):
    name: str
    share: float  # of the run's time
    arguments: Sequence[str]  # Python's
    optional: bool = False  # its failure is not the run's


def run_stages(stages: Sequence[Stage], seconds: float) -> dict[str, str]:
    """Returns how each ended. Time that a stage leaves unused goes to the next."""
    deadline, outcomes = time.monotonic(), {}
    for stage in stages:
        deadline += seconds * stage.share / sum(each.share for each in stages)
        os.environ[results.STAGE], began = stage.name, time.monotonic()
        with (results.folder() / LOG).open("a", buffering=1) as log:
            _show([f"== {stage.name}, for up to {deadline - began:.0f} s\n"], log)
            status = _run([sys.executable, "-u", "-X", "faulthandler", *stage.arguments], deadline - began, log)
        outcome = {0: "passed", NO_TESTS: "skipped", None: "timed out"}.get(status, "failed")
        outcomes[stage.name] = outcome
        results.report("stage", outcome=outcome, status=status, seconds=time.monotonic() - began)
    return outcomes


def _run(command: list[str], seconds: float, log: IO[str]) -> int | None:
    """Its exit status, or None if it was late. No process that it started outlives it."""
    process = subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", start_new_session=True
    )
    reader = threading.Thread(target=_show, args=[process.stdout, log], daemon=True)
    reader.start()
    try:
        return process.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        process.send_signal(signal.SIGABRT)  # faulthandler answers it with every thread's stack
        reader.join(GRACE_SECONDS)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver cannot be ended
            process.wait(GRACE_SECONDS)
        reader.join(GRACE_SECONDS)


def _show(lines: IO[str] | list[str], log: IO[str]) -> None:
    for line in lines:
        print(line, end="", flush=True)
        log.write(line)
