"""Holds one rank's shard of a draft model, on the back end and in the TP group of the model that it drafts for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_core.cache import StartCache
from shardline_kernels.ops import Backend, Batch, Group, Recording
from shardline_workers.checkpoints.loader import OnProgress, load_weights
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.models.decoder import build_model
from shardline_workers.models.sharding import Shard


class DraftShard:
    """Loads the draft model's weights, and has a cache for it while its runner is started."""

    def __init__(
        self, spec: ReplicaSpec, group: Group | None, backend: Backend, on_progress: OnProgress, cache: StartCache
    ) -> None:
        self._spec, self._backend, weights = spec, backend, spec.weights
        shard = Shard(weights.architecture, group.rank if group else 0, weights.tp)
        self.model = build_model(shard, group, spec.max_model_len)
        self.weight_bytes = load_weights(weights, self.model.layers, backend, spec.threads, on_progress, cache)

    def allocate(self) -> None:
        weights, blocks = self._spec.weights, self._spec.blocks
        self.model.layers.allocate_caches(self._backend, blocks, getattr(torch, weights.cache_dtype), weights.kv_dtype)


@dataclass(frozen=True)
class WithDraft(Recording):
    """Runs each batch on the model that it is for. The draft may be the target's own MTP head."""

    target: Recording
    draft: Recording

    def __call__(self, batch: Batch) -> Tensor:
        return (self.draft if batch.draft else self.target)(batch)

    def profile(self, on: bool) -> dict[str, float]:
        return self.target.profile(on)
