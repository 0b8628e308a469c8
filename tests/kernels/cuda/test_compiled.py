"""What the compiler makes of every launch that serving Llama-3-8B brings. No GPU is needed.

Every variant is compiled for sm_80 and sm_90. For sm_86, sm_89, sm_100 and sm_120, the tests compile each kernel once,
every launch that differs from sm_80's, and on Blackwell the tiles nearest to spilling.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.null_driver import GPUS
from shardline_kernels import cuda

FP8_KERNELS = {"_quantize", "_unpack"}

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def compiled():
    environment = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "SHARDLINE_EMULATED_GPUS")}
    command = [sys.executable, "-m", "tests.kernels.cuda.compiling", "--brief"]
    result = subprocess.run(
        command,
        env=environment | {"TRITON_DISABLE_LINE_INFO": "1"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("gpu", GPUS)
def test_every_kernel_compiles_into_code_that_fits_and_streams(compiled, gpu):
    variants = [variant for variant in compiled if variant["gpu"] == gpu]
    assert [variant for variant in variants if variant["late"]] == [], "a request would wait for the compiler"

    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.rglob("*.py"))
    defined = re.findall(r"@triton\.jit.*\ndef (\w+)", sources)
    launched = {name for name in defined if f"{name}[" in sources} - (FP8_KERNELS if gpu < 89 else set())
    assert {variant["kernel"] for variant in variants} == launched
    for variant in variants:
        assert variant["shared"] <= GPUS[86 if gpu == 80 else gpu].shared_memory, variant  # sm_80 stands for sm_8x
        assert variant["stack"] == 0, variant
        assert not variant["races"], variant
        assert variant["hazards"] == [], variant
        if variant["kernel"] in ("_matmul", "_grouped_matmul", "_attend", "_attend_latents", "_score_positions"):
            assert variant["tensor_cores"], variant
            assert variant["wide_async_copies"], variant
        if variant["kernel"] in ("_matmul", "_grouped_matmul"):
            assert variant["integer_conversions"] == 0, variant
            # Weights go from shared memory to the tensor cores by way of registers only, unless they are in two parts.
            assert variant["staged_operands"] == 0 or variant["constants"]["FORMAT"][0] in "356", variant


@pytest.mark.parametrize("gpu", [80, 90])
def test_zero_points_take_no_more_of_the_tensor_cores(compiled, gpu):
    def instructions(form):
        matmuls = [variant for variant in compiled if (variant["gpu"], variant["kernel"]) == (gpu, "_matmul")]
        tiles = [variant for variant in matmuls if variant["constants"]["FORMAT"] == form]
        return {(each["constants"]["ROWS"], each["constants"]["OUTPUTS"]): each["tensor_cores"] for each in tiles}

    with_zeros = instructions("4,0,128,float16,int8,,,")
    assert with_zeros and with_zeros.items() <= instructions("4,0,128,float16,,,,").items()
