"""A Ray worker's niceness. tests/e2e has it on a private Ray and on a joined one."""

import os
import subprocess
import sys

import pytest

from shardline_cluster.priority import NICENESS

WORKER = """
import os, sys, threading, psutil
from shardline_cluster.priority import restore_priority
os.nice(5)
threading.Thread(target=threading.Event().wait, daemon=True).start()
if sys.argv[1] == "user" and os.geteuid() == 0:
    os.setuid(65534)
restored, parent = restore_priority(), psutil.Process(os.getppid()).nice()
print(restored, {os.getpriority(os.PRIO_PROCESS, each.id) - parent for each in psutil.Process().threads()})
"""


@pytest.mark.parametrize(
    ("who", "env", "expected"),
    [
        pytest.param("root", {}, "True {0}", marks=pytest.mark.skipif(os.geteuid() != 0, reason="needs root")),
        ("user", {}, "False {5}"),
        ("root", {NICENESS: "5"}, "True {5}"),
    ],
    ids=["every-thread", "not-allowed", "chosen-by-the-node"],
)
def test_a_worker_takes_its_raylets_niceness_or_says_that_it_cannot(who, env, expected):
    result = subprocess.run([sys.executable, "-c", WORKER, who], env=os.environ | env, capture_output=True, text=True)
    assert result.stdout.strip() == expected, result.stderr
