"""Finds the bytes of each block in a rank's caches, whatever their kind and type, and names their place in a block."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline_core.hashing import BLOCK_TOKENS
from shardline_kernels.ops import Backend
from shardline_workers.kv_cache.layout import Piece
from shardline_workers.kv_cache.spec import CacheBlocks, PagedKv, PagedLatent
from shardline_workers.models.axes import Axis
from shardline_workers.models.layers import LayerCache, Layers
from shardline_workers.models.specs.recurrent import ConvolvedMixer, GatedDeltaNet, Mamba2

MAIN, SECOND = 0, 1  # the pools. The second is that of the sliding or the recurrent layers


class Pages(NamedTuple):
    """Gives a rank's part of one piece, for every block of a pool."""

    pool: int
    data: Tensor  # a view of the cache as bytes, [blocks, ...]
    piece: Piece


def head_pages(pool: int, pages: Tensor, heads: range) -> Pages:
    """Describes [blocks, heads, ...]. A head's page is opaque, so any scales go with it."""
    size = prod(pages.shape[2:]) * pages.itemsize
    return Pages(pool, _as_bytes(pages), Piece(1, heads.start * size, heads.stop * size))


def pages_of(layers: Layers, backend: Backend, blocks: CacheBlocks) -> Iterator[Pages]:
    """Yields the pieces of a model's caches, in the same order on every rank of a stage.

    Of an MTP head's caches only the hidden states are among them. The head makes its own KV from those when it drafts.
    """
    shard, caches = layers.shard, iter(layers.caches)
    for mixer in filter(None, (layer.mixer for layer in shard.layer_specs)):
        own = [next(caches) for _ in mixer.caches(shard.rank, shard.tp)]
        if isinstance(mixer, ConvolvedMixer):
            spans = [shard.span(axis) for axis in mixer.convolved.values()]
            inputs = _tensor(own[0]).view(blocks.states, mixer.taps - 1, sum(map(len, spans)))
            for channels, span in zip(inputs.split(list(map(len, spans)), 2), spans, strict=True):
                yield _columns(SECOND, channels, span)
        if isinstance(mixer, GatedDeltaNet | Mamba2):
            axis, depth = _state_shape(mixer)
            span = shard.span(axis)
            yield _columns(SECOND, _tensor(own[1])[:, None], range(span.start * depth, span.stop * depth))
        for each in own:
            if isinstance(spec := each.spec, PagedKv):
                pool = SECOND if spec.window and blocks.window else MAIN
                yield from (head_pages(pool, pages, spec.heads) for pages in backend.kv_pages(each.cache))
            elif isinstance(spec, PagedLatent):
                yield head_pages(MAIN, _tensor(each).view(blocks.full, 1, -1), range(1))
    if shard.mtp_layers:
        states, span = _tensor(next(caches)), shard.span(shard.architecture.mtp_columns)
        yield _columns(MAIN, states.view(blocks.full, BLOCK_TOKENS, states.shape[-1])[:, :, : len(span)], span)


def _state_shape(mixer: GatedDeltaNet | Mamba2) -> tuple[Axis, int]:
    """Returns the axis along which the heads' states are sharded, and the numbers for each step along it."""
    return (mixer.inner_axis, mixer.state_dim) if isinstance(mixer, Mamba2) else (mixer.value_axis, mixer.key_dim)


def _columns(pool: int, data: Tensor, span: range) -> Pages:
    """Describes [blocks, rows, len(span)]."""
    return Pages(pool, _as_bytes(data), Piece(data.shape[1], span.start * data.itemsize, span.stop * data.itemsize))


def _tensor(layer: LayerCache) -> Tensor:
    cache: Any = layer.cache
    data: Tensor = cache.data  # which a plain tensor has too
    return data


def _as_bytes(data: Tensor) -> Tensor:
    return data.view(torch.uint8) if data.numel() else data.new_empty(len(data), 0, dtype=torch.uint8)
