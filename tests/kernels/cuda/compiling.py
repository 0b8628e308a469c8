"""Compiles what serving Llama-3-8B launches, for a GPU that need not be here, and prints a line of JSON per kernel.

    python -m tests.kernels.cuda.compiling 90 [folder for the IR, PTX and SASS]

The real ops run on meta tensors, so Triton specializes each launch as it would in service. It must run in a process
without TRITON_INTERPRET. To add a kernel, add a function that launches it to WORKLOADS.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from shardline_kernels.cuda.batch import Bucket, DeviceBatch
from shardline_kernels.cuda.layout import new_cache, pack
from shardline_kernels.cuda.ops import CudaOps, new_counters
from shardline_kernels.cuda.tiles import Target
from shardline_kernels.cuda.warmup import covering_batches
from shardline_kernels.ops import Batch, Limits
from shardline_kernels.quantized import Quantized

GPUS = {80: (108, 166_912), 86: (84, 101_376), 90: (132, 232_448)}  # processors, and a block's shared memory
HIDDEN, HEADS, KV_HEADS, HEAD_DIM, MLP, VOCABULARY, POSITIONS = 4096, 32, 8, 128, 14336, 128_256, 131_072
LIMITS = Limits(8192, 256)
SCHEMES = {
    "int4-32": (torch.int8, 4, 32),
    "int4-64": (torch.int8, 4, 64),
    "int4-128": (torch.int8, 4, 128),
    "int8": (torch.int8, 8, 32),
    "fp8": (torch.float8_e4m3fn, 8, 128),
}
empty = partial(torch.empty, device="meta")


def matrix(outputs, inputs, scheme, dtype):
    """A few outputs are really packed, for the dtypes. Meta tensors have no memory to overrun."""
    weight = torch.zeros(1, inputs)
    if scheme != "plain":
        codes, bits, group = SCHEMES[scheme]
        weight = Quantized(weight.to(codes), torch.zeros(1, inputs // group, dtype=torch.float16), bits, group)
    packed = pack(weight, None, dtype)
    packed.move_to("meta")
    packed.outputs = outputs
    if scheme == "plain":
        packed.data = empty(outputs, inputs, dtype=dtype)
    return packed


def buckets(target):
    """The warm-up's buckets, and then others that requests could bring."""
    yield from (("warm-up", Bucket.around(b, target.deterministic)) for b in covering_batches(LIMITS, POSITIONS))
    for rows in (1, 2, 8, 16, 24, 32, 48, 64, 128, 256):
        yield "serving", Bucket.decode(rows, POSITIONS, target.deterministic)
    for rows, logit_rows in [(3, 0), (16, 16), (31, 1), (255, 17), (272, 200), (1000, 1), (8192, 256)]:
        batch = Batch.alone([0] * rows)._replace(logit_rows=np.arange(logit_rows))
        yield "serving", Bucket.around(batch, target.deterministic)


def llama(gpu, scheme, deterministic=False, dtype=torch.bfloat16):
    """Runs a one-layer model, yielding the phase before each pass. As in service, an int4 model's head is int8."""
    target = Target(dtype, deterministic, divmod(gpu, 10), *GPUS[gpu])
    shapes = [((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN), (HIDDEN, HIDDEN), (2 * MLP, HIDDEN), (HIDDEN, MLP)]
    qkv, out, gate_up, down = (matrix(*shape, scheme, dtype) for shape in shapes)
    head = matrix(VOCABULARY, HIDDEN, "int8" if scheme.startswith("int4") else scheme, dtype)
    cache, rope, norm = new_cache(1 << 17, KV_HEADS, HEAD_DIM, dtype, "meta"), empty(POSITIONS, HEAD_DIM), empty(HIDDEN)
    for phase, bucket in buckets(target):
        yield phase
        batch = DeviceBatch.view(empty(bucket.size, dtype=torch.int32), bucket)
        ops = CudaOps(batch, target, lambda tensor: tensor, new_counters("meta"))
        residual = ops.embed(head, 0)
        q = ops.store_kv(ops.linear(ops.add_norm(None, residual, norm, 1e-5), qkv), rope, cache)
        attended = ops.attention(q, cache, HEAD_DIM**-0.5)
        for x, kept in [(attended, residual), (ops.select(attended), ops.select(residual))]:
            x = ops.linear(ops.add_norm(ops.linear(x, out), kept, norm, 1e-5), gate_up)
            x = ops.add_norm(ops.linear(ops.gated_silu(x), down), kept, norm, 1e-5)
        ops.logits(x, head)


WORKLOADS = {
    "plain": partial(llama, scheme="plain"),
    "int4-32": partial(llama, scheme="int4-32"),
    "int4-128": partial(llama, scheme="int4-128"),
    "fp8": partial(llama, scheme="fp8"),
    "deterministic": partial(llama, scheme="plain", deterministic=True),
    "deterministic int4-32": partial(llama, scheme="int4-32", deterministic=True),
}


class AbsentGpu:
    """As much of Triton's driver as compiling needs."""

    def __init__(self, gpu):
        self.gpu = gpu

    def get_current_device(self):
        return self.gpu

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.gpu, 32)


def compile_workloads(gpu, workloads):
    """Yields each distinct kernel of each workload, with the phase in which it was first launched."""
    launched, run = [], JITFunction.run
    triton.runtime.driver.set_active(AbsentGpu(gpu))
    JITFunction.run = lambda self, *args, warmup, **kwargs: launched.append(run(self, *args, warmup=True, **kwargs))
    try:
        for name, workload in workloads.items():
            launched.clear()
            phases = [(phase, len(launched)) for phase in workload(gpu)]
            firsts = {kernel.hash: index for index, kernel in reversed(list(enumerate(launched)))}
            for index in sorted(firsts.values()):
                yield name, [phase for phase, start in phases if start <= index][-1], launched[index]
    finally:
        JITFunction.run = run


def disassemble(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        tools = {"PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, env=tools, capture_output=True, text=True, check=True).stdout


def describe(kernel):
    usage, ptx, ir = disassemble(kernel, "--dump-resource-usage"), kernel.asm["ptx"], kernel.asm["ttgir"]
    names = kernel.src.fn.arg_names
    return {
        "kernel": kernel.name,
        "constants": {names[path[0]]: str(value) for path, value in kernel.src.constants.items()},
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),  # where spilled registers go
        "tensor_cores": "mma.sync" in ptx or "wgmma.mma_async" in ptx,
        "wide_async_copies": "cp.async.cg.shared.global" in ptx,  # .cg exists only for 16 bytes
        "integer_conversions": len(re.findall(r"cvt\.rn\.b?f\d+\.[su]\d+", ptx)),
        "computed_operands_in_shared_memory": len(re.findall(r"ttg\.local_alloc %", ir)),
    }


def main(gpu, folder=None):
    for index, (workload, phase, kernel) in enumerate(compile_workloads(int(gpu), WORKLOADS)):
        print(json.dumps({"workload": workload, "phase": phase} | describe(kernel)), flush=True)
        if folder:
            texts = {"ttgir": kernel.asm["ttgir"], "ptx": kernel.asm["ptx"], "sass": disassemble(kernel, "-sass")}
            for suffix, text in texts.items():
                Path(folder, f"{index}-{kernel.name}.{suffix}").write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
