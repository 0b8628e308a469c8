"""The ops of recurrent layers, over the state jobs that batch.py cuts. A state is float32, and stays in registers.

A program takes a tile of one sequence's state, loads it from the source slot, advances it row by row, and stores it
wherever a row has a target. Prefills and decodes run the same compiled loop, so a row's bits do not depend on its
chunk. When deterministic the compiler may not fuse operations either, in case it makes two copies of that loop.

    convolution  [taps - 1, channels], the oldest input first. Its sum runs from the oldest tap, and then adds the bias
    matrix       [heads, tiles, keys, a tile's values]. Mamba2's B and C are a key and a query, and its x is a value.
                 A sum over keys is each thread's own in order, and then a tree over the warp's threads

A sequence's last target may be its own source. So the program that stores that target is the only one that reads those
numbers of the source, and a barrier parts the two, since several threads may hold the same number.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels.batch import JOB_TOKENS, STATE_FIELDS, DeviceBatch
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.pdl import pdl_trigger, pdl_wait
from shardline_kernels.cuda.kernels.precision import round_to
from shardline_kernels.cuda.kernels.rowwise import activate
from shardline_kernels.cuda.kernels.tiles import Target
from shardline_kernels.recurrent import DeltaRule, Ssm

FIELDS = tl.constexpr(STATE_FIELDS)
JOB_ROWS = tl.constexpr(JOB_TOKENS)
STAGES = tl.constexpr(4)  # of the loop over rows, whose inputs are loaded that far ahead
CHANNELS = 512  # in a program of the convolution: four for each thread of four warps
TILE_NUMBERS = 2048  # of a matrix, in a program of one warp. More warps would meet in shared memory at every sum
MAX_KEY_DIM = 512


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, batch: DeviceBatch, target: Target
) -> Tensor:
    channels, taps = weight.shape
    if taps > JOB_TOKENS:
        raise ValueError(f"the GPU's convolution takes at most {JOB_TOKENS} taps, not {taps}")
    out = x.new_empty(len(x), channels)
    if out.numel():
        _causal_conv[triton.cdiv(channels, CHANNELS), _count_jobs(batch)](
            x, weight, bias, state, batch.state_jobs, batch.state_targets, out, x.shape[1], channels, taps,
            "silu" if silu else "identity", CHANNELS, **_options(target),
        )  # fmt: skip
    return out


def gated_delta(
    qkv: Tensor, gates: Tensor, rule: DeltaRule, state: Tensor, batch: DeviceBatch, target: Target
) -> Tensor:
    heads = len(rule.rates)
    out = qkv.new_empty(len(qkv), heads * rule.value_dim)
    if out.numel():
        keys, values = _matrix_tile(rule.key_dim, rule.value_dim)
        _gated_delta[heads * triton.cdiv(rule.value_dim, values), _count_jobs(batch)](
            qkv, gates, rule.rates, rule.step_bias, state, batch.state_jobs, batch.state_targets, out,
            rule.key_dim**-0.5, heads, rule.key_heads, rule.key_dim, rule.value_dim, keys, values,
            num_warps=1, **_options(target),
        )  # fmt: skip
    return out


def selective_scan(xbc: Tensor, steps: Tensor, ssm: Ssm, state: Tensor, batch: DeviceBatch, target: Target) -> Tensor:
    heads = len(ssm.rates)
    out = xbc.new_empty(len(xbc), heads * ssm.head_dim)
    if out.numel():
        keys, values = _matrix_tile(ssm.state_dim, ssm.head_dim)
        least, most = (min(float(limit), torch.finfo(torch.float32).max) for limit in ssm.step_limits)
        _selective_scan[heads * triton.cdiv(ssm.head_dim, values), _count_jobs(batch)](
            xbc, steps, ssm.rates, ssm.step_bias, ssm.skips, state, batch.state_jobs, batch.state_targets, out,
            least, most, steps.shape[1], heads, ssm.groups, ssm.state_dim, ssm.head_dim, keys, values,
            num_warps=1, **_options(target),
        )  # fmt: skip
    return out


def _count_jobs(batch: DeviceBatch) -> int:
    if not len(batch.state_jobs):
        raise ValueError("a pass with recurrent ops must be recorded with Limits.states")
    return len(batch.state_jobs) // STATE_FIELDS


def _matrix_tile(key_dim: int, value_dim: int) -> tuple[int, int]:
    """Returns the keys and values of a program's tile. It has all of a head's keys, since those are what is summed."""
    if key_dim > MAX_KEY_DIM:
        raise ValueError(f"the GPU's recurrent layers take a key or state size of at most {MAX_KEY_DIM}, not {key_dim}")
    keys = triton.next_power_of_2(key_dim)
    return keys, min(TILE_NUMBERS // keys, triton.next_power_of_2(value_dim))


def _options(target: Target) -> dict[str, int]:
    return {"maxnreg": 255, "enable_fp_fusion": not target.deterministic, "launch_pdl": target.use_pdl}


@Kernel
@triton.jit
def _causal_conv(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor | None, state: tl.tensor, jobs: tl.tensor, targets: tl.tensor,
    out: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, ACTIVATION: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Takes one job's rows. Only a sequence's first job reads its source, so that job stores its last target too."""
    pdl_trigger()
    row, before, left, source, padding = _load_job(jobs)
    columns = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    inside = columns < CHANNELS
    factors = ()
    for tap in tl.static_range(TAPS):
        factors += (tl.load(weight + columns * TAPS + tap, inside, 0.0),)  # type: ignore[assignment]
    shift = 0.0 if bias is None else tl.load(bias + columns, inside, 0.0)
    x, out, state, targets = x + row * WIDTH + columns, out + row * CHANNELS + columns, state + columns, targets + row
    pdl_wait()
    _clear_padding(out, padding, inside, CHANNELS)
    if left == 0:
        return

    first = x - before.to(tl.int64) * WIDTH
    earlier = _load_inputs(first, state, source, before, inside, WIDTH, CHANNELS, TAPS)
    if before == 0:
        final = _load_inputs(first, state, source, left, inside, WIDTH, CHANNELS, TAPS)
        tl.debug_barrier()
        _store_inputs(state, tl.load(targets + left - 1), final, inside, CHANNELS, TAPS)
    for done in tl.range(tl.minimum(left, JOB_ROWS), num_stages=STAGES):
        window = earlier + (tl.load(x + done * WIDTH, inside, 0.0).to(tl.float32),)  # noqa: RUF005
        target = tl.load(targets + done)
        total = window[0] * factors[0]  # type: ignore[misc]
        for tap in tl.static_range(1, TAPS):
            total = tl.fma(window[tap], factors[tap], total)
        tl.store(out + done * CHANNELS, round_to(activate(total + shift, ACTIVATION), out.dtype.element_ty), inside)
        earlier = ()
        for tap in tl.static_range(1, TAPS):  # Triton does not pipeline a loop that hands a value on untouched
            earlier += (window[tap] + 0.0,)
        _store_inputs(state, tl.where(done < left - 1, target, -1), earlier, inside, CHANNELS, TAPS)


@triton.jit
def _load_inputs(
    x: tl.tensor, state: tl.tensor, source: tl.tensor, count: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Returns the convolution's state after `count` of a sequence's rows, which begin at x."""
    inputs = ()
    for tap in tl.static_range(TAPS - 1):
        index = count.to(tl.int64) + (tap + 1 - TAPS)
        kept = tl.load(
            state + ((source + 1) * (TAPS - 1) + index) * CHANNELS, inside & (index < 0) & (source >= 0), 0.0
        )
        new = tl.load(x + index * WIDTH, inside & (index >= 0), 0.0).to(tl.float32)
        inputs += (tl.where(index < 0, kept, new),)  # type: ignore[assignment]
    return inputs


@triton.jit
def _store_inputs(
    state: tl.tensor, target: tl.tensor, inputs: tl.tuple, inside: tl.tensor, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:  # fmt: skip
    for tap in tl.static_range(TAPS - 1):
        tl.store(state + (target.to(tl.int64) * (TAPS - 1) + tap) * CHANNELS, inputs[tap], inside & (target >= 0))


@Kernel
@triton.jit
def _gated_delta(
    qkv: tl.tensor, gates: tl.tensor, rates: tl.tensor, step_bias: tl.tensor, state: tl.tensor, jobs: tl.tensor,
    targets: tl.tensor, out: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """A sequence's first job takes all of its rows. The norms of q and k multiply their sums, and not each number."""
    pdl_trigger()
    row, before, left, source, padding = _load_job(jobs)
    head, keys, values, cells = _locate_tile(KEY_DIM, VALUE_DIM, KEYS, VALUES)
    has_key, has_value = keys < KEY_DIM, values < VALUE_DIM
    rate, bias = tl.load(rates + head), tl.load(step_bias + head)
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    out += (row * HEADS + head) * VALUE_DIM
    pdl_wait()
    _clear_padding(out + values, padding, has_value, HEADS * VALUE_DIM)
    if (left == 0) | (before > 0):
        return

    memory = _load_tile(state + source * SLOT + cells, has_key & has_value & (source >= 0))
    query, value = head // (HEADS // KEY_HEADS) * KEY_DIM + keys, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values
    ahead = tl.load(qkv + row * WIDTH + value, has_value, 0.0)  # Triton would not pipeline so small a load
    for done in tl.range(left, num_stages=STAGES):
        inputs, own = qkv + (row + done) * WIDTH, gates + (row + done) * (2 * HEADS) + head
        v, ahead = ahead.to(tl.float32), tl.load(inputs + WIDTH + value, has_value & (done + 1 < left), 0.0)
        q, k = _load_floats(inputs + query, has_key), _load_floats(inputs + query + KEY_HEADS * KEY_DIM, has_key)
        strength = activate(tl.load(own).to(tl.float32), "sigmoid")
        decay = tl.exp(rate * _softplus(tl.load(own + HEADS).to(tl.float32) + bias))
        target = tl.load(targets + row + done).to(tl.int64)

        key_norm, query_norm = tl.rsqrt(_sum_keys(k * k) + 1e-6), tl.rsqrt(_sum_keys(q * q) + 1e-6) * scale
        change = (v - _sum_keys(memory * k) * (decay * key_norm)) * (strength * key_norm)
        memory = memory * decay + k * change
        tl.store(out + values, round_to(_sum_keys(memory * q) * query_norm, out.dtype.element_ty), has_value)
        if target >= 0:
            tl.store(state + target * SLOT + cells, memory, has_key & has_value)
        out += HEADS * VALUE_DIM


@Kernel
@triton.jit
def _selective_scan(
    xbc: tl.tensor, steps: tl.tensor, rates: tl.tensor, step_bias: tl.tensor, skips: tl.tensor, state: tl.tensor,
    jobs: tl.tensor, targets: tl.tensor, out: tl.tensor, least: tl.tensor, most: tl.tensor, STEPS: tl.constexpr,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """A sequence's first job takes all of its rows."""
    pdl_trigger()
    row, before, left, source, padding = _load_job(jobs)
    head, keys, values, cells = _locate_tile(KEY_DIM, VALUE_DIM, KEYS, VALUES)
    has_key, has_value = keys < KEY_DIM, values < VALUE_DIM
    rate, bias, skip = tl.load(rates + head), tl.load(step_bias + head), tl.load(skips + head)
    WIDTH: tl.constexpr = HEADS * VALUE_DIM + 2 * GROUPS * KEY_DIM
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    out += (row * HEADS + head) * VALUE_DIM
    pdl_wait()
    _clear_padding(out + values, padding, has_value, HEADS * VALUE_DIM)
    if (left == 0) | (before > 0):
        return

    memory = _load_tile(state + source * SLOT + cells, has_key & has_value & (source >= 0))
    key, value = HEADS * VALUE_DIM + head // (HEADS // GROUPS) * KEY_DIM + keys, head * VALUE_DIM + values
    ahead = tl.load(xbc + row * WIDTH + value, has_value, 0.0)
    for done in tl.range(left, num_stages=STAGES):
        inputs = xbc + (row + done) * WIDTH
        x, ahead = ahead.to(tl.float32), tl.load(inputs + WIDTH + value, has_value & (done + 1 < left), 0.0)
        b, c = _load_floats(inputs + key, has_key), _load_floats(inputs + key + GROUPS * KEY_DIM, has_key)
        step = _softplus(tl.load(steps + (row + done + 1) * STEPS - HEADS + head).to(tl.float32) + bias)
        step = tl.where(step < least, least, tl.where(step > most, most, step))  # unlike a clamp, this keeps NaN
        target = tl.load(targets + row + done).to(tl.int64)

        memory = memory * tl.exp(rate * step) + b * (step * x)
        tl.store(out + values, round_to(_sum_keys(memory * c) + skip * x, out.dtype.element_ty), has_value)
        if target >= 0:
            tl.store(state + target * SLOT + cells, memory, has_key & has_value)
        out += HEADS * VALUE_DIM


@triton.jit
def _load_job(jobs: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the fields of batch.StateJobs."""
    job = jobs + tl.program_id(1) * FIELDS
    return (
        tl.load(job).to(tl.int64),
        tl.load(job + 1),
        tl.load(job + 2),
        tl.load(job + 3).to(tl.int64),
        tl.load(job + 4),
    )


@triton.jit
def _clear_padding(out: tl.tensor, rows: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> None:
    for row in range(rows):
        tl.store(out + row * WIDTH, round_to(tl.full(out.shape, 0.0, tl.float32), out.dtype.element_ty), mask)


@triton.jit
def _locate_tile(
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns this program's head, its keys [KEYS, 1] and values [1, VALUES], and where its tile lies in a slot."""
    TILES: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    head, first = tl.program_id(0) // TILES, tl.program_id(0) % TILES * VALUES
    keys, lanes = tl.arange(0, KEYS)[:, None], tl.arange(0, VALUES)[None, :]
    held = VALUES if VALUE_DIM % VALUES == 0 else tl.minimum(VALUE_DIM - first, VALUES)
    return head, keys, first + lanes, (head * VALUE_DIM + first) * KEY_DIM + keys * held + lanes


@triton.jit
def _load_tile(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    tile = tl.load(places, mask, 0.0)
    tl.debug_barrier()
    return tile


@triton.jit
def _load_floats(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(places, mask, 0.0).to(tl.float32)


@triton.jit
def _sum_keys(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 0, keep_dims=True)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Takes a series for log(1 + t) where adding the 1 would lose t's digits, as it would for most time steps."""
    t = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(t < 0.03, t * (1 - t * (0.5 - t * (1 / 3 - t * 0.25))), tl.log(1 + t))
