"""On x86, cross-compiles the Arm builds and runs their matmuls in QEMU."""

import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from batches import product, random
from forms import FORMS, random_quantized
from programs import installed
from shardline_kernels.backends import available_backends, open_backend
from shardline_kernels.cpu import _native, layout
from shardline_kernels.quantizer import Quantizer

HERE = Path(__file__).parent
KERNELS = HERE.parents[2] / "kernels"
PLANES = ("scales", "zeros", "minimums", "scale_units", "minimum_units")

pytestmark = pytest.mark.skipif("cpu-avx2" not in available_backends(), reason="the results are compared with AVX2's")


@pytest.fixture(scope="module")
def run_on(tmp_path_factory):
    """Builds with CMakeLists.txt's own options, but not optimized, which would take most of the time."""
    compiler = installed("aarch64-linux-gnu-g++", package="g++-aarch64-linux-gnu")
    qemu, folder = installed("qemu-aarch64", package="qemu-user"), tmp_path_factory.mktemp("arm")
    command = [compiler, "-std=c++20", "-ffp-contract=off", f"-I{KERNELS / 'csrc'}"]
    cmake = (KERNELS / "CMakeLists.txt").read_text()
    for name, source, options in re.findall(r"instruction_set\((portable|arm_\w+) (\S+?\.cpp)(.*)\)", cmake):
        build = [f"-DKERNELS={name}", *options.split(), "-c", KERNELS / "csrc/isa" / source, "-o", f"{name}.o"]
        subprocess.run([*command, *build], cwd=folder, check=True)
    sources = [HERE / "matmuls.cpp", KERNELS / "csrc/instruction_sets.cpp", *folder.glob("*.o")]
    subprocess.run([*command, "-static", *sources, "-o", "matmuls"], cwd=folder, check=True)

    def run(processor, cases):
        command = [qemu, "-cpu", processor, folder / "matmuls"]
        output = subprocess.run(command, input=encode(len(cases), *cases), stdout=subprocess.PIPE, check=True).stdout
        names, _, results = output.partition(b"\n")
        return names.decode().split(), torch.from_numpy(np.frombuffer(results, np.float32).copy())

    return run


def encode(*values):
    """Lays out numbers, arrays with their sizes, and bytes that are already laid out."""
    return b"".join(
        value
        if isinstance(value, bytes)
        else struct.pack("i", value)
        if isinstance(value, int)
        else encode(0 if value is None else value.nbytes, b"" if value is None else value.tobytes())
        for value in values
    )


def encode_plane(data, item, phase, shift):
    return encode(data, item.value, data.shape[1], phase, shift)


def encode_matrix(weight, bias, monkeypatch):
    """Packs a weight, and lays out what the native module would have been given."""
    with monkeypatch.context() as patch:
        for name in ("Plane", "Matrix"):
            patch.setattr(_native, name, lambda *arguments: arguments)
        packed = layout.pack(weight, bias, layout.Arena())
    format_, data, bias, rows, columns, lead, planes, sources, levels = packed.native
    planes = [encode_plane(*planes[name]) if name in planes else encode(None, 0, 0, 0, 0) for name in PLANES]
    shape = (rows, columns, lead, data.shape[1])
    return encode(format_.value, data, bias, *shape, *planes, sources, np.array(levels, np.int8))


@pytest.mark.parametrize(
    ("processor", "expected"),
    [("cortex-a72", []), ("neoverse-n1", ["arm-dotprod"]), ("max", ["arm-i8mm", "arm-dotprod"])],
)
def test_a_processor_is_offered_only_the_builds_that_it_can_run(run_on, monkeypatch, processor, expected):
    case = encode(encode_matrix(random_quantized("q8_0", 3, 32), None, monkeypatch), 5, random(5, 32).numpy())
    assert run_on(processor, [case])[0] == [*expected, "portable"]


def test_the_arm_builds_give_the_bits_that_avx2_gives(run_on, monkeypatch):
    weights = {form: random_quantized(form, 70, 330).columns(200, 330) for form in FORMS}
    weights |= {dtype: random(70, 75).to(dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)}
    weights |= {"int4-64": Quantizer()(random(70, 130), 4, 64)}
    backend, bias, cases, expected = open_backend("cpu-avx2", 1, spin=False), random(70), [], {}
    for form, weight in weights.items():
        matrix = encode_matrix(weight, bias, monkeypatch)
        for rows in (1, 2, 3, 4, 13, 67) if form in ("q8_0", "int4-64", "iq4_nl", "mxfp4") else (1, 5):
            x = random(rows, weight.shape[1])
            cases.append(encode(matrix, rows, x.numpy()))
            expected[form, rows] = product(backend, x, weight, bias).flatten()
    names, results = run_on("max", cases)
    results = iter(results.split([len(each) for each in expected.values() for _ in names]))
    assert [(case, name) for case in expected for name in names if not torch.equal(next(results), expected[case])] == []
