"""Gives transformers' attention interface the paged KV cache.

A batch goes through the model as one long row of tokens with their own positions. Attention is the only place where
tokens meet, so it is the only place that has to know where each sequence begins.
"""

from collections.abc import Callable
from contextvars import ContextVar
from inspect import signature
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from shardline_kernels import kv8
from shardline_kernels.ops import BLOCK_TOKENS, Batch
from shardline_kernels.reference import MAX_PAIRS, attend

IMPLEMENTATION = "shardline"
# Arguments that change nothing here. The mask already has the window, and the rest only pass through attention.
NO_EFFECT = {"dropout", "sliding_window", "position_ids", "use_cache", "logits_to_keep", "return_dict"}


class Unservable(Exception):
    """Says what a model needs that the eager runner cannot give."""


class Mask(NamedTuple):
    """Stands in for a mask's tensor. Its function says, by their positions, whether a query sees a key."""

    function: Callable[..., Any]

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        first = queries.new_zeros(())
        try:
            visible: Tensor = self.function(first, first, queries[:, None], keys[None])
        except IndexError as error:
            raise Unservable("its attention mask depends on more than the tokens' positions") from error
        return visible.expand(len(queries), len(keys))


class LayerKv(NamedTuple):
    """Holds the pages for one call of attention."""

    module: nn.Module
    heads: int  # of queries
    keys: Tensor  # [blocks * BLOCK_TOKENS, kv_heads, head_dim], and wider by any scale
    values: Tensor  # the same, though their head_dim may differ


class Span(NamedTuple):
    """Says what some rows of one sequence attend to."""

    rows: slice
    slots: Tensor
    visible: Tensor | None  # [rows, slots], or None if they see all


class PagedModel:
    """Runs batches through a transformers model. The first one allocates the KV cache, in the shapes that it meets."""

    def __init__(self, model: nn.Module, blocks: int, device: torch.device, kv_dtype: str = "auto") -> None:
        self.model, self.blocks, self.device = model, blocks, device
        self.codes = kv8.KV_DTYPES.get(kv_dtype)  # the dtype of an 8-bit cache
        self.caches: list[LayerKv] = []
        self._selects_rows = "logits_to_keep" in signature(model.forward).parameters

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        """Returns the logits, [logit rows, vocabulary]."""
        step = Step(self, batch)
        tokens, rows = (torch.tensor(part, device=self.device).long() for part in (batch.tokens, batch.logit_rows))
        previous = _step.set(step)
        try:
            # Without an attention_mask, transformers would guess the sequences from the positions.
            logits: Tensor = self.model(
                input_ids=tokens[None],
                position_ids=step.positions[None],
                attention_mask=torch.ones_like(tokens)[None],
                use_cache=False,
                **{"logits_to_keep": rows} if self._selects_rows else {},
            ).logits[0]
        finally:
            _step.reset(previous)
        return logits if self._selects_rows else logits[rows]


class Step:
    """Holds one batch's places in the cache, which all layers share."""

    def __init__(self, paged: PagedModel, batch: Batch) -> None:
        self._paged, self._calls = paged, 0
        self.positions = torch.tensor(batch.positions, device=paged.device).long()
        tables = torch.tensor(batch.tables, device=paged.device).long()
        slots = (tables[:, :, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS, device=paged.device)).flatten(1)
        self._runs = list(pairwise(batch.starts.tolist()))
        lengths = (batch.positions[batch.starts[1:] - 1] + 1).tolist()
        self._slots = [own[:length] for own, length in zip(slots, lengths, strict=True)]
        self._new = torch.cat([own[start - stop :] for own, (start, stop) in zip(self._slots, self._runs, strict=True)])
        self._spans: dict[Mask, list[Span]] = {}

    def store(self, module: nn.Module, heads: int, k: Tensor, v: Tensor) -> LayerKv:
        """Caches k and v, [rows, kv_heads, head_dim], for the next call of attention in the pass."""
        caches = self._paged.caches
        if len(k) != len(self._new):
            raise Unservable("its attention has other keys than one for each token")
        if self._calls == len(caches):
            caches.append(LayerKv(module, heads, self._new_pages(k), self._new_pages(v)))
        cache = caches[self._calls]
        if cache.module is not module:
            raise Unservable("the layers that it runs depend on the input")
        self._calls += 1
        if self._paged.codes:
            kv8.write(cache.keys, self._new, kv8.hadamard(k.float()))
            kv8.write(cache.values, self._new, v)
        else:
            cache.keys[self._new], cache.values[self._new] = k, v
        return cache

    def spans(self, mask: Mask) -> list[Span]:
        if mask not in self._spans:
            self._spans[mask] = []
            for slots, (start, stop) in zip(self._slots, self._runs, strict=True):
                most = max(MAX_PAIRS // len(slots), 1)
                for first in range(start, stop, most):
                    self._spans[mask].append(self._span(mask, slice(first, min(first + most, stop)), slots))
        return self._spans[mask]

    def _new_pages(self, like: Tensor) -> Tensor:
        dtype, (_, heads, width) = self._paged.codes or like.dtype, like.shape
        return like.new_empty(self._paged.blocks * BLOCK_TOKENS, heads, width + kv8.scale_bytes(dtype), dtype=dtype)

    def _span(self, mask: Mask, rows: slice, slots: Tensor) -> Span:
        """Leaves out the positions that none of the rows sees, such as those behind a window."""
        queries, keys = self.positions[rows], torch.arange(len(slots), device=slots.device)
        visible = mask.visible(queries, keys)
        if (visible & (keys > queries[:, None])).any():
            raise Unservable("its attention is not causal")
        seen = visible.any(0)
        return Span(rows, slots[seen], visible[:, seen] if len(queries) > 1 else None)


_step = ContextVar[Step]("step")  # some models do not pass keyword arguments on to their attention


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, head_dim] and returns [1, rows, heads, head_dim], as transformers' own functions do."""
    for name, given in others.items():
        if name not in NO_EFFECT and given is not None and given is not False:
            raise Unservable(f"its attention takes the argument {name}")
    if attention_mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        attention_mask = Mask(causal_mask_function)
    if not isinstance(attention_mask, Mask):
        raise Unservable("its attention is not causal" if attention_mask is None else "it makes its own attention mask")
    step, scale = _step.get(), query.shape[-1] ** -0.5 if scaling is None else scaling
    cache = step.store(module, query.shape[1], key[0].transpose(0, 1), value[0].transpose(0, 1))
    out = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
    if kv8.scale_bytes(cache.keys.dtype):
        query = kv8.hadamard(query.float()).to(query.dtype)
    for rows, slots, visible in step.spans(attention_mask):
        q = query[:, :, rows]
        k, v = (_read(pages, slots, q.dtype).transpose(0, 1)[None] for pages in (cache.keys, cache.values))
        if softcap or s_aux is not None:
            seen = slots.new_ones(1, len(slots), dtype=torch.bool) if visible is None else visible
            mixed = attend(q[0].float(), k[0].float(), v[0].float(), seen, scale, softcap or 0, s_aux)
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)[0]
        out[0, rows] = mixed.transpose(0, 1)
    return out, None


def _read(pages: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    return kv8.read(pages, slots).to(dtype) if kv8.scale_bytes(pages.dtype) else pages.index_select(0, slots)


def _mask(mask_function: Callable[..., Any] = causal_mask_function, **_: Any) -> Mask:
    return Mask(mask_function)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
