"""On a processor that lacks some AVX-512 build, runs the kernel tests on those builds with emulated intrinsics."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from shardline_kernels.backends import available_backends

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


@pytest.mark.skipif("cpu-avx512-bf16" in available_backends(), reason="every build runs natively here")
@pytest.mark.skipif("cpu-avx2" not in available_backends(), reason="the emulation needs AVX2")
def test_the_avx512_builds_pass_the_kernel_tests(tmp_path):
    emulate = f"--config-settings=cmake.define.SHARDLINE_EMULATE_AVX512={HERE / 'avx512.h'}"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, emulate, ROOT], check=True
    )
    [native] = tmp_path.rglob("_native*.so")
    tests = [HERE.parent, ROOT / "tests/workers/test_models.py", "--ignore", HERE, "-k", "avx512"]
    environment = os.environ | {"EMULATED_NATIVE": str(native), "PYTHONPATH": str(HERE)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "emulated_native", *tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr  # selecting no test is a failure too
