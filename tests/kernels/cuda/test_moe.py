import pytest
import torch

from batches import random
from forms import FORMS
from shardline_kernels.cuda.device import Device, EmulatedDevice
from shardline_kernels.cuda.offloader import WeightOffloader
from shardline_kernels.ops import Batch, ClampedSwiglu, Expert, Experts, RouterRule
from shardline_kernels.reference import PlainMatrix
from tests.kernels.cuda.harness import (
    COUNTERS,
    DEVICE,
    DTYPES,
    ON_GPU,
    Insisting,
    RoundingOps,
    assert_near,
    checked,
    cuda_ops,
    on_gpu,
    placed,
    random_weight,
    target,
)

pytestmark = checked
BF16, F16, F32 = DTYPES


class MoE:
    """Its experts take the schemes in turn. If they are biased, the first still has no biases."""

    def __init__(self, schemes, dtype, count=3, hidden=40, width=24, biased=False, gated=True):
        def weights(outputs, inputs):
            for index in range(count):
                whole = random_weight(outputs + index, inputs, schemes[index % len(schemes)], dtype)
                bias = random(outputs, seed=index) / 4 if biased and index else None
                yield whole[:outputs] if isinstance(whole, torch.Tensor) else whole.rows(slice(outputs)), bias

        pairs = list(zip(weights((1 + gated) * width, hidden), weights(hidden, width), strict=True))
        self.ours = [Expert(*(placed(weight, dtype, bias) for weight, bias in pair)) for pair in pairs]
        self.theirs = [Expert(*(PlainMatrix(*matrix) for matrix in pair)) for pair in pairs]
        self.dtype, self.hidden, self.autotuner = dtype, hidden, None
        self.activation, self.rule = "silu", RouterRule()

    def stack(self):
        offloader = WeightOffloader((Device if ON_GPU else EmulatedDevice)(0))
        for matrices in zip(*self.ours, strict=True):
            offloader.stack([offloader.hold(matrix) for matrix in matrices])
        offloader.enter()

    def inputs(self, rows, shared=False):
        x, extra = ((random(rows, self.hidden, seed=seed) * self.hidden**-0.5).to(self.dtype) for seed in range(2))
        return x, random(rows, len(self.ours) + shared), extra if shared else None

    def run(self, x, scores, shared, chosen=2, normalize=True, deterministic=False):
        x, scores, shared = (None if each is None else each.to(DEVICE, copy=True) for each in (x, scores, shared))
        ops = cuda_ops(self.dtype, None, deterministic, autotuner=self.autotuner)
        out = ops.experts(x, scores, Experts(self.ours, chosen, normalize, self.activation, self.rule), shared)
        assert not COUNTERS.any()
        return out.cpu()

    def check(self, x, scores, shared, chosen=2, normalize=True, deterministic=False):
        wide = None if shared is None else shared.float()
        reference = RoundingOps(Batch.alone([0]), self.dtype)
        experts = Experts(self.theirs, chosen, normalize, self.activation, self.rule)
        expected = reference.experts(x.float(), scores, experts, wide)
        # A stage's result may still round the other way, and the experts' results may cancel.
        assert_near(self.run(x, scores, shared, chosen, normalize, deterministic), expected, self.dtype, roundings=10)


@pytest.mark.parametrize(
    ("normalize", "shared", "dtype"), [(True, False, F32), (False, True, F32), (False, False, F16)]
)
def test_experts_match_the_reference(normalize, shared, dtype):
    moe = MoE(["plain"], dtype, count=5)
    moe.check(*moe.inputs(4, shared), normalize=normalize)


RULES = {
    "gains": (RouterRule(gains=random(6)), True),
    "sigmoid of inputs": (RouterRule(sigmoid=True, weighs_inputs=True), False),
    "bias": (RouterRule(sigmoid=True, bias=random(6) - 3), True),
    "groups": (RouterRule(True, random(6) / 8, 3, 2, random(6, seed=1)), True),
    "groups by their best": (RouterRule(groups=3, kept_groups=1), False),
}


@pytest.mark.parametrize("name", RULES)
def test_each_router_rule_and_an_ungated_shared_expert_match_the_reference(name):
    moe = MoE(["plain"], F32, count=6)
    moe.rule, normalize = RULES[name]
    x, scores, shared = moe.inputs(4, shared=True)
    scores[0, :6] = torch.tensor([9.0, -9.0, 1.0, 2.0, 1.5, 3.0])  # its best expert is in the worst group
    moe.check(x, scores[:, :6].contiguous(), shared, normalize=normalize)


@pytest.mark.parametrize(("schemes", "width"), [(["plain"], 24), (["int4-32"], 24), (["plain"], 0)], ids=str)
def test_biased_experts_with_a_clamped_swiglu_match_the_reference(monkeypatch, schemes, width):
    monkeypatch.setattr("shardline_kernels.cuda.ops.FUSED_ROWS", 2)
    moe = MoE(schemes, BF16, width=width, biased=True)
    moe.activation, moe.autotuner = ClampedSwiglu(1.702, 0.2), Insisting("grouped_mm")  # which would add no biases
    moe.stack()
    moe.check(*moe.inputs(3))


@pytest.mark.parametrize("path", ["grouped", "grouped_mm"])
def test_ungated_experts_match_the_reference(monkeypatch, path):
    monkeypatch.setattr("shardline_kernels.cuda.ops.FUSED_ROWS", 2)
    moe = MoE(["plain"], BF16, gated=False)
    moe.activation, moe.autotuner = "relu2", Insisting(path)
    moe.stack()
    moe.check(*moe.inputs(3))


def test_torchs_grouped_matmul_can_weigh_the_inputs(monkeypatch):
    monkeypatch.setattr("shardline_kernels.cuda.ops.FUSED_ROWS", 2)
    moe = MoE(["plain"], BF16)
    moe.rule, moe.autotuner = RULES["sigmoid of inputs"][0], Insisting("grouped_mm")
    moe.stack()
    moe.check(*moe.inputs(3))


@pytest.mark.parametrize(
    "schemes",
    [["int4-32", "plain", "int8-32"], ["gptq4-act-order"], ["q4_k"], *on_gpu(*([form] for form in FORMS))],
    ids="+".join,
)
def test_quantized_experts_match_the_reference(schemes):
    moe = MoE(schemes, BF16, hidden=140)
    for rows in (2, *on_gpu(300)):
        moe.check(*moe.inputs(rows))


@pytest.mark.parametrize(
    ("scheme", "sizes", "stacked", "offered"),
    [
        ("plain", (4, 40, 24), True, True),
        ("plain", (4, 40, 24), False, False),
        ("plain", (4, 40, 20), True, False),  # its rows would not start on 16 bytes
        ("gptq4-act-order", (4, 40, 24), True, False),
        *on_gpu(("plain", (128, 2048, 768), True, True)),
    ],
    ids=str,
)
def test_a_prefill_of_stacked_plain_experts_can_take_torchs_grouped_matmul(
    monkeypatch, scheme, sizes, stacked, offered
):
    rows = 600 if ON_GPU else 3
    monkeypatch.setattr("shardline_kernels.cuda.ops.FUSED_ROWS", rows - 1)  # the interpreter is slow over many
    moe = MoE([scheme], BF16, *sizes)
    moe.autotuner = Insisting("grouped_mm")
    if stacked:
        moe.stack()
    x, scores, shared = moe.inputs(rows, shared=True)
    scores[:, 1] = -9  # an expert that nobody chose
    moe.check(x, scores, shared)
    assert bool(moe.autotuner.offered) == (offered and target(BF16).capability[0] in (9, 10))


def test_ties_go_to_the_lower_index_and_an_expert_may_fill_several_tiles():
    moe = MoE(["plain"], F32)
    x, scores, _ = moe.inputs(18)
    moe.check(x, scores.zero_(), None)


@pytest.mark.parametrize(("rows", "width"), [(0, 24), (2, 0)])
def test_no_rows_and_a_rank_with_no_width_are_fine(rows, width):
    moe = MoE(["int4-32"], F32, width=width)
    moe.check(*moe.inputs(rows, shared=True))


@pytest.mark.parametrize("name", ["bias", "groups"])
def test_a_row_of_nan_scores_still_takes_real_experts_under_any_rule(name):
    moe = MoE(["plain"], F32, count=6)
    moe.rule, _ = RULES[name]
    x, scores, _ = moe.inputs(2)
    scores[0] = torch.nan
    assert moe.run(x, scores, None).isnan().sum(1).tolist() == [moe.hidden, 0]


def test_a_row_that_is_not_finite_spoils_only_itself():
    moe = MoE(["plain"], BF16)
    x, scores, _ = moe.inputs(4)
    clean = moe.run(x, scores, None)
    x[1], scores[1], scores[2] = torch.nan, torch.nan, -torch.inf
    spoiled = moe.run(x, scores, None)
    assert spoiled[1:3].isnan().all()
    assert torch.equal(spoiled[[0, 3]], clean[[0, 3]])


@pytest.mark.parametrize(("rows", "sizes"), [(5, ()), *on_gpu((700, (8, 4096, 512)))], ids=str)
def test_a_deterministic_row_does_not_depend_on_its_batch(rows, sizes):
    moe = MoE(["int4-32"], BF16, *sizes)
    x, scores, _ = moe.inputs(rows)
    together = moe.run(x, scores, None, deterministic=True)
    for some in (slice(3, 4), *on_gpu(slice(5, 45))):
        assert torch.equal(moe.run(x[some], scores[some], None, deterministic=True), together[some])


if DEVICE == "cuda":

    @pytest.mark.parametrize("scheme", ["plain", "int4-32", "int4-128", "int8-32"])
    def test_a_real_layers_experts_match_the_reference(scheme):
        moe = MoE([scheme], BF16, count=32, hidden=1024, width=512)
        for rows in (1, 9, 17, 64, 1000):
            moe.check(*moe.inputs(rows), chosen=8)
