"""On a processor that lacks AMX, runs the kernel tests on the AVX-512 and AMX builds with emulated intrinsics."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shardline_kernels.backends import available_backends
from wheels import EMULATES_AVX512

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
# The builds differ only in their matmuls.
SHARED = "test_attention.py or test_sampling.py or test_recurrent.py or test_latent.py or test_kv8.py"
BUILDS = "avx512-amx" if "cpu-avx512-bf16" in available_backends() else "avx512"
CHOSEN = f"{BUILDS} and not ((avx512-vnni or avx512-bf16 or avx512-amx) and ({SHARED}))"

pytestmark = pytest.mark.skipif(not EMULATES_AVX512, reason="every build runs natively here, or there is no AVX2")


@pytest.fixture
def emulated(wheel, tmp_path):
    """The environment in which `emulated_native` loads the emulated builds."""
    shutil.unpack_archive(wheel, tmp_path, "zip")
    [native] = tmp_path.rglob("_native*.so")
    return os.environ | {"EMULATED_NATIVE": str(native), "PYTHONPATH": str(HERE)}


def test_the_avx512_builds_pass_the_kernel_tests(emulated):
    tests = [HERE.parent, ROOT / "tests/workers/test_models.py", "-k", CHOSEN]
    tests += ["--ignore", HERE, "--ignore", HERE.parent / "cuda"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "emulated_native", *tests]
    result = subprocess.run(command, env=emulated, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr  # selecting no test is a failure too


@pytest.mark.parametrize(("refusal", "best"), [({}, "avx512-amx"), ({"EMULATED_AMX_REFUSED": "1"}, "avx512-bf16")])
def test_amx_is_chosen_only_if_linux_permits_it(emulated, refusal, best):
    code = "import emulated_native, shardline_kernels.cpu as cpu; print(cpu._native.instruction_sets()[0])"
    assert subprocess.check_output([sys.executable, "-c", code], env=emulated | refusal, text=True).strip() == best
