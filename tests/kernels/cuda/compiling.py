"""Compiles what serving Llama-3-8B launches, for GPUs that need not be here, and prints a line of JSON per variant.

    python -m tests.kernels.cuda.compiling [--gpu 90] [--dump FOLDER]

The real ops run on meta tensors, so Triton specializes each launch as it would in service. It must run in a process
without TRITON_INTERPRET. To add a kernel, add a generator that launches it to WORKLOADS.
"""

import argparse
import json
import re
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from triton.runtime.jit import JITFunction

from benchmarks.gpu import sass
from benchmarks.gpu.null_driver import GPUS, NullDriver
from shardline_kernels.cuda.graphs import eager_bucket
from shardline_kernels.cuda.kernels import latent_rows, sampling
from shardline_kernels.cuda.kernels.batch import Bucket, DeviceBatch
from shardline_kernels.cuda.kernels.layout import DeviceMatrix, new_cache, pack
from shardline_kernels.cuda.kernels.tiles import ROW_STEPS, Target
from shardline_kernels.cuda.ops import CudaOps, PassResources
from shardline_kernels.cuda.warmup import covering_batches
from shardline_kernels.kv8 import KV_DTYPES
from shardline_kernels.latent import LatentNorm, Rotation
from shardline_kernels.ops import Batch, Expert, Experts, Limits, LowRank, QkNorms, TokenRows
from shardline_kernels.quantized import Quantized
from shardline_kernels.recurrent import DeltaRule, Ssm
from tests.forms import FORMS, random_quantized

HIDDEN, HEADS, KV_HEADS, HEAD_DIM, MLP, VOCABULARY, POSITIONS = 4096, 32, 8, 128, 14336, 128_256, 131_072
LIMITS = Limits(4096, 256, POSITIONS, states=True)
SCHEMES = {
    "int4-32": (torch.int8, 4, 32),
    "int4-64": (torch.int8, 4, 64),
    "int4-128": (torch.int8, 4, 128),
    "int8": (torch.int8, 8, 32),
    "fp8": (torch.float8_e4m3fn, 8, 128),
}
RUN = JITFunction.run
WAIT = "griddepcontrol.wait"
empty = partial(torch.empty, device="meta")


@cache
def matrix(outputs, inputs, scheme, dtype):
    """A few outputs are really packed, for the dtypes. Meta tensors have no memory to overrun."""
    weight = torch.zeros(1, inputs)
    if scheme in FORMS and scheme not in SCHEMES:
        weight = random_quantized(scheme, 1, inputs)
    elif scheme != "plain":
        codes, bits, group = SCHEMES[scheme]
        weight = Quantized(weight.to(codes), torch.zeros(1, inputs // group, dtype=torch.float16), bits, group)
    packed = pack(weight, None, dtype)
    packed.replace_tensors(lambda tensor: tensor.to("meta"))
    [part] = packed.parts
    data = empty(outputs, inputs, dtype=dtype) if scheme == "plain" else part.data
    row_scales = None if part.row_scales is None else empty(1, outputs)
    return DeviceMatrix([replace(part, outputs=outputs, data=data, row_scales=row_scales)])


def passes(target, buckets):
    """Each bucket's phase, and its ops."""
    resources = PassResources(target, lambda tensor: tensor, torch.device("meta"))
    for phase, bucket in buckets:
        yield phase, CudaOps(DeviceBatch.view(empty(bucket.size, dtype=torch.int32), bucket), resources)


def buckets(target):
    """The warmup's buckets, and then others that requests could bring."""
    yield from (("warmup", eager_bucket(Bucket.for_batch(b, target.deterministic))) for b in covering_batches(LIMITS))
    for rows in (1, 8, 16, 32, 48, 256):
        yield "serving", Bucket.decode(rows, POSITIONS, target.deterministic, states=True)
    for tokens in (8, 96, 1024):
        yield "serving", Bucket.mixed(tokens, LIMITS, target.deterministic)
    for rows, logit_rows in [(3, 0), (255, 17), (1000, 1), (8192, 256)]:
        batch = Batch.alone([0] * rows)._replace(logit_rows=np.arange(logit_rows))
        yield "serving", eager_bucket(Bucket.for_batch(batch, target.deterministic))


def llama(gpu, scheme, deterministic=False, dtype=torch.bfloat16):
    """Runs a one-layer model, yielding the phase before each pass. As in service, an int4 model's head is int8."""
    target = Target(dtype, deterministic, *GPUS[gpu])
    shapes = [((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN), (HIDDEN, HIDDEN), (2 * MLP, HIDDEN), (HIDDEN, MLP)]
    qkv, out, gate_up, down = (matrix(*shape, scheme, dtype) for shape in shapes)
    head = matrix(VOCABULARY, HIDDEN, "int8" if scheme.startswith("int4") else scheme, dtype)
    kv, rope, norm = new_cache(1 << 17, KV_HEADS, HEAD_DIM, dtype, "meta"), empty(POSITIONS, HEAD_DIM), empty(HIDDEN)
    for phase, ops in passes(target, buckets(target)):
        yield phase
        residual = ops.embed(head, 0)
        q = ops.store_kv(ops.linear(ops.add_norm(None, residual, norm, 1e-5), qkv), rope, kv)
        attended = ops.attention(q, kv, HEAD_DIM**-0.5)
        for x, kept in [(attended, residual), (ops.select(attended), ops.select(residual))]:
            x = ops.linear(ops.add_norm(ops.linear(x, out), kept, norm, 1e-5), gate_up)
            x = ops.add_norm(ops.linear(ops.act_and_mul(x, "silu"), down), kept, norm, 1e-5)
        ops.logits(x, head)


def extras(gpu, dtype=torch.bfloat16):
    """What other families and adapters add, in the sizes of Qwen3-30B-A3B."""
    target, hidden = Target(dtype, False, *GPUS[gpu]), 2048
    experts = [Expert(matrix(1536, hidden, "int4-128", dtype), matrix(hidden, 768, "int4-128", dtype))] * 128
    table, norms = matrix(VOCABULARY, hidden, "plain", dtype), QkNorms(empty(HEAD_DIM), empty(HEAD_DIM), 1e-6)
    change = LowRank(matrix(16, hidden, "plain", dtype), matrix(hidden, 16, "plain", dtype))
    added = [None, TokenRows(matrix(16, hidden, "plain", dtype), VOCABULARY)]
    kv, rope = new_cache(1 << 17, 4, HEAD_DIM, dtype, "meta"), empty(POSITIONS, 96)
    for phase, ops in passes(target, buckets(target)):
        yield phase
        x = ops.embed(table, 0)
        ops.adapt_embedding(x, added)
        qkv = x.new_empty(len(x), 40 * HEAD_DIM)
        ops.qk_norm(qkv, ops.qk_squares(qkv, 4096, 512), QkNorms(empty(4096), empty(512), 1e-6), (4096, 512))
        ops.store_kv(qkv, empty(POSITIONS, 2), kv)
        ops.attention(ops.store_kv(qkv, rope, kv, norms), kv, 0.1, 4096)
        ops.adapt(x, ops.experts(x, empty(len(x), 129), Experts(experts, 8, True, "gelu_tanh"), x), [None, change])
        x = ops.select(x)
        ops.softcap(empty(len(x), VOCABULARY), 30.0)
        ops.adapt_logits(x, empty(len(x), VOCABULARY), added, [VOCABULARY, VOCABULARY + 16])


def hybrids(gpu, deterministic=False, dtype=torch.bfloat16):
    """The recurrent layers of Qwen3.5-27B, Nemotron 3 Nano, Granite 4 and LFM2, and what images add."""
    target, state = Target(dtype, deterministic, *GPUS[gpu]), empty(1)
    kv, norms = new_cache(1 << 17, 4, 256, dtype, "meta"), QkNorms(empty(256), empty(256), 1e-6)
    for phase, ops in passes(target, buckets(target)):
        yield phase
        x = ops.embed(matrix(VOCABULARY, 2048, "plain", dtype), 0)
        wide = partial(x.new_empty, len(x))
        qkv = ops.causal_conv(qkvz := wide(16_384), empty(10_240, 4), None, True, state)
        mixed = ops.gated_delta(qkv, empty(len(x), 96), DeltaRule(16, 128, 128, empty(48), empty(48)), state)
        ops.group_norm(mixed, empty(6144), 128, 1e-6)
        ops.gate(mixed, qkvz, 10_240, "silu")
        for groups, heads, state_dim in ((8, 64, 128), (1, 128, 256)):
            channels = 64 * heads + 2 * groups * state_dim
            xbc = ops.causal_conv(wide(channels + 64 * heads), empty(channels, 4), empty(channels), True, state)
            ssm = Ssm(groups, 64, state_dim, empty(heads), empty(heads), empty(heads), (0.0, float("inf")))
            dt = empty(len(x), heads)
            ops.group_norm(ops.selective_scan(xbc, dt, ssm, state), empty(64 * heads), 64 * heads // groups, 1e-5)
        ops.causal_conv(wide(6144), empty(2048, 3), None, False, state)
        if not deterministic:
            ops.act_and_mul(wide(3712), "relu2")
            ops.store_kv(wide(32 * 256), empty(POSITIONS, 64), kv, norms, axes=empty(32, dtype=torch.int32))
            ops.attention(wide(8 * 256), kv, 0.1, 1024, bidirectional=True)
            ops.act_and_mul(ops.add_layer_norm(wide(768), wide(768), empty(768), empty(768), 1e-12), "ungated_gelu")


def latents(gpu, heads=128, deterministic=False, dtype=torch.bfloat16):
    """Latent attention, dense and sparse, in the sizes of DeepSeek V3.2."""
    target, rope = Target(dtype, deterministic, *GPUS[gpu]), empty(1, POSITIONS, 64)
    cache, keys = empty(POSITIONS, 576, dtype=dtype), empty(POSITIONS, 128, dtype=dtype)
    absorb, values = matrix(heads * 512, 128, "plain", dtype), matrix(heads * 128, 512, "plain", dtype)
    for phase, ops in passes(target, buckets(target)):
        yield phase
        x = ops.embed(matrix(VOCABULARY, 2112, "plain", dtype), 0)
        ops.store_rows(ops.load_rows(cache, 896, 7168), 896, cache)
        ops.store_latent(x, 1536, LatentNorm(empty(512), None, 1e-6), Rotation(rope, 512, True), cache)
        ops.store_latent(
            empty(len(x), 192), 0, LatentNorm(empty(128), empty(128), 1e-6), Rotation(rope, 0, False), keys
        )
        ops.rotate_heads(q := x.new_empty(len(x), heads * 192), heads, Rotation(rope, 128, True))
        for picks in (None, ops.pick_positions(x.new_empty(len(x), 64 * 128), empty(len(x), 64), keys, 2048)):
            mixed = ops.latent_attention(ops.head_linear(q, absorb, heads, 512), q, heads, cache, 0.1, picks)
        ops.head_linear(mixed, values, heads, 128)


def checkpoints(gpu, dtype=torch.bfloat16):
    """One row's matmul in formats that have every kind of plane, and a batch's in those that take the most room."""
    target = Target(dtype, False, *GPUS[gpu])
    for phase, ops in passes(target, [(phase, Bucket.decode(1, 16, False)) for phase in ("warmup", "serving")]):
        yield phase
        for form in ("gptq4-act-order", "q5_k", "q6_k"):
            ops.linear(empty(1, HIDDEN, dtype=dtype), matrix(HIDDEN, HIDDEN, form, dtype))
        for form in ("gptq4", "q4_k", "q6_k"):
            ops.linear(empty(64, HIDDEN, dtype=dtype), matrix(HIDDEN, HIDDEN, form, dtype))


def every_form(gpu, dtype=torch.bfloat16):
    """Each checkpoint's form in each tile, alone and as experts."""
    for deterministic in (False, True):
        target = Target(dtype, deterministic, *GPUS[gpu])
        for phase, ops in passes(target, [(phase, Bucket.decode(1, 16, False)) for phase in ("warmup", "serving")]):
            yield phase if deterministic else "warmup"
            for form, rows in product(FORMS, ROW_STEPS):
                x, square = empty(rows, HIDDEN, dtype=dtype), matrix(HIDDEN, HIDDEN, form, dtype)
                ops.linear(x, square)
                if rows > ROW_STEPS[0]:
                    experts = [Expert(matrix(2 * HIDDEN, HIDDEN, form, dtype), square)] * 2
                    ops.experts(x, empty(rows, 2), Experts(experts, 1, True, "silu"), None)


def every_head(gpu, dtype=torch.bfloat16):
    """Attention at each size of head, with a window and without, and with a window that looks ahead."""
    for deterministic in (False, True):
        bucket = Bucket.mixed(32, LIMITS, deterministic)
        for phase, ops in passes(Target(dtype, deterministic, *GPUS[gpu]), [("warmup", bucket), ("serving", bucket)]):
            yield phase if deterministic else "warmup"
            for head, (window, ahead) in product((64, 96, 128, 256, 512), ((0, False), (4096, False), (4096, True))):
                q, kv = empty(32, HEADS * head, dtype=dtype), new_cache(1, KV_HEADS, head, dtype, "meta")
                ops.attention(q, kv, 0.1, window, bidirectional=ahead)


def kv8(gpu, every=False):
    """Attention and latent attention over each 8-bit cache. `every` adds the other tiles, and float16."""
    cases = list(product((False, True), (torch.bfloat16, torch.float16), KV_DTYPES.values()))[: None if every else 2]
    for deterministic, dtype, codes in cases:
        bucket = Bucket.mixed(32, LIMITS, deterministic) if every else Bucket.decode(32, POSITIONS, deterministic)
        for phase, ops in passes(Target(dtype, deterministic, *GPUS[gpu]), [("warmup", bucket), ("serving", bucket)]):
            yield phase if (deterministic, dtype, codes) == cases[-1] else "warmup"
            wide = partial(empty, 32, dtype=dtype)
            for head in (64, 96, 128, 256, 512) if every else (HEAD_DIM,):
                kv = new_cache(1, KV_HEADS, head, codes, "meta")
                ops.attention(ops.store_kv(wide((HEADS + 2 * KV_HEADS) * head), empty(POSITIONS, head), kv), kv, 0.1)
            if every or codes == torch.int8:
                cache, turn = latent_rows.new_cache(1, 576, codes, "meta"), Rotation(empty(1, POSITIONS, 64), 512, True)
                ops.store_latent(wide(576), 0, LatentNorm(empty(512), None, 1e-6), turn, cache)
                ops.latent_attention(wide(128 * 512), wide(128 * 192), 128, cache, 0.1)


def sampler(gpu):
    for phase, rows in [("warmup", 1), ("serving", 16), ("serving", 37)]:
        yield phase
        logits, tokens = empty(rows, VOCABULARY), empty(rows, dtype=torch.int32)
        if phase == "warmup":
            sampling.precompile(logits)
            continue
        sampling.fill_placeholders(tokens, tokens)
        sampling.softmax_stats(logits)
        sampling.apply_bitmask(logits, empty(rows, 1 + VOCABULARY // 32, dtype=torch.int32))
        sampling.sample(logits, empty(rows, 3, dtype=torch.int32), empty(rows, 4), tokens)


WORKLOADS = {
    **{scheme: partial(llama, scheme=scheme) for scheme in ("plain", *SCHEMES)},
    **{f"deterministic {scheme}": partial(llama, scheme=scheme, deterministic=True) for scheme in ("plain", "int4-32")},
    "extras": extras,
    "hybrids": hybrids,
    "latents": latents,
    "checkpoints": checkpoints,
    "kv8": kv8,
    "sampling": sampler,
}
SLOW = {"every form": every_form, "every head": every_head}  # only when asked for by name
SLOW |= {"every kv8": partial(kv8, every=True)}
SLOW |= {f"{heads} latent heads": partial(latents, heads=heads) for heads in (16, 20)}
SLOW |= {f"deterministic {each.__name__}": partial(each, deterministic=True) for each in (hybrids, latents)}


class Variant:
    """A launch that needs a binary of its own."""

    def __init__(self, key, kernel, arguments, args, kwargs):
        self.key, self.name, self.late = key, kernel.__name__, False
        self.constants = {param.name: arguments[param.name] for param in kernel.params if param.is_constexpr}
        self.compile = partial(RUN, kernel, *args, **kwargs, grid=None, warmup=True)


def capture(gpu, workloads):
    """Every variant that the workloads launch. One is late if a workload's warmup misses it."""
    triton.runtime.driver.set_active(NullDriver(gpu))
    variants, launched = {}, []

    def record(kernel, *args, grid, warmup, **kwargs):
        arguments, specialization, options = kernel.device_caches[gpu][-1](*args, **kwargs)
        launched.append(key := (kernel.__name__, str(specialization), str(options)))
        if key not in variants:
            variants[key] = Variant(key, kernel, arguments, args, kwargs)

    with mock.patch.object(JITFunction, "run", record):
        for workload in workloads:
            launched.clear()
            warm = [len(launched) for phase in workload(gpu) if phase == "serving"][0]  # noqa: RUF015 (runs them all)
            for key in set(launched[warm:]) - set(launched[:warm]):
                variants[key].late = True
    return list(variants.values())


def worth_compiling(gpu, variants, twins):
    """Each kernel once, and every variant that is late or has no twin on sm_80.

    sm_86 and sm_89 have sm_80's registers and instructions. Blackwell does not, so it also gets the tiles that are
    nearest to spilling: attention's, and the tallest of each quantized form.
    """
    known, firsts = {twin.key for twin in twins}, {each.name: each for each in reversed(variants)}
    chosen = [each for each in variants if each.late or each.key not in known or each is firsts[each.name]]
    if gpu >= 100:
        matmuls = sorted((each for each in variants if each.name == "_matmul"), key=lambda each: each.constants["ROWS"])
        chosen += {each.constants["FORMAT"]: each for each in matmuls}.values()
        chosen += [each for each in variants if each.name in ("_attend", "_attend_latents")]
    return list(dict.fromkeys(chosen))


def before_waiting(ptx):
    """The lines that a program can reach, on any path, before it waits for the kernel ahead of it."""
    lines = [line.partition("//")[0].strip() for line in ptx.splitlines()]
    todo, seen = [0], set()
    while todo:
        if (place := todo.pop()) in seen or place == len(lines) or WAIT in lines[place]:
            continue
        seen.add(place)
        if branch := re.search(r"\bbra\S*\s+(\S+);", lines[place]):
            todo.append(lines.index(f"{branch[1]}:"))
        if not lines[place].startswith(("bra", "ret;")):
            todo.append(place + 1)
    return "\n".join(lines[place] for place in seen)


def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        # Whether it may start early, and yet write or stream its inputs before it has waited.
        "races": kernel.metadata.launch_pdl
        and (WAIT not in ptx or bool(re.search(r"st\.global|atom\.|cp\.async\.c", before_waiting(ptx)))),
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        **sass.resources(kernel),
        "hazards": sass.kernel_hazards(kernel),
        "tensor_cores": len(re.findall(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)),
        "wide_async_copies": "cp.async.cg.shared.global" in ptx,  # .cg exists only for 16 bytes
        "integer_conversions": len(re.findall(r"cvt\.rn\.b?f\d+\.[su]\d+", ptx)),
        "staged_operands": len(re.findall(r"ttg\.local_alloc %", kernel.asm["ttgir"])),  # stored to shared memory
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=int, choices=GPUS, action="append")
    parser.add_argument("--dump", type=Path, help="a folder for each variant's IR, PTX and SASS")
    parser.add_argument("--only", choices=WORKLOADS | SLOW, action="append")
    parser.add_argument("--brief", action="store_true", help="but for sm_80 and sm_90; see `worth_compiling`")
    options = parser.parse_args()
    if options.dump:
        options.dump.mkdir(parents=True, exist_ok=True)
    captured = {}
    for gpu in options.gpu or GPUS:
        variants = captured[gpu] = capture(gpu, map((WORKLOADS | SLOW).get, options.only or WORKLOADS))
        if options.brief and gpu not in (80, 90):
            variants = worth_compiling(gpu, variants, captured.get(80, []))
        for index, variant in enumerate(variants):
            line = {"gpu": gpu, "kernel": variant.name, "late": variant.late, "constants": variant.constants}
            kernel = variant.compile()
            for suffix in ("ttgir", "ptx", "sass") if options.dump else ():
                text = sass.dump(kernel, "-sass") if suffix == "sass" else kernel.asm[suffix]
                (options.dump / f"{gpu}-{index}-{variant.name}.{suffix}").write_text(text)
            print(json.dumps(line | describe(kernel)), flush=True)


if __name__ == "__main__":
    main()
