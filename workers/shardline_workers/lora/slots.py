"""Shards LoRA adapters for one rank, and holds them in the slots that a batch refers to."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_kernels.backends import open_backend
from shardline_kernels.ops import Backend, LowRank, Matrix, TokenRows
from shardline_workers.checkpoints.sources.hub import OnBytes
from shardline_workers.lora.adapter import Adapter
from shardline_workers.lora.changes import Changes, LoraPair, read_changes
from shardline_workers.lora.files import read_pinned
from shardline_workers.models.decoder import whole_layers
from shardline_workers.models.layers import HEAD, TABLE, Layers, Linear


class AdapterSlots:
    """Holds a rank's adapters. A slot is an adapter's position in the replica's spec, so all ranks agree on it."""

    def __init__(self, layers: Layers, backend: Backend, dtype: torch.dtype, on_gpu: bool) -> None:
        self._layers, self._backend, self._dtype, self._on_gpu = layers, backend, dtype, on_gpu
        self._shards: dict[str, AdapterShard] = {}
        self.unusable: dict[str, str] = {}  # why an adapter that has a slot could not be loaded, by id

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in list(self._shards.values()))

    def fetch(self, adapter: Adapter, on_bytes: OnBytes, stop: threading.Event | None = None) -> None:
        """Reads and shards an adapter, unless it is held already. Steps may run meanwhile."""
        if adapter.id not in self._shards:
            changes = read_changes(read_pinned(adapter, on_bytes, stop), whole_layers(self._layers))
            # A CPU back end frees all of its memory at once, so each adapter is packed by one of its own.
            packer = self._backend if self._on_gpu else open_backend(self._backend.name, 1, False)
            self._shards[adapter.id] = AdapterSharder(changes, self._layers, self._backend, packer, self._dtype).cut()

    def fill(self, adapters: Sequence[Adapter]) -> None:
        """Puts exactly these into the model's layers, and drops the rest. The pass must then be recorded anew."""
        ids = [adapter.id for adapter in adapters]
        self._shards = {each: self._shards[each] for each in ids if each in self._shards}
        self.unusable = {each: why for each, why in self.unusable.items() if each in ids and each not in self._shards}
        self.install(adapters, self._layers)

    def install(self, adapters: Sequence[Adapter], layers: Layers) -> None:
        """Puts each adapter in its slot of a model's layers. Slot 0 is the base model."""
        shards = [AdapterShard(), *(self._shards.get(adapter.id) or AdapterShard() for adapter in adapters)]
        vocabulary = layers.vocabulary
        for linear in (*layers.linears, vocabulary.head):
            name = linear.name
            linear.changes = [] if linear.routed else [shard.changes.get(name) for shard in shards]
        vocabulary.tables, vocabulary.heads = [shard.table for shard in shards], [shard.head for shard in shards]
        vocabulary.sizes = [layers.shard.architecture.vocab_size, *(adapter.vocab_size for adapter in adapters)]


@dataclass
class AdapterShard:
    """Holds one rank's part of an adapter, packed for the kernels."""

    changes: dict[str, LowRank] = field(default_factory=dict)  # by the name of a `Linear`
    table: TokenRows | None = None
    head: TokenRows | None = None
    nbytes: int = 0


class AdapterSharder:
    """Shards an adapter along the model's axes. `backend` holds the model, and `packer` will hold the adapter."""

    def __init__(self, changes: Changes, layers: Layers, backend: Backend, packer: Backend, dtype: torch.dtype) -> None:
        self._changes, self._layers, self._span = changes, layers, layers.shard.span
        self._backend, self._packer, self._dtype = backend, packer, dtype
        self._shard = AdapterShard()

    def cut(self) -> AdapterShard:
        shard, vocabulary = self._shard, self._layers.vocabulary
        holds_table, holds_head = self._layers.shard.holds_table, self._layers.shard.holds_head
        for linear in self._layers.linears + [vocabulary.head] * holds_head:
            if change := self._low_rank(linear):
                shard.changes[linear.name] = change
        tokens = vocabulary.span(self._changes.vocab_size)
        shard.table = self._token_rows(TABLE, vocabulary.table, tokens, 0) if holds_table else None
        shard.head = self._token_rows(HEAD, vocabulary.head, tokens, tokens.start) if holds_head else None
        return shard

    def _low_rank(self, linear: Linear) -> LowRank | None:
        """Packs one matmul's LoRA. For stacked matrices, the `down`s are stacked and the `up`s are block diagonal."""
        columns, spans = self._span(linear.inputs), {name: self._span(axis) for name, axis in linear.outputs.items()}
        pairs = {name: self._changes.pairs[name] for name in spans if name in self._changes.pairs and spans[name]}
        if not pairs or not columns:
            return None
        downs = {id(pair.down): pair.down[:, columns.start : columns.stop].float() for pair in pairs.values()}
        ups = [
            torch.hstack(
                [
                    _scaled_up(pairs[name], span)
                    if name in pairs and id(pairs[name].down) == key
                    else torch.zeros(len(span), len(down))
                    for key, down in downs.items()
                ]
            )
            for name, span in spans.items()
        ]
        return LowRank(self._pack(torch.vstack(list(downs.values()))), self._pack(torch.vstack(ups)))

    def _token_rows(self, module: str, linear: Linear, tokens: range, origin: int) -> TokenRows | None:
        """Packs the shortest run of this rank's token rows that covers all that differ from the model's own."""
        rows, pair = self._changes.rows[module], self._changes.pairs.get(module)
        merged = module == TABLE and pair  # an embedding lookup has no matmul, so its LoRA is merged into the rows
        if not tokens or not (merged or rows.whole is not None or rows.added is not None or rows.trained):
            return None
        own = self._own_rows(linear)[: len(tokens)]
        if rows.whole is not None:
            wanted = rows.whole[tokens.start : tokens.stop].to(self._dtype, copy=True)
        else:
            added = [] if rows.added is None else [rows.added[: len(tokens) - len(own)].to(self._dtype)]
            wanted = torch.vstack([own, *added])
        for token, row in zip(*rows.trained, strict=True) if rows.trained else ():
            if token in tokens:
                wanted[token - tokens.start] = row
        differs = pad((wanted[: len(own)] != own).any(1), (0, len(tokens) - len(own)), value=True)
        if merged:
            differs |= _scaled_up(merged, tokens).any(1)
        if not len(places := differs.nonzero()):
            return None
        run = tokens[int(places[0]) : int(places[-1]) + 1]
        wanted = wanted[run.start - tokens.start : run.stop - tokens.start]
        if pair:
            wanted = wanted.float().addmm_(_scaled_up(pair, run), pair.down.float())
        return TokenRows(self._pack(wanted), run.start - origin)

    def _own_rows(self, linear: Linear) -> Tensor:
        if not self._span(self._layers.vocabulary.axis):
            return torch.empty(0, linear.inputs.size, dtype=self._dtype)
        weight, _ = self._backend.unpack(linear.matrix)
        return (weight if isinstance(weight, Tensor) else weight.dequantize()).to(self._dtype)

    def _pack(self, weight: Tensor) -> Matrix:
        matrix = self._packer.pack(weight.to(self._dtype).contiguous())
        self._shard.nbytes += matrix.nbytes
        return matrix


def _scaled_up(pair: LoraPair, rows: range) -> Tensor:
    """Returns some rows of scale * up. Rows past its end, which only added tokens have, are zeros."""
    up = pair.up[rows.start : rows.stop].float() * pair.scale
    return pad(up, (0, 0, 0, len(rows) - len(up)))
