"""Which batches replay a graph, and what a replay sees."""

import pytest
import torch

from batches import make_batch
from shardline_kernels.cuda.device import CudaDevice, EmulatedDevice
from shardline_kernels.cuda.graphs import GraphedPass
from shardline_kernels.ops import Limits

LIMITS = Limits(16, 16, 64, graphs=(1, 2, 4))


def echo(batch):
    """For each logit row: its token and slot, the rows of the pass, and how many of them write KV."""
    rows, writing = batch.logit_rows.long(), (batch.slots >= 0).sum().int()
    columns = batch.tokens[rows], batch.slots[rows], torch.full_like(batch.logit_rows, len(batch.tokens))
    return torch.stack([*columns, writing.expand(len(rows))], dim=1)


def decodes(count, first_token=100):
    runs = [(17 + i, 1, [0, i + 1]) for i in range(count)]
    return make_batch(runs, list(range(first_token, first_token + count)), range(count))


@pytest.fixture
def device():
    yield (device := (CudaDevice if torch.cuda.is_available() else EmulatedDevice)(0))
    device.release()


@pytest.mark.parametrize(("count", "rows"), [(1, 1), (2, 2), (3, 4), (4, 4), (5, 5)])
def test_decodes_are_padded_to_the_next_graph_and_the_padding_writes_no_kv(device, count, rows):
    recording = GraphedPass(device, echo, LIMITS, False, lambda: None)
    recording(decodes(4, first_token=7))
    assert recording(decodes(count)).tolist() == [[100 + i, 16 * (i + 1) + 1 + i, rows, count] for i in range(count)]


def test_a_batch_with_a_prefill_is_not_padded(device):
    batch = make_batch([(3, 1, [2]), (0, 2, [1])], [5, 6, 7], [0, 2])
    assert GraphedPass(device, echo, LIMITS, False, lambda: None)(batch).tolist() == [[5, 35, 3, 3], [7, 17, 3, 3]]


def test_steps_that_are_queued_without_a_wait_each_see_their_own_batch(device):
    recording = GraphedPass(device, echo, LIMITS, False, lambda: None)
    if torch.cuda.is_available():
        torch.cuda._sleep(200_000_000)  # so that the host runs far ahead
    waits = [device.download([recording(decodes(1 + step % 5, step))]) for step in range(40)]
    for step, wait in enumerate(waits):
        assert wait()[0][:, 0].tolist() == list(range(step, step + 1 + step % 5))
