"""What the compiler makes of every launch that serving Llama-3-8B brings. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardline_kernels import cuda
from tests.kernels.cuda.compiling import GPUS

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("gpu", GPUS)
def test_every_kernel_compiles_into_code_that_fits_and_streams(gpu):
    environment = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "SHARDLINE_EMULATED_GPUS")}
    command = [sys.executable, "-m", "tests.kernels.cuda.compiling", "--gpu", str(gpu)]
    result = subprocess.run(
        command,
        env=environment | {"TRITON_DISABLE_LINE_INFO": "1"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    variants = [json.loads(line) for line in result.stdout.splitlines()]
    assert [variant for variant in variants if variant["late"]] == [], "a request would wait for the compiler"

    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.rglob("*.py"))
    defined = re.findall(r"@triton\.jit.*\ndef (\w+)", sources)
    assert {variant["kernel"] for variant in variants} == {name for name in defined if f"{name}[" in sources}
    for variant in variants:
        assert variant["shared"] <= GPUS[gpu][1], variant
        assert variant["stack"] == 0, variant
        if variant["kernel"] in ("product", "_attend"):
            assert variant["tensor_cores"], variant
            assert variant["wide_async_copies"], variant
        if variant["kernel"] == "product":  # weights go from shared memory to the tensor cores by way of registers only
            assert variant["integer_conversions"] == variant["staged_operands"] == 0, variant
