"""An MoE layer's first and last kernels, which route tokens to experts and sum the experts' results.

A row's results are summed in float32: the shared expert's, and then the others' from the best down.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels.grouped_matmul import MatrixTable, Routing, group_pairs
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.pdl import pdl_trigger_and_wait
from shardline_kernels.cuda.kernels.precision import round_to
from shardline_kernels.cuda.kernels.rowwise import SPAN, act_and_mul
from shardline_kernels.cuda.kernels.tiles import Target
from shardline_kernels.ops import Activation, RouterRule


def route(scores: Tensor, routing: Routing, normalize: bool, rule: RouterRule, target: Target) -> Tensor:
    """Picks each row's top experts, groups the pairs in `routing`, and returns each pair's weight.

    The rule's tensors are on the device.
    """
    (experts, rows), weights = routing.members.shape, torch.empty_like(routing.picks, dtype=torch.float32)
    _route[(rows,)](
        scores, rule.bias, rule.gains, weights, routing.picks, routing.counts, routing.members, routing.tile_rows,
        scores.shape[1], experts, len(weights) // rows, normalize, rule.sigmoid, rule.groups, rule.kept_groups,
        triton.next_power_of_2(experts), num_warps=1, launch_pdl=target.use_pdl,
    )  # fmt: skip
    return weights


def suits_torch(gate_up: MatrixTable, down: MatrixTable, target: Target) -> bool:
    """Tells whether `multiply_sorted` can run. On other GPUs torch loops over the experts, and waits for counts."""
    if gate_up.stacked is None or down.stacked is None or target.deterministic or target.dtype != torch.bfloat16:
        return False
    experts, hidden, width = down.stacked.shape
    return target.capability[0] in (9, 10) and experts < 1024 and hidden % 8 == width % 8 == 0


def multiply_sorted(
    x: Tensor, gate_up: MatrixTable, down: MatrixTable, routing: Routing, activation: Activation,
    weights: Tensor | None, target: Target,
) -> Tensor:  # fmt: skip
    """Computes each pair's result [pairs, hidden] with torch's grouped matmul, over the pairs sorted by expert.

    `weights` [pairs], if given, multiply gate_up's results.
    """
    assert gate_up.stacked is not None and down.stacked is not None
    order, ends = routing.picks.argsort(), routing.counts[1 : 1 + len(down.stacked)].cumsum(0, dtype=torch.int32)
    taken = x.index_select(0, order // (len(order) // len(x)))
    weights = None if weights is None else weights.index_select(0, order)
    inner = act_and_mul(torch._grouped_mm(taken, gate_up.stacked.mT, ends), activation, target, weights)
    results = torch._grouped_mm(inner, down.stacked.mT, ends)
    return torch.empty_like(results).index_copy_(0, order, results)


def combine(
    results: Tensor, weights: Tensor | None, scores: Tensor, shared: Tensor | None, gated: bool, target: Target
) -> Tensor:
    """Sums each row's results. If `gated`, the shared expert's weight is the sigmoid of the row's last score."""
    out = results.new_empty(len(scores), results.shape[1])
    _combine[len(out), triton.cdiv(out.shape[1], SPAN)](
        results, weights, scores, shared, out, gated, scores.shape[1], len(results) // len(out), out.shape[1], SPAN,
        launch_pdl=target.use_pdl,
    )  # fmt: skip
    return out


@Kernel
@triton.jit(do_not_specialize=["tile_rows"])
def _route(
    scores: tl.tensor, bias: tl.tensor | None, gains: tl.tensor | None, weights: tl.tensor, picks: tl.tensor,
    counts: tl.tensor, members: tl.tensor, tile_rows: tl.tensor, SCORES: tl.constexpr, EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr, NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Picks CHOSEN different experts whatever the scores are. A NaN ranks first, and makes the weights NaN."""
    row, expert = tl.program_id(0), tl.arange(0, SPAN)
    pdl_trigger_and_wait()
    score = tl.load(scores + row * SCORES + expert, expert < EXPERTS, -float("inf"))
    merit, sigmoid = _nan_first(score), 1 / (1 + tl.exp(-score))
    if bias is not None:
        merit = _nan_first(sigmoid + tl.load(bias + expert, expert < EXPERTS, -float("inf")))
    if GROUPS > 1:
        merit = _keep_best_groups(merit, expert, EXPERTS // GROUPS, GROUPS, KEPT_GROUPS, 1 if bias is None else 2)
    rank = _rank(merit, expert, CHOSEN)
    shares = sigmoid if SIGMOID else tl.exp(score - tl.max(_nan_first(score)))
    chosen, pair = rank >= 0, row * CHOSEN + rank
    if NORMALIZE:
        shares = tl.where(chosen, shares, 0.0)
    if not SIGMOID:
        shares /= tl.sum(shares)
    elif NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    if gains is not None:
        shares *= tl.load(gains + expert, expert < EXPERTS, 0.0)
    tl.store(weights + pair, shares, chosen)
    tl.store(picks + pair, expert, chosen)
    group_pairs(pair, expert, chosen, counts, members, tl.num_programs(0), EXPERTS, tile_rows)


@triton.jit
def _nan_first(merit: tl.tensor) -> tl.tensor:
    return tl.where(merit == merit, merit, float("inf"))


@triton.jit
def _rank(merit: tl.tensor, index: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Ranks the COUNT best indices from 0, with ties to the lower, and the rest -1. Lanes may share an index."""
    rank = tl.full(merit.shape, -1, tl.int32)
    for turn in range(COUNT):
        best = tl.max(tl.where(rank < 0, merit, -float("inf")))
        rank = tl.where(index == tl.min(tl.where((rank < 0) & (merit == best), index, merit.shape[0])), turn, rank)
    return rank


@triton.jit
def _keep_best_groups(
    merit: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr,
    BEST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Ranks groups of SIZE experts by the sum of their BEST best, and makes the merit -inf outside the KEPT best."""
    group, totals = expert // SIZE, tl.full(merit.shape, -float("inf"), tl.float32)
    for each in range(GROUPS):
        best = _rank(tl.where(group == each, merit, -float("inf")), expert, BEST) >= 0
        totals = tl.where(group == each, tl.sum(tl.where(best, merit, 0.0)), totals)
    return tl.where(_rank(totals, group, KEPT) >= 0, merit, -float("inf"))


@Kernel
@triton.jit
def _combine(
    results: tl.tensor, weights: tl.tensor | None, scores: tl.tensor, shared: tl.tensor | None, out: tl.tensor,
    GATED: tl.constexpr, SCORES: tl.constexpr, CHOSEN: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    acc, inside = tl.full((SPAN,), 0.0, tl.float32), columns < WIDTH
    pdl_trigger_and_wait()
    if shared is not None:
        gate = tl.load(scores + row * SCORES + SCORES - 1)
        acc = tl.load(shared + row * WIDTH + columns, inside, 0.0).to(tl.float32)
        if GATED:
            acc /= 1 + tl.exp(-gate)
    for turn in tl.static_range(CHOSEN):
        pair = row * CHOSEN + turn
        weight = 1.0 if weights is None else tl.load(weights + pair)
        acc += weight * tl.load(results + pair * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, round_to(acc, out.dtype.element_ty), inside)
