"""On a processor that lacks some AVX-512 build, runs the kernel tests on those builds with emulated intrinsics."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from wheels import EMULATES_AVX512

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
# The three builds differ only in their matmuls.
CHOSEN = "avx512 and not ((avx512-vnni or avx512-bf16) and (test_attention.py or test_sampling.py))"


@pytest.mark.skipif(not EMULATES_AVX512, reason="every build runs natively here, or there is no AVX2")
def test_the_avx512_builds_pass_the_kernel_tests(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")
    [native] = tmp_path.rglob("_native*.so")
    tests = [HERE.parent, ROOT / "tests/workers/test_models.py", "-k", CHOSEN]
    tests += ["--ignore", HERE, "--ignore", HERE.parent / "cuda"]
    environment = os.environ | {"EMULATED_NATIVE": str(native), "PYTHONPATH": str(HERE)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "emulated_native", *tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr  # selecting no test is a failure too
