import pytest
import torch

from batches import make_batch, random, run_rows
from shardline_kernels.cpu.ceilings import measure_ceilings
from shardline_kernels.ops import Batch, Limits

WIDTHS = [1, 7, 16, 33, 960]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("adding", [True, False])
def test_norm_matches_the_reference_and_updates_the_residual(native, reference, width, adding):
    def norm(backend):
        x, residual = random(19, width) if adding else None, random(19, width, seed=1)
        return run_rows(backend, lambda ops: ops.add_norm(x, residual, random(width), 1e-5), 19), residual

    torch.testing.assert_close(norm(native), norm(reference))


@pytest.mark.parametrize("width", WIDTHS)
def test_the_activation_matches_the_reference_far_into_both_tails(native, reference, width):
    x = random(5, 2 * width) * torch.tensor([0.01, 1, 10, 100, 1e4])[:, None]
    ours, theirs = (run_rows(backend, lambda ops: ops.gated_silu(x), 5) for backend in (native, reference))
    torch.testing.assert_close(ours, theirs, atol=1e-20, rtol=2e-6)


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
            native.record(lambda ops, x=x: ops.gated_silu(x), Limits(4, 4))


def test_a_batch_survives_its_trip_to_the_other_ranks():
    batch = make_batch([(3, 2, [4]), (15, 3, [1, 2])], tokens=[5, 6, 7, 8, 9], logit_rows=[1, 4])
    assert [part.tolist() for part in Batch.from_bytes(batch.to_bytes())] == [part.tolist() for part in batch]


def test_ceilings_cover_every_format():
    ceilings = measure_ceilings("auto", 2)
    assert ceilings.ops_per_second.keys() == {"float32", "float16", "bfloat16", "int8", "int4"}
    assert min(ceilings.bytes_per_second, *ceilings.ops_per_second.values()) > 0
