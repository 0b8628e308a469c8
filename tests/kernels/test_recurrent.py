import mmap
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from batches import make_batch, random, run_rows
from shardline_kernels.backends import open_backend
from shardline_kernels.ops import NO_STATE, Limits
from shardline_kernels.recurrent import DeltaRule, Ssm

SLOTS = 40


def conv(channels, taps, biased=True, silu=True):
    weight, bias = random(channels, taps), random(channels) if biased else None
    return (channels + 3, 1), channels * (taps - 1), lambda ops, x, _, s: ops.causal_conv(x, weight, bias, silu, s)


def rates(heads):
    """From a head that forgets nearly nothing to one that forgets everything at once."""
    return -torch.logspace(-3, 2, heads)


def delta(key_heads, heads, key_dim, value_dim):
    rule = DeltaRule(key_heads, key_dim, value_dim, rates(heads), random(heads))
    widths = (2 * key_heads * key_dim + heads * value_dim, 2 * heads)
    return widths, rule.state_width, lambda ops, x, gates, s: ops.gated_delta(x, gates, rule, s)


def mamba(groups, heads, head_dim, state_dim, limits=(0.0, float("inf"))):
    ssm = Ssm(groups, head_dim, state_dim, rates(heads), random(heads), random(heads, seed=1), limits)
    widths = (heads * head_dim + 2 * groups * state_dim, heads + 5)
    return widths, ssm.state_width, lambda ops, x, steps, s: ops.selective_scan(x, steps, ssm, s)


OPS = {
    "conv": conv(1100, 4),
    "conv-plain": conv(7, 3, biased=False, silu=False),
    "conv-one-tap": conv(16, 1),
    "conv-long": conv(19, 9),
    "conv-no-channels": conv(0, 4),
    "delta": delta(1, 2, 128, 128),
    "delta-odd": delta(2, 6, 7, 61),
    "delta-largest": delta(1, 1, 512, 70),
    "delta-no-heads": delta(0, 0, 16, 16),
    "mamba": mamba(1, 3, 80, 128),
    "mamba-odd": mamba(2, 4, 3, 5, (0.3, 1.1)),
    "mamba-no-heads": mamba(0, 0, 16, 16),
}


class Layer:
    """Runs one op over chunks of some sequences, whose rows are random."""

    def __init__(self, backend, op, lengths):
        widths, state_width, call = OPS[op]
        self.rows = [[random(length, width, seed=i) for width in widths] for i, length in enumerate(lengths)]
        self.inputs = [torch.zeros(sum(lengths), width) for width in widths]
        self.state = backend.new_state(SLOTS, state_width)
        self.state.data.fill_(torch.nan)
        self.backend, self.call = backend, call
        self.recording = backend.record(lambda ops: call(ops, *self.inputs, self.state), Limits(sum(lengths), 1))

    def step(self, chunks):
        """A chunk is a sequence, its first and end positions, its source, and the targets by position."""
        for index, buffer in enumerate(self.inputs):
            rows = torch.cat([self.rows[sequence][index][first:end] for sequence, first, end, _, _ in chunks])
            buffer[: len(rows)] = rows
        targets = [kept.get(position, NO_STATE) for _, first, end, _, kept in chunks for position in range(first, end)]
        batch = make_batch([(first, end - first, [0] * 8) for _, first, end, _, _ in chunks])
        batch = batch._replace(state_sources=np.int32([each[3] for each in chunks]), state_targets=np.int32(targets))
        recording = self.recording
        if self.backend.name == "reference":  # which takes exactly the batch's rows
            inputs = [each[: len(targets)] for each in self.inputs]
            recording = self.backend.record(lambda ops: self.call(ops, *inputs, self.state), Limits(0, 0))
        return recording(batch).clone().split([end - first for _, first, end, _, _ in chunks])


@pytest.mark.parametrize("op", OPS)
def test_each_op_matches_the_reference_from_zeros_from_its_own_state_and_from_a_snapshot(native, reference, op):
    def results(backend):
        layer = Layer(backend, op, [50, 9])
        first = layer.step([(0, 0, 37, NO_STATE, {17: 3, 36: 1}), (1, 0, 2, NO_STATE, {1: 2})])
        second = layer.step([(1, 2, 3, 2, {2: 2}), (0, 37, 50, 1, {})])
        return [*first, *second, *layer.step([(0, 18, 25, 3, {}), (0, 18, 19, 3, {}), (1, 3, 9, 2, {})])]

    torch.testing.assert_close(results(native), results(reference), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("seed", range(4))
def test_the_bits_are_the_same_at_any_chunking_batch_threads_and_snapshots(native_name, op, seed):
    draw, lengths = np.random.default_rng(seed), [70, 33, 5]
    alone = Layer(open_backend(native_name, threads=1, spin=False), op, lengths)
    expected = [alone.step([(i, 0, length, NO_STATE, {})])[0] for i, length in enumerate(lengths)]
    layer = Layer(open_backend(native_name, threads=(1, 2, 3, 7)[seed], spin=False), op, lengths)
    kept = [{0: NO_STATE} for _ in lengths]  # each sequence's slots, by the position that they resume at
    for _ in range(25):
        free = list(draw.permutation(list(set(range(SLOTS)).difference(*(each.values() for each in kept)))))
        chunks = []
        for i in draw.permutation(len(lengths))[: draw.integers(1, 4)]:
            first = draw.choice([position for position in kept[i] if position < lengths[i]])
            end, source = min(first + draw.choice([1, 1, 2, 3, 16, 17, 40]), lengths[i]), kept[i][first]
            targets = {position: free.pop() for position in set(draw.integers(first, end, draw.integers(4)))}
            if source != NO_STATE and draw.random() < 0.5:
                targets[end - 1] = kept[i].pop(first)
            newest = dict(list(kept[i].items())[-5:]) | {position + 1: slot for position, slot in targets.items()}
            kept[i] = {0: NO_STATE} | newest
            chunks.append((i, first, end, source, targets))
        for (i, first, end, _, _), result in zip(chunks, layer.step(chunks), strict=True):
            assert torch.equal(result.view(torch.int32), expected[i][first:end].view(torch.int32))


@pytest.mark.parametrize("op", ["conv", "delta-odd", "mamba-odd"])
def test_a_nan_reaches_no_earlier_row_no_earlier_snapshot_and_no_other_sequence(native, op):
    layer = Layer(native, op, [20, 20])
    layer.rows[0][0][11] = torch.nan
    spoiled, other = layer.step([(0, 0, 20, NO_STATE, {10: 0}), (1, 0, 20, NO_STATE, {})])
    assert spoiled[11].isnan().all()
    assert all(each.isfinite().all() for each in (spoiled[:11], other, layer.state.data[0]))
    assert layer.state.data[1:].isnan().all()  # only the target was written


def test_slots_that_are_never_a_target_take_no_memory(native):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    (widths, state_width, call), before = OPS["delta"], resident()
    state, inputs = native.new_state(8192, state_width), [random(3, width) for width in widths]
    batch = make_batch([(0, 3, [0])])._replace(state_targets=np.int32([5, NO_STATE, 8191]))
    native.record(lambda ops: call(ops, *inputs, state), Limits(3, 1))(batch)
    assert state.data[8191].any()
    assert resident() - before < state.nbytes / 10


@pytest.mark.parametrize(
    ("sources", "targets", "complaint"),
    [
        ([SLOTS, -1], [-1, -1, -1], "outside the cache"),
        ([-1, -1], [-1, -2, -1], "outside the cache"),
        ([-1, -1], [-1, -1, SLOTS], "outside the cache"),
        ([-1], [-1, -1, -1], "do not agree"),
        ([-1, -1], [-1, -1], "do not agree"),
        ([-1, -1], [4, -1, 4], "target of two rows"),
        ([4, -1], [4, -1, -1], "while it is a source"),
        ([4, -1], [-1, -1, 4], "while it is a source"),
        ([4, 4], [-1, 4, -1], "while it is a source"),
    ],
)
def test_slots_that_are_outside_the_cache_or_raced_for_are_refused(native, sources, targets, complaint):
    batch = make_batch([(0, 2, [0]), (0, 1, [0])])
    with pytest.raises(ValueError, match=complaint):
        Layer(native, "conv-plain", [3]).recording(
            batch._replace(state_sources=np.int32(sources), state_targets=np.int32(targets))
        )


@pytest.mark.parametrize("op", ["conv-plain", "delta-odd", "mamba-odd"])
def test_a_batch_with_no_slots_starts_from_zeros_and_keeps_nothing(native, op):
    layer = Layer(native, op, [4, 6])
    expected = layer.step([(0, 0, 4, NO_STATE, {}), (1, 0, 6, NO_STATE, {})])
    batch = make_batch([(0, end - first, [0]) for first, end in pairwise([0, 4, 10])])
    assert torch.equal(layer.recording(batch), torch.cat(expected))
    assert layer.state.data.isnan().all()


@pytest.mark.parametrize("op", ["conv-plain", "delta-odd", "mamba-odd"])
def test_a_state_of_another_width_is_refused(native, op):
    widths, state_width, call = OPS[op]
    state = native.new_state(1, state_width - 1)
    with pytest.raises(ValueError, match="state does not match"):
        native.record(lambda ops: call(ops, *(random(1, width) for width in widths), state), Limits(1, 1))


@pytest.mark.parametrize("width", [0, 7, 64])
@pytest.mark.parametrize("activation", ["silu", "sigmoid", "identity"])
def test_gate_matches_the_reference_far_into_both_tails(native, reference, width, activation):
    def gated(backend):
        x, gates = random(3, width), random(3, width + 8) * torch.tensor([1, 10, 1e4])[:, None]
        return run_rows(backend, lambda ops: ops.gate(x, gates, 5, activation) or x, 3)

    torch.testing.assert_close(gated(native), gated(reference))


@pytest.mark.parametrize(("width", "size"), [(0, 8), (21, 7), (256, 128), (33, 33)])
def test_group_norm_matches_the_reference(native, reference, width, size):
    def normalized(backend):
        x = random(19, width) * torch.arange(width)
        return run_rows(backend, lambda ops: ops.group_norm(x, random(width), size, 1e-5) or x, 19)

    torch.testing.assert_close(normalized(native), normalized(reference))
