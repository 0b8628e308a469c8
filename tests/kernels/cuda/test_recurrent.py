"""The convolution, the gated delta rule and Mamba2's scan, against the reference."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from batches import make_batch, random
from shardline_kernels.cuda.kernels import recurrent
from shardline_kernels.cuda.kernels.batch import JOB_TOKENS, Bucket
from shardline_kernels.ops import NO_STATE, Limits
from shardline_kernels.recurrent import DeltaRule, Ssm
from shardline_kernels.reference import ReferenceOps
from tests.kernels.cuda.harness import DEVICE, DTYPES, ON_GPU, assert_near, checked, cuda_ops, on_gpu

pytestmark = checked
BF16, F16, F32 = DTYPES
SLOTS = 8


class Conv:
    def __init__(self, channels, taps, extra=0, silu=True):
        self.weight, self.bias, self.silu = random(channels, taps), random(channels) if silu else None, silu
        self.widths, self.state_width = (channels + extra, 0), channels * (taps - 1)

    def __call__(self, ops, x, _, state):
        return ops.causal_conv(x, self.weight, self.bias, self.silu, state)


class Delta:
    def __init__(self, key_heads, heads, key_dim, value_dim):
        self.rule = DeltaRule(key_heads, key_dim, value_dim, -random(heads).exp(), 3 * random(heads, seed=1) - 3)
        self.widths, self.state_width = (2 * key_heads * key_dim + heads * value_dim, 2 * heads), self.rule.state_width

    def __call__(self, ops, qkv, gates, state):
        return ops.gated_delta(qkv, gates.float(), self.rule, state)


class Scan:
    def __init__(self, groups, heads, head_dim, state_dim, limits=(0.0, float("inf"))):
        vectors = -random(heads).exp(), 2 * random(heads, seed=1) - 2, random(heads, seed=2)
        self.ssm = Ssm(groups, head_dim, state_dim, *vectors, limits)
        self.widths, self.state_width = (heads * head_dim + 2 * groups * state_dim, 5 + heads), self.ssm.state_width

    def __call__(self, ops, xbc, steps, state):
        return ops.selective_scan(xbc, steps, self.ssm, state)


SMALL = {"conv": Conv(5, 4, extra=3), "delta": Delta(1, 1, 6, 3), "scan": Scan(1, 1, 3, 6, (0.1, 0.4))}
REAL = {
    "Qwen3.5 conv": Conv(8192, 4, extra=4096),
    "LFM2 conv": Conv(2048, 3, silu=False),
    "Qwen3.5": Delta(16, 48, 128, 128),
    "Nemotron-H": Scan(8, 64, 64, 128),
    "Granite 4": Scan(1, 48, 64, 256),
}
LAYERS = {
    "wide conv": Conv(600, 3, silu=False),
    "one tap": Conv(3, 1),
    "no channels": Conv(0, 4),
    "delta in groups": Delta(2, 4, 4, 2),
    "delta in tiles": Delta(1, 1, 130, 11),
    "delta of no heads": Delta(0, 0, 4, 4),
    "scan in groups": Scan(2, 4, 2, 4),
    "scan in tiles": Scan(1, 1, 11, 130),
    "scan of no heads": Scan(0, 0, 4, 4),
}
EVERY_KIND = [*SMALL, *on_gpu(*REAL)]


class Steps:
    """Runs a layer over chunks of a few sequences, with states that start as NaN."""

    def __init__(self, name, dtype=F32, length=8, deterministic=False):
        self.layer, self.dtype, self.deterministic = (SMALL | LAYERS | REAL)[name], dtype, deterministic
        self.rows = [[random(length, width, seed=i).to(dtype) for width in self.layer.widths] for i in range(3)]
        self.state, self.expected_state = (torch.full((SLOTS, self.layer.state_width), torch.nan) for _ in range(2))
        self.state = self.state.to(DEVICE)

    def inputs(self, chunks):
        """Each chunk is (sequence, start, end, source, the target after each of some positions)."""
        batch = make_batch([(start, end - start, [0] * (end // 16 + 1)) for _, start, end, *_ in chunks])
        targets = [kept.get(row + 1, NO_STATE) for _, start, end, _, kept in chunks for row in range(start, end)]
        batch = batch._replace(
            state_sources=np.array([chunk[3] for chunk in chunks], np.int32), state_targets=np.array(targets, np.int32)
        )
        return batch, [torch.cat([self.rows[i][part][start:end] for i, start, end, *_ in chunks]) for part in (0, 1)]

    def run(self, *chunks, bucket=None):
        batch, tensors = self.inputs(chunks)
        padding = bucket.tokens - len(batch.tokens) if bucket else 0
        padded = [torch.cat([x, x.new_full((padding, x.shape[1]), torch.nan)]).to(DEVICE) for x in tensors]
        return self.layer(cuda_ops(self.dtype, batch, self.deterministic, bucket), *padded, self.state).cpu()

    def check(self, *chunks):
        batch, tensors = self.inputs(chunks)
        expected = self.layer(ReferenceOps(batch), *(x.float() for x in tensors), self.expected_state)
        assert_near(self.run(*chunks), expected, self.dtype)
        assert torch.equal(self.state.isnan().cpu(), self.expected_state.isnan())


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, F32) for name in LAYERS), *((name, dtype) for name in EVERY_KIND for dtype in DTYPES)]
)
def test_sequences_go_on_in_place_and_from_snapshots_as_in_the_reference(name, dtype):
    steps = Steps(name, dtype)
    steps.check((0, 0, 4, NO_STATE, {2: 5, 4: 0}), (1, 0, 1, NO_STATE, {1: 7}))
    steps.check((1, 1, 3, 7, {2: 1, 3: 7}), (0, 4, 5, 0, {5: 0}), (2, 2, 3, 5, {3: 2}))
    steps.check((0, 5, 6, 0, {}), (1, 2, 3, 1, {}), (2, 3, 4, 7, {}))


@pytest.mark.parametrize("name", EVERY_KIND)
def test_a_chunk_of_several_jobs_keeps_its_snapshots_and_overwrites_its_own_source(name, monkeypatch):
    job = JOB_TOKENS if ON_GPU else 4
    monkeypatch.setattr("shardline_kernels.cuda.kernels.batch.JOB_TOKENS", job)
    monkeypatch.setattr(recurrent, "JOB_ROWS", type(recurrent.JOB_ROWS)(job))
    steps, end = Steps(name, length=2 * job + 4), 2 * job + 3
    steps.check((0, 0, 2, NO_STATE, {2: 0}))
    steps.check((0, 2, end, 0, {job + 2: 1, job + 3: 2, end: 0}))
    steps.check(*((0, first, first + 1, slot, {}) for slot, first in enumerate([end, job + 2, job + 3])))


@pytest.mark.parametrize("name", EVERY_KIND)
def test_deterministic_bits_do_not_depend_on_the_chunks_or_the_batch(name):
    cuts = [0, 1, 3, 17, 18, 200, 600] if ON_GPU else [0, 1, 3, 6]
    steps = Steps(name, BF16, cuts[-1], deterministic=True)
    whole = steps.run((0, 0, cuts[-1], NO_STATE, {cuts[-1]: 0}))
    for start, end in pairwise(cuts):
        beside = steps.run((1, 0, 1, NO_STATE, {}), (0, start, end, 1 if start else NO_STATE, {end: 1}))
        assert torch.equal(beside[1:], whole[start:end])
    assert torch.equal(steps.state[0], steps.state[1])


@pytest.mark.parametrize("name", EVERY_KIND)
@pytest.mark.parametrize(
    "bucket", [Bucket.decode(8, 16, False, states=True), Bucket.mixed(20, Limits(20, 1, 16, states=True), False)]
)
def test_padding_touches_no_slot_and_gets_zeros(name, bucket):
    steps, chunks = Steps(name), [(0, 0, 2, NO_STATE, {2: 3}), (1, 0, 1, NO_STATE, {})]
    padded = steps.run(*chunks, bucket=bucket)
    assert steps.state.isnan().all(1).tolist() == [slot != 3 for slot in range(SLOTS)]
    assert torch.equal(padded[:3], steps.run(*chunks))
    assert (padded[3:] == 0).all()


@pytest.mark.parametrize("name", SMALL)
def test_a_nan_reaches_only_its_own_sequence_from_its_own_row_on(name):
    steps, chunks = Steps(name), [(0, 0, 3, NO_STATE, {1: 0}), (1, 0, 1, NO_STATE, {1: 1})]
    clean = steps.run(*chunks)
    steps.rows[0][name != "conv"][1] = torch.nan
    result = steps.run(*chunks)
    assert torch.equal(result[[0, 3]], clean[[0, 3]]) and result[1:3].isnan().all()
    assert steps.state[:2].isfinite().all()


def test_a_graph_with_no_room_for_states_refuses_a_recurrent_op():
    with pytest.raises(ValueError, match=r"Limits\.states"):
        Steps("conv").run((0, 0, 1, NO_STATE, {}), bucket=Bucket.decode(1, 16, False))
