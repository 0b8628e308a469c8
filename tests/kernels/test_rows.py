import numpy as np
import pytest
import torch

from batches import make_batch, random, run_rows
from shardline_kernels.ops import ABSENT, UNGATED, Batch, ClampedSwiglu, Expert, Experts, Limits, RouterRule
from shardline_kernels.peaks import measure_cpu_peaks
from shardline_kernels.reference import ACTIVATIONS

WIDTHS = [1, 7, 16, 33, 960]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("adding", [True, False])
def test_norm_matches_the_reference_and_updates_the_residual(native, reference, width, adding):
    def norm(backend):
        x, residual = random(19, width) if adding else None, random(19, width, seed=1)
        return run_rows(backend, lambda ops: ops.add_norm(x, residual, random(width), 1e-5), 19), residual

    torch.testing.assert_close(norm(native), norm(reference))


@pytest.mark.parametrize("width", WIDTHS[1:])
def test_layer_norm_matches_the_reference_though_the_mean_is_large(native, reference, width):
    def norm(backend):
        x, residual, weight, bias = random(19, width), random(19, width, seed=1) + 30, *random(2, width)
        return run_rows(backend, lambda ops: ops.add_layer_norm(x, residual, weight, bias, 1e-12), 19), residual

    torch.testing.assert_close(norm(native), norm(reference), rtol=0, atol=5e-5)


@pytest.mark.parametrize("row", [-1, 3])
def test_a_row_outside_an_encoders_table_is_refused(native, row):
    x, batch = random(1, 7), make_batch([(0, 1, [0])])._replace(table_rows=np.int32([[0, row]]))
    with pytest.raises(ValueError, match="outside its table"):
        native.record(lambda ops: ops.add_table_rows(x, random(3, 7), 1) or x, Limits(1, 1))(batch)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_matches_the_reference_far_into_both_tails(native, reference, width, activation):
    x = random(5, 2 * width) * torch.tensor([0.01, 1, 10, 100, 1e4])[:, None]
    ours, theirs = (run_rows(backend, lambda ops: ops.act_and_mul(x, activation), 5) for backend in (native, reference))
    # torch's 1 + tanh cancels in the negative tail, where it is only as exact as a rounding of 1. So does its 1 + erf,
    # and both it and the kernel approximate erf.
    error = {"gelu_tanh": 1.2e-7, "gelu": 4e-7}.get(activation.removeprefix("ungated_"), 0)
    gate, up = (x, 1) if activation in UNGATED else (x[:, :width], x[:, width:].abs())
    cancelled = gate.abs().clamp(max=6) * up * error
    assert ((ours - theirs).abs() <= 1e-20 + 2e-6 * theirs.abs() + cancelled).all()


def test_the_clamped_swiglu_matches_the_reference_on_both_sides_of_its_limit(native, reference):
    x, swiglu = random(5, 66) * torch.tensor([0.01, 1, 10, 100, 1e4])[:, None], ClampedSwiglu(1.702, 7.0)
    ours, theirs = (run_rows(backend, lambda ops: ops.act_and_mul(x, swiglu), 5) for backend in (native, reference))
    torch.testing.assert_close(ours, theirs)


def embed_images(backend, level, rows, embeddings):
    x, batch = random(5, 7), make_batch([(0, 5, [0])])
    batch = batch._replace(image_rows=rows and np.int32(rows), image_embeddings=embeddings)
    return backend.record(lambda ops: ops.embed_images(x, level) or x, Limits(5, 1))(batch)


def test_an_images_first_level_replaces_its_rows_and_a_later_one_is_added(native, reference):
    embeddings, rows = random(2, 21), [1, 4]
    replaced, added = random(5, 7), random(5, 7)
    replaced[rows], added[rows] = embeddings[:, :7], added[rows] + embeddings[:, 14:]
    for backend in (native, reference):
        assert torch.equal(embed_images(backend, 0, rows, embeddings.numpy()), replaced)
        assert torch.equal(embed_images(backend, 2, rows, embeddings.numpy()), added)
        assert torch.equal(embed_images(backend, 0, None, None), random(5, 7))


@pytest.mark.parametrize(
    ("rows", "shape", "complaint"),
    [
        ([1, 5], (2, 14), "not ascending rows"),
        ([-1, 2], (2, 14), "not ascending rows"),
        ([2, 2], (2, 14), "not ascending rows"),
        ([1, 2], (1, 14), "do not agree"),
        ([1, 2], (2, 13), "narrower"),
        ([1, 2], None, "narrower"),
    ],
)
def test_image_rows_that_are_outside_the_batch_or_their_embeddings_are_refused(native, rows, shape, complaint):
    with pytest.raises(ValueError, match=complaint):
        embed_images(native, 1, rows, shape and random(*shape).numpy())


@pytest.mark.parametrize(
    ("activation", "rule"),
    [
        ("relu2", RouterRule()),
        ("relu2", RouterRule(sigmoid=True, weighs_inputs=True)),
        ("silu", RouterRule(groups=3, kept_groups=1)),
        ("silu", RouterRule(groups=6, kept_groups=2)),
    ],
    ids=["ungated", "ungated-inputs", "groups", "groups-of-one"],
)
def test_ungated_experts_and_groups_with_no_bias_match_the_reference(native, reference, activation, rule):
    def mixed(backend):
        shapes = (13 if activation == "relu2" else 26, 20), (20, 13)
        experts = [Expert(*(backend.pack(random(*shape, seed=i) / 4) for shape in shapes)) for i in range(6)]
        x, scores, moe = random(19, 20), random(19, 6), Experts(experts, 2, False, activation, rule)
        return run_rows(backend, lambda ops: ops.experts(x, scores, moe, None), 19)

    torch.testing.assert_close(mixed(native), mixed(reference))


def test_softcap_covers_a_wide_row_and_leaves_absent_tokens_absent(native, reference):
    def capped(backend):
        x = random(3, 40_001) * torch.tensor([1, 30, 1e4])[:, None]
        x[:, -1] = ABSENT
        return run_rows(backend, lambda ops: ops.softcap(x, 30.0) or x, 3)

    torch.testing.assert_close(capped(native), capped(reference))
    assert (capped(native)[:, -1] == ABSENT).all()


def test_an_unknown_activation_is_refused_by_name(native):
    with pytest.raises(ValueError, match="no activation named relu"):
        run_rows(native, lambda ops: ops.act_and_mul(random(5, 2), "relu"), 5)


def test_one_recording_serves_batches_of_any_size(native):
    x = random(20, 10)
    forward = native.record(lambda ops: ops.select(x), Limits(20, 4))
    for count, rows in [(20, [19, 0, 7]), (1, [0]), (5, [])]:
        assert torch.equal(forward(make_batch([(0, count, [0, 1])], logit_rows=rows)), x[rows])
    with pytest.raises(ValueError, match="more tokens than were recorded"):
        forward(make_batch([(0, 21, [0, 1])]))
    with pytest.raises(ValueError, match="more logit rows than were recorded"):
        forward(make_batch([(0, 20, [0, 1])], logit_rows=range(5)))


def test_an_array_that_would_need_a_copy_is_refused(native):
    for x in (random(4, 8).double(), random(8, 4).T):
        with pytest.raises(TypeError):
            native.record(lambda ops, x=x: ops.act_and_mul(x, "silu"), Limits(4, 4))


def test_a_batch_survives_its_trip_to_the_other_ranks():
    batch = make_batch([(3, 2, [4]), (15, 3, [1, 2])], tokens=[5, 6, 7, 8, 9], logit_rows=[1, 4])
    fuller = batch._replace(window_tables=batch.tables + 7, image_embeddings=random(2, 3).numpy(), draft=True)
    for sent in (batch, fuller):
        for ours, theirs in zip(Batch.from_bytes(sent.to_bytes()), sent, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_peaks_cover_every_format():
    peaks = measure_cpu_peaks("auto", 2)
    assert peaks.ops_per_second.keys() == {"float32", "float16", "bfloat16", "int8", "int4"}
    assert min(peaks.bytes_per_second, *peaks.ops_per_second.values()) > 0
