from itertools import pairwise
from random import Random
from typing import NamedTuple

import pytest
import torch

from batches import make_batch, random, run_rows
from shardline_kernels.backends import open_backend
from shardline_kernels.latent import NO_POSITION, LatentNorm, Rotation, stack_heads
from shardline_kernels.ops import BLOCK_TOKENS, Limits


class Shape(NamedTuple):
    heads: int
    rank: int
    rotary: int
    picked: int = 0  # by an indexer, if there is one


class Layer:
    """Latent attention over a few sequences whose blocks are scattered through a cache that starts as NaN.

    The indexer's numbers are small whole ones, so its scores are exact on every back end, and often tie.
    """

    def __init__(self, backend, shape, dtype, lengths, index_shape=(3, 10)):
        (heads, rank, rotary, _), (index_heads, index_width) = shape, index_shape
        widths = [heads * rank, heads * (5 + rotary), 3 + rank + rotary, index_heads * index_width, index_heads]
        self.inputs = [
            [random(length, width, seed=10 * i + part) for part, width in enumerate([*widths, index_width])]
            for i, length in enumerate(lengths)
        ]
        for parts in self.inputs:
            parts[3:] = parts[3].round(), parts[4].round(), parts[5].sign()
        blocks = sum(-(-length // BLOCK_TOKENS) for length in lengths)
        order = iter(Random(0).sample(range(blocks), blocks))
        self.tables = [[next(order) for _ in range(-(-length // BLOCK_TOKENS))] for length in lengths]
        self.rope = rope(max(lengths), rotary)
        self.cache = backend.new_latent_cache(blocks, rank + rotary, dtype)
        self.keys = backend.new_latent_cache(blocks, index_width, dtype if dtype.is_floating_point else torch.float16)
        for cache in (self.cache, self.keys):
            cache.data.fill_(torch.nan if cache.data.is_floating_point() else -1)  # as a scale, those bytes are NaN
        self.backend, self.shape = backend, shape

    def step(self, *chunks, result="attention"):
        """Each chunk is (sequence, start, end)."""
        heads, rank, rotary, picked = self.shape
        absorbed, q, kv, index_q, weights, key = (
            torch.cat([self.inputs[sequence][part][start:end] for sequence, start, end in chunks]) for part in range(6)
        )

        def forward(ops):
            ops.rotate_heads(q, heads, Rotation(self.rope, 5, True))
            ops.store_latent(kv, 3, LatentNorm(random(rank), None, 1e-6), Rotation(self.rope, rank, True), self.cache)
            still = Rotation(torch.tensor([1.0, 0]).repeat(*self.rope.shape[:2], 1), 0, False)
            ops.store_latent(key, 0, LatentNorm(torch.ones(key.shape[1]), None, 0), still, self.keys)
            if result == "nothing":
                return q
            picks = ops.pick_positions(index_q, weights, self.keys, picked) if picked else None
            if result == "picks":
                return picks
            return ops.latent_attention(absorbed, q, heads, self.cache, (rank + rotary) ** -0.5, picks)

        runs = [(start, end - start, self.tables[sequence]) for sequence, start, end in chunks]
        batch = make_batch(runs, rotations=[sequence % 2 for sequence, _, _ in chunks])
        out = self.backend.record(forward, Limits(len(q), 1))(batch).clone()
        return out.view(torch.int32) if result == "picks" else out


def rope(positions, rotary):
    angles = torch.arange(positions)[:, None] * random(2, 1, rotary // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


@pytest.mark.parametrize(
    "shape", [Shape(1, 24, 6), Shape(5, 130, 18), Shape(3, 33, 2, 150), Shape(2, 16, 4, 900)], ids=str
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-5), (torch.float16, 3e-3)])
def test_latent_attention_matches_the_reference(native, reference, shape, dtype, tolerance):
    ours, theirs = (Layer(backend, shape, dtype, [530, 17, 258]) for backend in (native, reference))
    for chunks in [[(0, 0, 250), (1, 0, 1)], [(1, 1, 17), (0, 250, 529), (2, 0, 257)], [(0, 529, 530), (2, 257, 258)]]:
        torch.testing.assert_close(ours.step(*chunks), theirs.step(*chunks), atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", [Shape(20, 512, 64), Shape(128, 512, 64, 300)], ids=str)
def test_decode_at_a_real_shape_matches_the_reference(native, reference, shape):
    ours, theirs = (Layer(backend, shape, torch.float16, [400], (70, 136)) for backend in (native, reference))
    for layer in (ours, theirs):
        layer.step((0, 0, 398), result="nothing")
    torch.testing.assert_close(ours.step((0, 398, 400)), theirs.step((0, 398, 400)), atol=2e-3, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_a_token_has_the_same_bits_at_any_chunking_batch_and_thread_count(native_name, seed):
    rng = Random(seed)
    picked = rng.choice([1, 70, 300]) if seed % 2 else 0
    shape = Shape(rng.choice([1, 2, 3, 7, 17]), rng.randint(1, 70), 2 * rng.randint(1, 8), picked)
    dtype, lengths = rng.choice([torch.float16, torch.float32]), [rng.randint(520, 600), rng.randint(40, 300)]
    backend = open_backend(native_name, 1, spin=False)
    alone, layer = (Layer(backend, shape, dtype, lengths) for _ in range(2))
    for each in (alone, layer):  # scores that are not exact
        each.inputs[0][3] = random(*each.inputs[0][3].shape)
    whole = [alone.step((sequence, 0, length)) for sequence, length in enumerate(lengths)]
    assert whole[0].isfinite().all()
    cuts = {0, 1, 127, 128, 129, 255, 258, 511, 512, 513, lengths[0] - 1, lengths[0], *rng.sample(range(lengths[0]), 6)}
    other = 0
    for start, end in pairwise(sorted(cuts)):
        backend.resize(rng.randint(1, 5), spin=False)
        chunks, count = [(0, start, end)], min(rng.choice([0, 1, 3, 40]), lengths[1] - other)
        if count:
            chunks.insert(rng.randint(0, 1), (1, other, other := other + count))
        assert torch.equal(layer.step(*chunks), torch.cat([whole[s][first:stop] for s, first, stop in chunks]))


@pytest.mark.parametrize("picked", [0, 4500])
def test_threads_share_a_long_context_without_changing_a_bit(native, reference, picked):
    ours, theirs = (Layer(backend, Shape(3, 20, 4, picked), torch.float32, [9000]) for backend in (native, reference))
    for layer in (ours, theirs):
        layer.step((0, 0, 9000), result="nothing")
    native.resize(1, spin=False)
    alone = ours.step((0, 8190, 8195))
    torch.testing.assert_close(alone, theirs.step((0, 8190, 8195)), atol=2e-5, rtol=0)
    for threads in (2, 7):
        native.resize(threads, spin=False)
        assert torch.equal(ours.step((0, 8190, 8195)), alone)
        assert torch.equal(ours.step((0, 8192, 8193)), alone[2:3])


@pytest.mark.parametrize("count", [1, 17, 400])
def test_the_indexer_picks_what_the_reference_picks_through_ties_and_nan(native, reference, count):
    ours, theirs = (Layer(backend, Shape(1, 8, 2, count), torch.float16, [300, 40]) for backend in (native, reference))
    for layer in (ours, theirs):
        layer.inputs[0][5][[0, 7]] = layer.inputs[1][3][30] = torch.nan
    for chunks in [[(0, 0, 299), (1, 0, 40)], [(0, 299, 300)]]:
        picks = ours.step(*chunks, result="picks")
        assert torch.equal(picks, theirs.step(*chunks, result="picks"))
    assert (picks != NO_POSITION).sum() == min(count, 300)


def test_sparse_attention_reads_only_the_picked_positions(native):
    layer = Layer(native, Shape(4, 24, 6, 20), torch.float16, [200])
    layer.step((0, 0, 199), result="nothing")
    clean, picks = layer.step((0, 199, 200)), layer.step((0, 199, 200), result="picks")[0].tolist()
    for position in set(range(199)) - set(picks):
        layer.cache.data[layer.tables[0][position // BLOCK_TOKENS], position % BLOCK_TOKENS] = torch.nan
    assert torch.equal(layer.step((0, 199, 200)), clean)


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("spoiled", [1, 16, 65, 130])
def test_a_nan_never_reaches_an_earlier_token(native, heads, spoiled):
    layer = Layer(native, Shape(heads, 24, 6), torch.float16, [134])
    clean = layer.step((0, 0, 134))
    layer.inputs[0][2][spoiled] = torch.nan
    result = layer.step((0, 0, 134))
    assert torch.equal(result[:spoiled], clean[:spoiled])
    assert result[spoiled:].isnan().all()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("bias", [None, random(37, seed=1)], ids=["rms", "layer"])
def test_a_vector_is_normalized_and_rotated_as_the_reference_does(native, reference, interleaved, bias):
    x, rotation, caches = random(20, 50) + 3, Rotation(rope(20, 22), 1, interleaved), []
    for backend in (native, reference):
        caches.append(cache := backend.new_latent_cache(2, 41, torch.float32))
        norm, own = LatentNorm(random(37), bias, 0.1), x.clone()
        run_rows(backend, lambda ops: ops.store_latent(own, 4, norm, rotation, cache) or own, 20)  # noqa: B023
        assert torch.equal(own, x)
    torch.testing.assert_close(caches[0].data.flatten(0, 1)[:20, :41], caches[1][:20], atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("heads", "outputs", "inputs"), [(1, 1, 1), (4, 16, 24), (7, 70, 33), (3, 128, 40)])
def test_each_head_takes_its_own_matrix(native, reference, dtype, heads, outputs, inputs):
    weight, x = (
        stack_heads(random(heads, outputs, inputs).to(dtype)),
        random(53, heads * (inputs + 3)).bfloat16().float(),
    )

    def product(backend, x):
        matrix = backend.pack(weight)
        return run_rows(backend, lambda ops: ops.head_linear(x, matrix, heads, outputs), len(x))

    together = product(native, x)
    torch.testing.assert_close(together, product(reference, x), atol=3e-5, rtol=0)
    assert torch.equal(product(native, x[47:50]), together[47:50])


def test_what_does_not_fit_is_refused(native):
    layer = Layer(native, Shape(2, 8, 2), torch.float32, [3])
    x, matrix = random(3, 16), native.pack(random(32, 9))
    outside = torch.full((3, 2), 3, dtype=torch.int32).view(torch.float32)
    for forward, message in [
        (lambda ops: ops.rotate_heads(x, 2, Rotation(layer.rope, 7, False)), "outside the head"),
        (lambda ops: ops.head_linear(x, matrix, 2, 16), "do not match the matrix"),
        (lambda ops: ops.pick_positions(x, x, layer.keys, 4), "do not match the weights"),
        (lambda ops: ops.latent_attention(x, x, 1, layer.cache, 1), "do not match the cache"),
        (lambda ops: ops.latent_attention(x, x, 2, layer.cache, 1, outside), "picked position is out of range"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_rows(native, forward, 3)
    layer.tables[0] = [1]
    with pytest.raises(ValueError, match="outside the cache"):
        layer.step((0, 0, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rows_come_back_as_they_were_stored_and_none_is_stored_ahead_into_another_block(native, reference, dtype):
    batch, x = make_batch([(12, 4, [2]), (14, 4, [1, 0])], logit_rows=[0, 3, 6]), random(8, 50).to(dtype).float()
    expected = torch.zeros(8, 45)
    expected[:, 5:42] = x[:, 3:40]
    expected[[1, 7], 5:42] = x[[0, 6], 9:46]
    for backend in (native, reference):
        cache = backend.new_latent_cache(4, 37, dtype)
        cache.data.zero_()

        def forward(ops, cache=cache):
            ops.store_rows(x, 3, cache)
            ops.store_rows(ops.select(x), 9, cache, ahead=True)
            return ops.load_rows(cache, 5, 45)

        assert torch.equal(backend.record(forward, Limits(8, 3))(batch), expected)
        assert not cache.data.flatten(0, -2)[3 * BLOCK_TOKENS :].any()
