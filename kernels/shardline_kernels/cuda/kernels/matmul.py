"""The fused matmul dequantizes as it multiplies: out[rows, outputs] = x[rows, inputs] @ weight.T + bias.

Weights are the tensor cores' first operand and rows the second, whose smallest size is 8 rather than 16. Codes enter
unscaled, so they are exact, and a group's float32 sum is multiplied by its scale afterwards. Its shift is multiplied
by the sum of its activations, which `sum_groups` takes once for all the outputs.

Summation order: within a group, runs of 32 columns in order; within a segment, scaled groups in order; then the
segments in order; then the bias. The grid's second axis is either 1 or one program for each segment, with the same
result. In the second case programs leave their sums in `partials` [tiles, segments, ROWS, OUTPUTS], and whichever
finishes a tile last adds them up, so split-K costs no second launch and no atomic touches a float.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels.dequantize import (
    CHUNK,
    PANEL,
    RUN,
    STRIP,
    bits_of,
    format_string,
    group_of,
    load_codes,
    load_factors,
    low_bits_of,
    panel_sizes,
)
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.layout import Part, QuantFormat
from shardline_kernels.cuda.kernels.pdl import pdl_trigger, pdl_trigger_and_wait, pdl_wait, prefetch
from shardline_kernels.cuda.kernels.precision import dot, round_to
from shardline_kernels.cuda.kernels.rowwise import SPAN
from shardline_kernels.cuda.kernels.tiles import Target, plan_matmul

MAX_TILE_ROWS = tl.constexpr(128)  # rows
PREFETCH_STEPS = 4  # under PDL, the steps whose weights are prefetched before the activations are ready


def multiply(part: Part, bias: Tensor | None, out: Tensor, target: Target, counters: Tensor, x: Tensor) -> Tensor:
    """Fills and returns out [rows, outputs]."""
    plan = plan_matmul(target, part.format, len(x), part.outputs, part.offset + part.inputs)
    tile, partials = plan.tile, x.new_empty(plan.partials, dtype=torch.float32)
    sums = sum_groups(x, part.format, part.offset, target)
    ahead = min(PREFETCH_STEPS, plan.segment_steps) if target.use_pdl else 0
    _matmul[plan.tiles, plan.parts](
        x, sums, part.data, part.scales, bias, out, partials, counters, 0 if sums is None else sums.stride(0), len(x),
        part.outputs, part.inputs, part.offset, out.stride(0), plan.segment_steps, ahead, format_string(part.format),
        plan.step, tile.rows, tile.columns, tile.stages, plan.at_once,
        num_warps=tile.warps, maxnreg=tile.registers, launch_pdl=target.use_pdl,
    )  # fmt: skip
    return out


def sum_groups(x: Tensor, format: QuantFormat, offset: int, target: Target) -> Tensor | None:
    """Sums x [rows, inputs] over each of a matrix's padded groups, if the matrix has zero points or minimums.

    The sums are float32 [groups, rows], with room after the rows so that a tile can read its own with no mask.
    """
    if not format.shifted:
        return None
    columns, height = triton.cdiv(offset + x.shape[1], STRIP.value) * STRIP.value, MAX_TILE_ROWS.value
    sums = x.new_empty(columns // format.group, triton.cdiv(len(x), height) * height, dtype=torch.float32)
    if sums.numel():
        _sum_groups[len(x), triton.cdiv(columns, SPAN)](
            x, sums, x.shape[1], offset, *sums.shape, format.group, SPAN // format.group, launch_pdl=target.use_pdl
        )
    return sums


@Kernel
@triton.jit
def _sum_groups(
    x: tl.tensor, sums: tl.tensor, inputs: tl.tensor, offset: tl.tensor, groups: tl.tensor, sums_stride: tl.tensor,
    GROUP: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    columns = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :] - offset
    pdl_trigger_and_wait()
    values = tl.load(x + row * inputs + columns, (columns >= 0) & (columns < inputs), 0.0).to(tl.float32)
    tl.store(sums + group * sums_stride + row, tl.sum(values, 1), group < groups)


@Kernel
@triton.jit(do_not_specialize=["rows", "segment_steps", "ahead"])
def _matmul(
    x: tl.tensor, sums: tl.tensor | None, data: tl.tensor, scales: tl.tensor, bias: tl.tensor | None, out: tl.tensor,
    partials: tl.tensor, counters: tl.tensor, sums_stride: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, offset: tl.tensor, out_stride: tl.tensor,
    segment_steps: tl.tensor, ahead: tl.tensor, FORMAT: tl.constexpr, STEP: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STAGES: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    first_row, first_output = locate((rows + ROWS - 1) // ROWS, (outputs + OUTPUTS - 1) // OUTPUTS, 16)
    first_row, first_output = first_row * ROWS, first_output * OUTPUTS

    # Only a tile's base address needs 64 bits. From here on, indices are within the tile.
    row, output = tl.arange(0, ROWS), tl.arange(0, OUTPUTS)
    live, held = row < rows - first_row, output < outputs - first_output
    if ahead > 0:
        _prefetch_weights(data, scales, first_output, held, inputs, offset, segment_steps, ahead, FORMAT, STEP)
    if sums is not None:
        sums += first_row + row
    pdl_wait()
    acc, last = multiply_tile(
        x + first_row.to(tl.int64) * inputs + (row * inputs)[:, None], sums, sums_stride, live, data, scales,
        first_output, held, inputs, offset, segment_steps, partials, counters, FORMAT, STEP, STAGES, AT_ONCE,
    )  # fmt: skip
    if last:
        if bias is not None:
            acc += tl.load(bias + first_output + output, held, 0.0)[:, None]
        out += first_row.to(tl.int64) * out_stride + first_output
        places = (row.to(tl.int64) * out_stride)[None, :] + output[:, None]
        tl.store(out + places, round_to(acc, out.dtype.element_ty), live[None, :] & held[:, None])


@triton.jit
def locate(height: tl.tensor, width: tl.tensor, BAND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's place in a grid of tiles.

    BAND rows of tiles cross it together, and so share data in L2.
    """
    band, place = tl.program_id(0) // (BAND * width) * BAND, tl.program_id(0) % (BAND * width)
    across = tl.minimum(height - band, BAND)
    return band + place % across, place // across


@triton.jit
def multiply_tile(
    x: tl.tensor, sums: tl.tensor | None, sums_stride: tl.tensor, live: tl.tensor, data: tl.tensor, scales: tl.tensor,
    first_output: tl.tensor, held: tl.tensor, inputs: tl.tensor, offset: tl.tensor, segment_steps: tl.tensor,
    partials: tl.tensor, counters: tl.tensor, FORMAT: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the tile [outputs, rows], and whether it is complete and this program must store it.

    x and sums point at the tile's rows.
    """
    ROWS: tl.constexpr = live.shape[0]
    OUTPUTS: tl.constexpr = held.shape[0]
    tile, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    output, steps = tl.arange(0, OUTPUTS), tl.cast((offset + inputs + STEP - 1) // STEP, tl.int32)
    if bits_of(FORMAT) == 0:
        data = data + first_output.to(tl.int64) * inputs + (output * inputs)[:, None]
    else:
        panel = (first_output // PANEL).to(tl.int64)
        panel_words, panel_scales = panel_sizes(steps, FORMAT)
        data = data + panel * panel_words + (output // PANEL * panel_words + output % PANEL * RUN)[:, None]
        scales = scales + panel * panel_scales + (output // PANEL * panel_scales + output % PANEL)

    acc = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    for first in range(part * segment_steps, steps, parts * segment_steps):
        segment = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
        for step in tl.range(first, tl.minimum(first + segment_steps, steps), num_stages=STAGES):
            if bits_of(FORMAT) == 0:
                columns = step * STEP + tl.arange(0, STEP)[None, :]
                weights = tl.load(data + columns, held[:, None] & (columns < inputs), 0.0)
                activations = tl.load(x + columns, live[:, None] & (columns < inputs), 0.0)
                segment = dot(weights, tl.trans(activations), segment)
            else:
                segment = _add_strip(
                    segment, x, sums, sums_stride, data, scales, live, inputs, offset, steps, tl.cast(step, tl.int32),
                    FORMAT,
                )  # fmt: skip
        acc += segment
    pdl_trigger()

    last = parts == 1
    if parts > 1:
        acc, last = _add_parts(acc, partials + tile * parts * (ROWS * OUTPUTS), counters + tile, live, AT_ONCE)
    return acc, last


@triton.jit
def _prefetch_weights(
    data: tl.tensor, scales: tl.tensor, first_output: tl.tensor, held: tl.tensor, inputs: tl.tensor, offset: tl.tensor,
    segment_steps: tl.tensor, ahead: tl.tensor, FORMAT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Prefetches the weights of the program's first steps into L2, while the kernels before it end."""
    output, first = first_output.to(tl.int64) + tl.arange(0, held.shape[0]), tl.program_id(1) * segment_steps
    if bits_of(FORMAT) == 0:
        columns = tl.minimum(ahead * STEP, inputs - first * STEP)
        prefetch(data + output * inputs + first * STEP, tl.where(held & (inputs % 8 == 0), columns, 0))
    else:
        WORDS: tl.constexpr = CHUNK * low_bits_of(FORMAT) // 4
        strips = tl.cast((offset + inputs + STRIP - 1) // STRIP, tl.int32)
        panel_words, panel_scales = panel_sizes(strips, FORMAT)
        leads = output % PANEL == 0
        words = tl.minimum(ahead, strips - first) * WORDS
        prefetch(data + output // PANEL * panel_words + first * WORDS, tl.where(leads, words, 0))
        prefetch(scales + output // PANEL * panel_scales, tl.where(leads & (first == 0), panel_scales, 0))


@triton.jit
def _add_strip(
    acc: tl.tensor, x: tl.tensor, sums: tl.tensor | None, sums_stride: tl.tensor, words: tl.tensor,
    scales: tl.tensor, live: tl.tensor, inputs: tl.tensor, offset: tl.tensor, strips: tl.tensor, strip: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds one strip to acc. The matrix is padded, so only x is masked. A run with two groups is taken twice."""
    GROUP: tl.constexpr = group_of(FORMAT)
    lanes = tl.arange(0, RUN)[None, :]
    for column in tl.static_range(0, STRIP, GROUP if GROUP < RUN else RUN):
        if column % GROUP == 0:
            unscaled = tl.full(acc.shape, 0.0, tl.float32)
        columns = strip * STRIP + column // RUN * RUN - offset + lanes
        wanted = (columns >= 0) & (columns < inputs)
        if GROUP < RUN:
            wanted &= lanes // GROUP == tl.cast(column, tl.int32) % RUN // GROUP
        activations = tl.trans(tl.load(x + columns, live[:, None] & wanted, 0.0))
        codes = load_codes(words + lanes, strips, strip, column // RUN, FORMAT, activations.dtype)
        unscaled = dot(codes, activations, unscaled)
        if column % GROUP + RUN >= GROUP:
            scale, shift = load_factors(scales, strips, strip, column, FORMAT)
            acc += unscaled * scale[:, None]
            if sums is not None:
                group = strip * (STRIP // GROUP) + column // GROUP
                acc += tl.load(sums + group * sums_stride)[None, :] * shift[:, None]
    return acc


@triton.jit
def _add_parts(
    acc: tl.tensor, sums: tl.tensor, counter: tl.tensor, live: tl.tensor, AT_ONCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the split-K sum, and whether this program finished its tile last. Only the last one has the sum."""
    OUTPUTS: tl.constexpr = acc.shape[0]
    CELLS: tl.constexpr = OUTPUTS * acc.shape[1]
    parts = tl.num_programs(1)
    sums += tl.arange(0, acc.shape[1])[None, :] * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    tl.store(sums + tl.program_id(1) * CELLS, acc, live[None, :])
    tl.debug_barrier()  # one thread counts for the program, after all of them have stored
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == parts - 1
    acc = tl.full(acc.shape, 0.0, tl.float32)
    if last:
        tl.store(counter, 0)
        for done in range(0, parts, AT_ONCE):
            for ahead in tl.static_range(AT_ONCE):  # .cg reads L2, where the other programs' stores are
                wanted = live[None, :] & (done + ahead < parts)
                acc += tl.load(sums + (done + ahead) * CELLS, wanted, 0.0, cache_modifier=".cg")
    return acc, last
