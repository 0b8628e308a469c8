"""Holds one rank's part of a model that transformers' code runs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardline_core.errors import SetupError
from shardline_kernels.ops import BLOCK_TOKENS, Batch, Group, Limits, Recording
from shardline_workers.checkpoints.loader import OnProgress
from shardline_workers.eager.attention import PagedModel, Unservable
from shardline_workers.eager.check import TOLERANCES, paging_error
from shardline_workers.eager.config import explain
from shardline_workers.eager.loader import load_model
from shardline_workers.eager.pipeline import EagerStage
from shardline_workers.eager.skeleton import build_skeleton, drop_towers, use_attention
from shardline_workers.eager.tensor_parallel import Sharder, plan_cuts
from shardline_workers.engine.model_runner import BaseRunner
from shardline_workers.engine.tiers.pages import MAIN, Pages, head_pages
from shardline_workers.kv_cache.spec import CacheBlocks
from shardline_workers.models.sharding import Shard


class EagerRunner(BaseRunner):
    """Runs a model op by op in torch. The back end only samples."""

    _checked = False
    _stage: EagerStage | None = None

    @property
    def backend_name(self) -> str:
        return "torch"

    @property
    def kv_bytes(self) -> int:
        caches = forward.paged.caches if isinstance(forward := vars(self).get("forward"), PagedPass) else []
        return sum(cache.keys.nbytes + cache.values.nbytes for cache in caches)

    def close(self) -> None:
        super().close()
        if model := vars(self).pop("_model", None):
            model.to("meta")  # its modules refer to each other, so they would wait for the garbage collector

    def _load(self, on_progress: OnProgress) -> None:
        weights, eager = self.spec.weights, self.spec.weights.architecture.eager
        assert eager
        self._model, towers = build_skeleton(eager.model_class, eager.config, getattr(torch, weights.dtype))
        model = self._model
        cuts = plan_cuts(model, {kv.module: kv.units for kv in eager.kv}, towers)
        sharder, own = Sharder(model, cuts, self.shard.rank, weights.tp, partial(_sum, self.group)), self.shard.layers
        others = [f"{eager.stack}.{index}." for index in range(eager.layers) if index not in own]
        load_model(weights, model, towers + others, sharder, on_progress)
        if others:
            self._stage = EagerStage(model.get_submodule(eager.stack), own, eager.returns_tuple)
        drop_towers(model, towers)
        use_attention(model)
        self._model_bytes = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
        if self._offloader:
            self._movable = self._offloader.hold(MovableModel(model))

    def _record(self, blocks: CacheBlocks, limits: Limits) -> None:
        device = self._offloader.device.place if self._offloader else torch.device("cpu")
        if not self._checked:
            self._check(device)
            self._checked = True
        self.forward = PagedPass(
            PagedModel(self._model, blocks.full, device, self.spec.weights.kv_dtype),
            self.shard,
            self._stage,
            self.group,
            self.spec.threads,
        )

    def _pages(self) -> Iterator[Pages]:
        weights, forward = self.spec.weights, self.forward
        assert isinstance(forward, PagedPass)
        for call, cache in zip(self.shard.eager_kv, forward.paged.caches, strict=True):
            for slots in cache.keys, cache.values:
                pages = slots.unflatten(0, (-1, BLOCK_TOKENS)).transpose(1, 2)
                yield head_pages(MAIN, pages, call.cache(self.shard.rank, weights.tp).heads)

    def tune(self, threads: int, spin: bool) -> None:
        super().tune(threads, spin)
        if isinstance(forward := vars(self).get("forward"), PagedPass):
            forward.threads = threads

    def _check(self, device: torch.device) -> None:
        """Refuses a model whose answers depend on anything but its paged KV and its tokens' positions."""
        weights, model = self.spec.weights, self.spec.weights.architecture
        try:
            error = paging_error(self._model, model.vocab_size, model.max_positions, device)
        except (ConnectionError, torch.OutOfMemoryError):
            raise
        except Exception as fault:
            cause = str(fault) if isinstance(fault, Unservable) else explain(fault)
            raise SetupError(f"This {model.family} model cannot be served at --tp {weights.tp}: {cause}.") from fault
        if error > TOLERANCES[getattr(torch, weights.dtype)]:
            advice = "" if weights.dtype == "float32" else " If rounding is the cause, --dtype float32 will pass."
            raise SetupError(
                f"This {model.family} model cannot be served: in batches and chunks, its logits differ from "
                f"transformers' own by {error:.1%}. It keeps state or reads positions outside its attention.{advice}"
            )


class PagedPass(Recording):
    """Stands in for a recording, and gives logits as the sampler takes them, or what its stage sends on, in float32."""

    def __init__(
        self, paged: PagedModel, shard: Shard, stage: EagerStage | None, group: Group | None, threads: int
    ) -> None:
        self.paged, self.threads, self._shard, self._stage, self._group = paged, threads, shard, stage, group

    def __call__(self, batch: Batch) -> Tensor:
        if torch.get_num_threads() != self.threads:  # a native model that shares this thread lowers it
            torch.set_num_threads(self.threads)
        shard, stage = self._shard, self._stage
        own = shard.span(carried := shard.carried(0))
        if stage and batch.activations is not None:
            received = torch.from_numpy(batch.activations.view(np.float32)).to(self.paged.device)
            stage.received = _sum(self._group, functional.pad(received, (own.start, carried.size - own.stop)))
        if shard.number:
            batch = batch._replace(logit_rows=batch.logit_rows[:0])
        logits = self.paged(batch)[:, : shard.architecture.vocab_size].float().contiguous()
        _sum(self._group, logits.new_zeros(1))  # keeps the ranks in step, even if each holds the whole model
        if stage and stage.result is not None and not shard.is_last:
            return stage.result[:, own.start : own.stop].float().contiguous()
        return logits


class MovableModel:
    """Lets the offloader move a model between the host and the GPU."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def replace_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        self._model._apply(change)


def _sum(group: Group | None, x: Tensor) -> Tensor:
    """All-reduces x in float32."""
    total = x.float().contiguous()
    if group:
        group.all_reduce(total.view(-1, x.shape[-1]))
    return total.to(x.dtype)
