"""The device's sampler against the host's, over the reference."""

import math
from random import Random

import numpy as np
import pytest
import torch

from batches import random
from shardline_kernels.cuda.device import Device, EmulatedDevice
from shardline_kernels.cuda.kernels import sampling
from shardline_kernels.cuda.sampling import DeviceSampler
from shardline_kernels.reference import ReferenceBackend
from shardline_kernels.sampling import Choice, Penalties, Query, SampleSpec, placeholder

ON_GPU = torch.cuda.is_available()
HOST = ReferenceBackend().sampler()
SETTINGS = [
    (0, 3, 0.5, 0),
    (1, 0, 1, 0),
    (1e-30, 0, 1, 0),
    (1e-45, 0, 0.9, 0),
    (2, 5, 1, 0),
    (1, 2**31 - 1, 0.9, 0),
    (1.5, 0, 0.3, 0),
    (1, 0, 1e-9, 0),
    (1, 0, 1, 0.1),
    (0.7, 200, 0.8, 0.001),
]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, on infinities


@pytest.fixture
def sample():
    device = (Device if ON_GPU else EmulatedDevice)(0)
    last = torch.zeros(256, dtype=torch.int32, device=device.place)
    sampler = DeviceSampler(device, lambda: last, lambda: None)
    return lambda logits, choices, queries=(): sampler(logits.to(device.place), choices, queries)


def plain(row, temperature=0):
    return Choice(row, SampleSpec(temperature, 0, 1, 0, row))


@pytest.mark.parametrize("width", [1, 301, 128_256 if ON_GPU else sampling.MAX_SPAN + 5])
def test_samples_match_the_reference(sample, width):
    keys, logits = Random(width), (random(7, width) * 12).round() / 4  # with ties
    settings = SETTINGS * (20 if ON_GPU else 2 if width == 301 else 1)
    choices = [Choice(keys.randrange(7), SampleSpec(*each, keys.getrandbits(64))) for each in settings]
    for some in (choices, [choice for choice in choices if not choice.spec.top_k][:4]):  # which copies no row
        assert sample(logits, some)().tokens == HOST(logits, some, [])().tokens


def test_logprobs_match_for_given_and_drawn_tokens(sample):
    logits = random(4, sampling.MAX_SPAN + 5) * 5 + 200
    logits[1, [3, 8000, 8195]] = 230
    choices = [plain(3, 1)._replace(bias=[(12, 100.0)])]
    for queries in (
        [Query(0, 7, 0), Query(3, placeholder(0), 0)],
        [Query(1, 8196, 5), Query(3, placeholder(0), 2), Query(2, 0, 0)],
    ):
        ours, theirs = sample(logits, choices, queries)(), HOST(logits, choices, queries)()
        assert ours.tokens == [12]
        for a, b in zip(ours.scores, theirs.scores, strict=True):
            assert ([token for token, _ in a.top], a.rank) == ([token for token, _ in b.top], b.rank)
            assert [a.chosen, *dict(a.top).values()] == pytest.approx([b.chosen, *dict(b.top).values()], abs=1e-5)


@pytest.mark.parametrize("width", [1, 128_256 if ON_GPU else 301])
def test_processed_logprobs_match_the_host(sample, width):
    keys, logits = Random(width), (random(7, width) * 12).round() / 4  # with ties
    usual = [each for each in SETTINGS if not 0 < each[0] < 1e-5]  # the router makes the others greedy
    choices = [Choice(keys.randrange(7), SampleSpec(*each, keys.getrandbits(64))) for each in usual * 3]
    changed = [each._replace(bias=[(0, 3.0)], banned=range(3, width)) for each in choices[:6]]
    for some in (choices + changed, [plain(5, 0.7), plain(2, 1.3)]):  # the second copies no row, and sorts none
        queries = [Query(each.row, placeholder(i), 4, i % 7 != 3) for i, each in enumerate(some)]
        ours, theirs = sample(logits, some, queries)(), HOST(logits, some, queries)()
        assert (ours.tokens, ours.finite) == (theirs.tokens, theirs.finite)
        for a, b in zip(ours.scores, theirs.scores, strict=True):  # topk breaks ties in its own way
            assert [a.chosen, *dict(a.top).values()] == pytest.approx([b.chosen, *dict(b.top).values()], abs=2e-5)


def test_bias_penalties_and_bans_count_a_token_that_the_host_has_not_seen(sample):
    seen = [[1, 2, 2, 3], [0, 0, 5, 5], [4, 4], [7, 8, 8], [9], [3, 3]]
    strengths = [(1.7, 0, 0), (1, 0.9, 0), (1, 0, 0.6), (0.6, -0.4, 0.5), (1, 2, 2), None]

    def choices(last):
        return [
            plain(row)._replace(
                bias=[(row, 1.5), (11, -0.5)] * (row % 2),
                penalties=each and Penalties(np.array([*seen[row], last[row]], dtype=np.int32), 1, *each),
                banned=[row + 1, 10] * (row > 2),
            )
            for row, each in enumerate(strengths)
        ]

    for seed in range(6):
        logits = random(6, 12, seed=seed) * 0.5
        first = sample(logits, [plain(row) for row in reversed(range(6))])
        second = sample(logits, choices([placeholder(5 - row) for row in range(6)]))
        assert second().tokens == HOST(logits, choices(first().tokens[::-1]), [])().tokens


@pytest.mark.parametrize("width", [37, 128_256 if ON_GPU else 1100])
def test_a_mask_limits_its_own_choice_only(sample, width):
    masks = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 4, -(-width // 32)), dtype=np.int32)
    sparse, logits = np.bitwise_and.reduce(masks), random(2, width)
    choices = [plain(row % 2, row // 2)._replace(allowed=mask) for row, mask in enumerate(sparse)]
    choices += [plain(0), plain(1)._replace(allowed=np.zeros_like(sparse[0]))]
    ours, theirs = (each(logits, choices, [Query(0, placeholder(0), 0)])() for each in (sample, HOST))
    assert ours.tokens == theirs.tokens
    assert all(mask[token // 32] >> token % 32 & 1 for mask, token in zip(sparse, ours.tokens, strict=False))
    assert ours.scores[0].chosen == pytest.approx(theirs.scores[0].chosen, abs=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
def test_only_a_broken_row_has_no_token(sample, temperature):
    logits = torch.full((5, 37), -math.inf)
    logits[0, 36], logits[1, [0, 20]], logits[2, 5], logits[4] = 1, torch.tensor([1, math.nan]), math.inf, 0
    choices = [*(plain(row, temperature) for row in range(4)), plain(4, temperature)._replace(banned=range(37))]
    sampled = sample(logits, choices, [Query(1, placeholder(1), 2), Query(4, placeholder(4), 2, True)])()
    assert (sampled.tokens, sampled.finite) == ([36, -1, -1, -1, -1], [False] * 4 + [True])


def test_a_step_with_no_logits_has_no_results(sample):
    assert sample(torch.zeros(0, 9), [])() == ([], [], [])
