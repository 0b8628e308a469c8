"""Graphs against eager steps, and dependent launch on against off, over enough replays for a race to show."""

import contextlib

import numpy as np
import pytest
import torch

from batches import make_batch
from benchmarks.gpu.shapes import LLAMA_3_8B, TOY, spec_of, start_random
from shardline_kernels.cuda.device import open_device
from shardline_kernels.ops import NO_STATE

ON_GPU = torch.cuda.is_available()
SHAPE = LLAMA_3_8B | {"num_hidden_layers": 2, "vocab_size": 16_384} if ON_GPU else TOY
REPLAYS = 1000 if ON_GPU else 3
# Each batch's runs, as (first position, tokens).
BATCHES = (
    [[(5000, 1)], [(300, 1)] * 13, [(90, 1)] * 64, [(700, 1)] * 20 + [(0, 400)], [(40, 1), (3000, 11)]]
    if ON_GPU
    else [[(20, 1)], [(3, 1), (0, 2)]]
)
LIMITS = (
    {"max_running": 64, "step_tokens": 512, "kv_cache_tokens": 65_536}
    if ON_GPU
    else {"step_tokens": 4, "kv_cache_tokens": 128}
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


def batches(slots):
    """No two share a block, and none writes a state that any reads, so each gives the same logits at every turn."""
    blocks = iter(range(1, LIMITS["kv_cache_tokens"] // 16))
    for runs in BATCHES:
        tables = [[next(blocks) for _ in range((first + count) // 16 + 1)] for first, count in runs]
        lasts = torch.tensor([count for _, count in runs]).cumsum(0) - 1
        tokens = [(7 * row + 3) % SHAPE["vocab_size"] for row in range(lasts[-1] + 1)]
        batch = make_batch([(*run, table) for run, table in zip(runs, tables, strict=True)], tokens, lasts.tolist())
        if slots:
            targets, kept = np.full_like(batch.tokens, NO_STATE), batch.logit_rows[: slots - 4]
            targets[kept] = 4 + np.arange(len(kept))
            batch = batch._replace(state_sources=np.arange(len(runs), dtype=np.int32) % 4, state_targets=targets)
        yield batch


def run(replays, shape=SHAPE, **flags):
    """Each batch's logits. They must keep their bits while the batches take turns, with no wait between steps."""
    with contextlib.closing(start_random(spec_of(shape, **LIMITS | flags), open_device().place)) as runner:
        steps = list(batches(runner.spec.blocks.states))
        first = [runner.forward(batch).clone() for batch in steps]
        changed = [(runner.forward(steps[i % len(steps)]) != first[i % len(steps)]).any() for i in range(replays)]
        assert [replay for replay, wrong in enumerate(changed) if wrong] == [], flags
        return [logits.cpu() for logits in first]


@pytest.mark.parametrize("quantize", ["int4-128", *["none"] * ON_GPU])
def test_replays_keep_their_bits_with_dependent_launch_or_without_and_match_eager_steps(quantize, record_property):
    graphed, serial = (run(REPLAYS, quantize=quantize, disable_pdl=off) for off in (False, True))
    assert all(map(torch.equal, graphed, serial))
    # Padding changes a step's tiles and splits, and so the order of its sums.
    eager = run(len(BATCHES), quantize=quantize, enforce_eager=True)
    errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(graphed, eager, strict=True)]
    record_property("relative_errors", errors)
    assert max(errors) < 0.03


def assert_deterministic_replays_have_the_bits_of_eager_steps(shape):
    graphed = run(REPLAYS, shape, deterministic=True)
    eager = run(len(BATCHES), shape, deterministic=True, enforce_eager=True, disable_pdl=True)
    assert all(map(torch.equal, graphed, eager))


def test_deterministic_replays_have_the_bits_of_eager_steps():
    assert_deterministic_replays_have_the_bits_of_eager_steps(SHAPE)
