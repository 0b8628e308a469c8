import math
from random import Random

import pytest
import torch

from batches import random
from shardline_kernels.sampling import SampleSpec

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2])


def specs(count, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    keys = Random(0)
    return [SampleSpec(temperature, top_k, top_p, min_p, keys.getrandbits(64)) for _ in range(count)]


@pytest.mark.parametrize("width", [1, 7, 301, 49152])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {},
        {"temperature": 1e-30},
        {"temperature": 2, "top_k": 5},
        {"top_p": 0.9},
        {"top_p": 1e-9},
        {"min_p": 0.1},
        {"temperature": 0.7, "top_k": 200, "top_p": 0.8, "min_p": 0.001},
    ],
    ids=str,
)
def test_samples_match_the_reference(native, reference, width, settings):
    logits = (random(12, width) * 12).round() / 4  # with ties
    assert native.sample(logits, specs(12, **settings)) == reference.sample(logits, specs(12, **settings))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.25, 0.2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
    ],
    ids=str,
)
def test_tokens_come_as_often_as_they_should(native, settings, weights):
    count, weights = 20000, torch.as_tensor(weights)
    tokens = native.sample(PROBABILITIES.log().repeat(count, 1), specs(count, **settings))
    shares = torch.tensor(tokens).bincount(minlength=5) / count
    torch.testing.assert_close(shares, weights / weights.sum(), atol=0.012, rtol=0)
    assert not shares[weights == 0].any()


@pytest.mark.parametrize("temperature", [0, 1])
def test_only_a_broken_row_has_no_token(native, reference, temperature):
    logits = torch.full((4, 37), -math.inf)
    logits[0, 36], logits[1, [0, 20]], logits[2, 5] = 1, torch.tensor([1, math.nan]), math.inf
    for backend in (native, reference):
        assert backend.sample(logits, specs(4, temperature)) == [36, -1, -1, -1]
        assert [math.isfinite(total) for total in backend.log_sum_exp(logits)] == [True, False, False, False]


@pytest.mark.parametrize("width", [1, 7, 49155])
def test_log_sum_exp_matches_the_reference(native, reference, width):
    logits = random(3, width) * 5 + 200
    assert native.log_sum_exp(logits) == pytest.approx(reference.log_sum_exp(logits), abs=3e-6)
