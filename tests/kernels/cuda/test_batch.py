import numpy as np
import pytest
import torch

from batches import make_batch
from shardline_kernels.cuda.kernels.batch import (
    FIXED_SPLIT,
    JOB_FIELDS,
    JOB_TOKENS,
    MERGE_FIELDS,
    STATE_FIELDS,
    Bucket,
    DeviceBatch,
    Jobs,
    StateJobs,
    fill,
    long_prompts,
    sdpa_tokens,
)
from shardline_kernels.cuda.warmup import covering_batches, largest_batch, tuning_batches
from shardline_kernels.ops import BLOCK_TOKENS, Batch, Limits

POSITIONS = 131_072


def filled(batch, bucket):
    host = np.full(bucket.size, -7, dtype=np.int32)
    used = fill(host, batch, bucket)
    return DeviceBatch.view(torch.from_numpy(host[:used]), bucket), used


def jobs_of(section):
    return [Jobs(*fields) for fields in section.view(-1, JOB_FIELDS).tolist()]


def decodes(lengths):
    rows = np.arange(len(lengths) + 1, dtype=np.int32)
    tables = rows[:-1, None] + np.arange(-(-max(lengths) // BLOCK_TOKENS), dtype=np.int32)
    return Batch.plain(rows[:-1], np.array(lengths, dtype=np.int32) - 1, rows, tables, rows[:-1])


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_decode_jobs_cover_each_key_once_and_fit_the_bucket(deterministic, seed):
    generator = np.random.default_rng(seed)
    lengths = (POSITIONS ** generator.uniform(seed % 3 / 2, 1, [1, 3, 100, 256][seed % 4])).astype(int).tolist()
    for bucket in (Bucket.decode(256, POSITIONS, deterministic), Bucket.for_batch(decodes(lengths), deterministic)):
        view, _ = filled(decodes(lengths), bucket)
        jobs, reached, owned = jobs_of(view.decode_jobs), {}, {}
        for index, job in enumerate(jobs):
            if job.queries:
                assert job.start == reached.get(job.row, 0)
                assert job.start % (FIXED_SPLIT if deterministic else 128) == 0
                assert not (deterministic and job.start and job.stop - job.start > FIXED_SPLIT)
                assert job.stop == 0 or view.tables[job.table] == job.row
                reached[job.row] = job.stop
                owned.setdefault(job.row, []).append(index)
        assert reached == dict(enumerate(lengths + [0] * (bucket.tokens - len(lengths))))
        merges = [merge for merge in view.merges.view(-1, MERGE_FIELDS).tolist() if merge[2]]
        assert merges == [[row, own[0], len(own)] for row, own in owned.items() if len(own) > 1]
        assert all(jobs[index].partial == len(own) * (len(own) > 1) for own in owned.values() for index in own)
        assert not any(job.partial for job in jobs[view.partial_jobs :])


@pytest.mark.parametrize("seed", range(40))
def test_a_mixed_bucket_takes_the_batches_that_it_says_it_holds_and_gives_each_row_one_job(seed):
    generator, limits = np.random.default_rng(seed), Limits(4096, 24, 4096, states=seed % 2 == 1)
    counts = [1] * generator.integers(30) + (400 ** generator.random(generator.integers(1, 12)) + 1).astype(
        int
    ).tolist()
    runs = [(int(generator.integers(2) * generator.integers(3000)), count, [0] * 256) for count in counts]
    batch, held = make_batch(runs, logit_rows=[0]), 0
    for bucket in (Bucket.mixed(tokens, limits, False) for tokens in (8, 96, 320, 1024, 4096)):
        if not bucket.holds(Bucket.for_batch(batch, False)):
            with pytest.raises(ValueError, match="not fit"):
                filled(batch, bucket)
            continue
        (view, _), held = filled(batch, bucket), held + 1
        jobs = [job for job in jobs_of(view.prefill_jobs) + jobs_of(view.decode_jobs) if job.start == 0]
        assert sorted(job.row + i for job in jobs for i in range(job.queries)) == list(range(bucket.tokens))
        assert all(job.stop == 0 for job in jobs if job.row >= sum(counts))
        assert (view.slots >= 0).sum() == sum(counts)
        if limits.states:
            jobs = [StateJobs(*fields) for fields in view.state_jobs.view(-1, STATE_FIELDS).tolist()]
            rows = [job.row + i for job in jobs for i in range(min(job.left, JOB_TOKENS) + job.padding)]
            assert sorted(rows) == list(range(bucket.tokens))
    assert held


@pytest.mark.parametrize("limits", [Limits(4096, 256, POSITIONS), Limits(20_000, 8, 9000)], ids=str)
def test_the_warmup_takes_sdpa_through_every_length_that_a_request_can_bring(limits):
    warmed = {prompt.tokens for batch in tuning_batches(limits) for prompt in long_prompts(batch)}
    assert warmed == {sdpa_tokens(tokens) for tokens in range(min(limits.tokens, limits.positions) + 1)} - {0}
    assert 5 < len(warmed) < 16


def test_one_long_context_among_short_ones_is_spread_out_and_copies_no_padding():
    bucket = Bucket.decode(256, POSITIONS, False)
    view, used = filled(decodes([POSITIONS] + [16] * 255), bucket)
    assert max(job.stop - job.start for job in jobs_of(view.decode_jobs)) < POSITIONS / 100
    assert used < bucket.size / 100


def test_a_padded_batch_has_no_slots_past_its_rows_and_aligned_sections():
    bucket = Bucket.decode(3, 64, False)
    view, _ = filled(make_batch([(17, 1, [5, 9]), (0, 1, [2])], tokens=[7, 8], logit_rows=[1]), bucket)
    assert [part.tolist() for part in view[:3]] == [[7, 8, 0], [17, 0, 0], [9 * 16 + 1, 2 * 16, -1]]
    assert view.logit_rows.tolist() == [1, 0, 0]
    assert view.tables.tolist() == [5, 9, 2]
    assert all(part.storage_offset() % 4 == 0 for part in view if isinstance(part, torch.Tensor))


@pytest.mark.parametrize(
    "batch", [decodes([1] * 3), Batch.alone([0] * 17), decodes([200])], ids=["rows", "runs", "blocks"]
)
def test_a_batch_that_does_not_fit_is_refused(batch):
    with pytest.raises(ValueError, match="not fit"):
        filled(batch, Bucket.decode(2, 64, False))


@pytest.mark.parametrize("limits", [Limits(8192, 256, POSITIONS), Limits(300, 1, 4), Limits(50, 8, 21)], ids=str)
def test_rehearsals_reach_the_limits_and_keep_within_them(limits):
    largest = largest_batch(limits)
    reached = len(largest.tokens), len(largest.logit_rows), largest.positions.max() + 1
    assert reached == (limits.tokens, limits.logit_rows, limits.positions)
    for batch in (*covering_batches(limits), *tuning_batches(limits), largest):
        view, _ = filled(batch, Bucket.for_batch(batch, False))
        assert len(view.tokens) <= limits.tokens and len(view.logit_rows) <= limits.logit_rows
        assert view.positions.max() < limits.positions and view.slots.max() < BLOCK_TOKENS
