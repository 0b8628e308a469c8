"""Which batches replay a graph, and what a replay sees."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from batches import make_batch
from shardline_kernels.cuda.backend import CudaBackend
from shardline_kernels.cuda.device import Device, EmulatedDevice
from shardline_kernels.cuda.graphs import GraphedPass
from shardline_kernels.cuda.kernels.batch import Prompt
from shardline_kernels.cuda.offloader import WeightOffloader
from shardline_kernels.ops import NO_STATE, Limits

LIMITS = Limits(2048, 16, 2048, graphs=(1, 2, 4))
MIXED = replace(LIMITS, mixed_graphs=(8, 32, 256))


def echo(batch):
    """For each logit row: its token and slot, the rows of the pass, and how many of them write KV."""
    rows, writing = batch.logit_rows.long(), (batch.slots >= 0).sum().int()
    columns = batch.tokens[rows], batch.slots[rows], torch.full_like(batch.logit_rows, len(batch.tokens))
    return torch.stack([*columns, writing.expand(len(rows))], dim=1)


def record(device, limits=LIMITS, run=echo):
    recording = GraphedPass(device, run, False, lambda: None)
    recording.capture(limits)
    return recording


def decodes(count, first_token=100):
    runs = [(17 + i, 1, [0, i + 1]) for i in range(count)]
    return make_batch(runs, list(range(first_token, first_token + count)), range(count))


@pytest.fixture
def device():
    yield (device := (Device if torch.cuda.is_available() else EmulatedDevice)(0))
    device.release()


@pytest.mark.parametrize(("count", "rows"), [(1, 1), (2, 2), (3, 4), (4, 4), (5, 5)])
def test_decodes_are_padded_to_the_next_graph_and_the_padding_writes_no_kv(device, count, rows):
    recording = record(device)
    recording(decodes(4, first_token=7))
    assert recording(decodes(count)).tolist() == [[100 + i, 16 * (i + 1) + 1 + i, rows, count] for i in range(count)]


def test_a_small_batch_that_no_graph_holds_is_not_padded(device):
    batch = make_batch([(3, 1, [2]), (0, 4, [1])], [5, 6, 7, 8, 9], [0, 4])
    assert record(device)(batch).tolist() == [[5, 35, 5, 5], [9, 19, 5, 5]]


@pytest.mark.parametrize(("counts", "rows"), [([3], 4), ([2, 1, 4], 8), ([16, 9], 32), ([2] * 16, 32)], ids=str)
def test_drafts_replay_a_graph_with_logits_and_a_state_target_for_every_row(device, counts, rows):
    def run(batch):
        return torch.hstack([echo(batch), batch.state_targets[batch.logit_rows.long(), None]])

    recording, tokens = record(device, replace(MIXED, logit_rows=32, states=True), run), list(range(sum(counts)))
    batch = make_batch([(40, count, [0] * 4) for count in counts], tokens, tokens)
    batch = batch._replace(state_targets=batch.tokens + 1)
    assert recording(batch)[:, [0, 2, 4]].tolist() == [[token, rows, token + 1] for token in tokens]
    assert recording(batch, stores=False)[:, 4].tolist() == [NO_STATE] * len(tokens)


def test_a_step_with_an_image_runs_outside_the_graphs_and_a_later_decode_in_one(device):
    recording, batch = record(device), decodes(3)._replace(rope_positions=np.ones((3, 3), np.int32))
    assert recording(batch)[0, 2] == 4
    batch = batch._replace(image_rows=np.array([1], np.int32), image_embeddings=np.zeros((1, 8), np.float32))
    assert recording(batch)[0, 2] == 3


@pytest.mark.parametrize(
    ("counts", "rows"),
    [
        ([1, 2], 4),
        ([1] * 5, 8),  # more decodes than their own graphs hold
        ([1, 1, 7], 32),
        ([1, 17], 32),
        ([17] * 14, 238),  # too many prefills for any bucket's jobs
        ([1, 255], 256),
        ([1, 256], 272),  # no graph holds it
        ([2] * 16, 32),
    ],
    ids=str,
)
def test_a_step_with_prefills_is_padded_to_the_first_graph_that_holds_it(device, counts, rows):
    runs = [(3, count, list(range(20 * i, 20 * i + 17))) for i, count in enumerate(counts)]
    lasts = [sum(counts[: i + 1]) - 1 for i in range(len(counts))]
    batch, recording = make_batch(runs, list(range(sum(counts))), lasts), record(device, MIXED)
    recording(decodes(4))
    expected = [
        [last, 320 * i + count + 2, rows, sum(counts)]
        for i, (last, count) in enumerate(zip(lasts, counts, strict=True))
    ]
    assert recording(batch).tolist() == expected


def test_only_a_step_that_runs_op_by_op_offers_its_long_prompts_to_sdpa(device):
    seen = []
    recording = record(device, MIXED, lambda batch: seen.append(batch.prompts) or echo(batch))
    runs = [(5, 1, [0]), (0, 1600, [1] * 100), (16, 1100, [2] * 70), (0, 1023, [3] * 64)]
    recording(make_batch(runs, logit_rows=[0]))
    assert seen.pop() == (Prompt(row=1, tokens=1536, table=1, window_table=236),)
    assert set(seen) == {()}


def test_two_recordings_of_one_back_end_take_turns(device):
    offloader = WeightOffloader(device)
    backend, tables = CudaBackend(offloader, torch.float32, False, None, True), [torch.randn(110, n) for n in (8, 5)]
    offloader.enter()
    passes = [lambda ops, table=table: ops.select(ops.embed(table, 0)) for table in map(backend.pack, tables)]
    recordings = [backend.record(forward, MIXED) for forward in passes]
    for count in (3, 1):
        results = [recording(decodes(count)) for recording in recordings]
        assert all(
            torch.equal(ours.cpu(), table[100 : 100 + count]) for ours, table in zip(results, tables, strict=True)
        )


def test_steps_that_are_queued_without_a_wait_each_see_their_own_batch(device):
    recording = record(device, MIXED)
    if torch.cuda.is_available():
        torch.cuda._sleep(200_000_000)  # so that the host runs far ahead
    waits = [device.download([recording(decodes(1 + step % 5, step))]) for step in range(40)]
    for step, wait in enumerate(waits):
        assert wait()[0][:, 0].tolist() == list(range(step, step + 1 + step % 5))
