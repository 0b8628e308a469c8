"""The product that reads a matrix in its stored form: out[rows, outputs] = x[rows, inputs] @ weight.T + bias.

Weights are the tensor cores' first operand and rows the second, whose smallest size is 8 rather than 16. Codes enter
unscaled, so they are exact, and a group's float32 sum is multiplied by its scale afterwards.

Summation order: within a group, runs of 32 columns in order; within a segment, scaled groups in order; then the
segments in order; then the bias. The grid's second axis is either 1 or one program for each segment, with the same
result. In the second case programs leave their sums in `partials` [tiles, segments, ROWS, OUTPUTS], and whichever
finishes a tile last adds them up, so a split costs no second launch and no atomic touches a float.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from shardline_kernels.cuda.kernels.codes import PANEL, RUN, STRIP, panel_sizes, to_operand, to_scale
from shardline_kernels.cuda.kernels.precision import dot, narrow

BAND = tl.constexpr(16)  # tiles of rows that cross the matrix together, and so share it in L2


@triton.jit(do_not_specialize=["rows", "steps", "segment_steps"])
def product(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, bias: tl.tensor | None, out: tl.tensor,
    partials: tl.tensor, counters: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, offset: tl.tensor, steps: tl.tensor,
    segment_steps: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr, STEP: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STAGES: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    tile, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    band_tiles = BAND * ((outputs + OUTPUTS - 1) // OUTPUTS)
    band, place = tile // band_tiles * BAND, tile % band_tiles
    height = tl.minimum((rows + ROWS - 1) // ROWS - band, BAND)
    first_row, first_output = (band + place % height) * ROWS, place // height * OUTPUTS

    # Only the way to a tile needs 64 bits. From here on, indices are within it.
    row, output = tl.arange(0, ROWS), tl.arange(0, OUTPUTS)
    live, held = row < rows - first_row, output < outputs - first_output
    x = x + first_row.to(tl.int64) * inputs + (row * inputs)[:, None]
    if FORMAT == "plain":
        data = data + first_output.to(tl.int64) * inputs + (output * inputs)[:, None]
    else:
        panel = (first_output // PANEL).to(tl.int64)
        panel_words, panel_pairs = panel_sizes(steps, FORMAT, GROUP)
        data = data + panel * panel_words + (output // PANEL * panel_words + output % PANEL * RUN)[:, None]
        scales = scales + panel * panel_pairs + (output // PANEL * panel_pairs + output % PANEL)

    total = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    for first in range(part * segment_steps, steps, parts * segment_steps):
        segment = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
        for step in tl.range(first, tl.minimum(first + segment_steps, steps), num_stages=STAGES):
            if FORMAT == "plain":
                columns = step * STEP + tl.arange(0, STEP)[None, :]
                weights = tl.load(data + columns, held[:, None] & (columns < inputs), 0.0)
                activations = tl.load(x + columns, live[:, None] & (columns < inputs), 0.0)
                segment = dot(weights, tl.trans(activations), segment)
            else:
                segment = _add_strip(segment, x, data, scales, live, inputs, offset, step, FORMAT, GROUP)
        total += segment

    last = parts == 1
    if parts > 1:
        total, last = _add_parts(total, partials + tile * parts * (ROWS * OUTPUTS), counters + tile, live, AT_ONCE)
    if last:
        if bias is not None:
            total += tl.load(bias + first_output + output, held, 0.0)[:, None]
        out += first_row.to(tl.int64) * outputs + first_output
        places = (row.to(tl.int64) * outputs)[None, :] + output[:, None]
        tl.store(out + places, narrow(total, out.dtype.element_ty), live[None, :] & held[:, None])


@triton.jit
def _add_strip(
    total: tl.tensor, x: tl.tensor, words: tl.tensor, scales: tl.tensor, live: tl.tensor, inputs: tl.tensor,
    offset: tl.tensor, strip: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The matrix is padded, so only x needs masks."""
    RUNS: tl.constexpr = STRIP // RUN
    FIELDS: tl.constexpr = 4 if FORMAT == "int4" else 2
    lanes = tl.arange(0, RUN)[None, :]
    for run in tl.static_range(RUNS):
        group = strip * (STRIP // GROUP) + run * RUN // GROUP
        if run % FIELDS == 0:
            chunk = tl.load(words + ((strip * (RUNS // FIELDS) + run // FIELDS) * (PANEL * RUN) + lanes))
        if run * RUN % (2 * GROUP) == 0:
            pairs = tl.load(scales + (group >> 1) * PANEL)
        if run * RUN % GROUP == 0:
            unscaled = tl.full(total.shape, 0.0, tl.float32)
        columns = strip * STRIP + run * RUN - offset + lanes
        activations = tl.load(x + columns, live[:, None] & (columns >= 0) & (columns < inputs), 0.0)
        unscaled = dot(to_operand(chunk, run % FIELDS, FORMAT, activations.dtype), tl.trans(activations), unscaled)
        if (run + 1) * RUN % GROUP == 0:
            total += unscaled * to_scale(pairs, group)[:, None]
    return total


@triton.jit
def _add_parts(
    total: tl.tensor, sums: tl.tensor, counter: tl.tensor, live: tl.tensor, AT_ONCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Whether this program is its tile's last to finish, and if so the sum over all of them."""
    OUTPUTS: tl.constexpr = total.shape[0]
    CELLS: tl.constexpr = OUTPUTS * total.shape[1]
    parts = tl.num_programs(1)
    sums += tl.arange(0, total.shape[1])[None, :] * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    tl.store(sums + tl.program_id(1) * CELLS, total, live[None, :])
    tl.debug_barrier()  # one thread counts for the program, after all of them have stored
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == parts - 1
    total = tl.full(total.shape, 0.0, tl.float32)
    if last:
        tl.store(counter, 0)
        for done in range(0, parts, AT_ONCE):
            for ahead in tl.static_range(AT_ONCE):  # .cg reads L2, where the other programs' stores are
                wanted = live[None, :] & (done + ahead < parts)
                total += tl.load(sums + (done + ahead) * CELLS, wanted, 0.0, cache_modifier=".cg")
    return total, last
