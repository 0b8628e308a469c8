"""One rank's shard of the model, loaded and recorded. It needs neither Ray nor a socket."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardline_kernels.backends import available_backends, open_backend
from shardline_kernels.group import Group
from shardline_kernels.ops import Backend, Batch, Limits, Recording
from shardline_kernels.reference import ReferenceBackend
from shardline_workers.errors import SetupError
from shardline_workers.models.families import FAMILIES
from shardline_workers.models.parts import Parts
from shardline_workers.spec import ReplicaSpec
from shardline_workers.weights.loader import Loader, open_checkpoint
from shardline_workers.weights.sharding import Shard

OnProgress = Callable[[str, int, int], None]  # a stage, and how much of its total is done


@dataclass(frozen=True)
class Runner:
    backend: Backend
    forward: Recording  # every rank must call it with the same batches; only rank 0 gets logits
    weight_bytes: int

    def warm_up(self) -> None:
        """Runs one token, into a block that holds nothing yet."""
        self.forward(Batch.alone([0]))


def load_runner(spec: ReplicaSpec, group: Group | None = None, on_progress: OnProgress = lambda *_: None) -> Runner:
    """`group` is None at TP 1. This sets the number of torch's threads."""
    torch.set_num_threads(spec.threads)
    weights, architecture = spec.weights, spec.weights.architecture
    backend = _open_backend(spec)
    shard = Shard(architecture, group.rank if group else 0, weights.tp)
    parts = Parts(shard, group, spec.max_model_len)
    model = FAMILIES[architecture.family](architecture, parts)
    checkpoint = open_checkpoint(weights.source, parts, lambda *done: on_progress("downloading", *done))
    loader = Loader(parts, checkpoint, backend, getattr(torch, weights.dtype), spec.threads)
    weight_bytes = loader.load(weights.scheme, lambda *done: on_progress("loading", *done))

    cache_dtype = getattr(torch, weights.cache_dtype)
    for attention in parts.attentions:
        attention.cache = backend.new_cache(spec.blocks, shard.kv_heads, architecture.head_dim, cache_dtype)
    if not isinstance(backend, ReferenceBackend):
        torch.set_num_threads(1)  # its idle threads would spin on the cores that the kernels need
    return Runner(backend, backend.record(model, Limits(spec.step_tokens, spec.logit_rows)), weight_bytes)


def _open_backend(spec: ReplicaSpec) -> Backend:
    available = available_backends()
    if spec.backend != "auto" and spec.backend not in available:
        raise SetupError(f"--backend {spec.backend} cannot run on this node. It has {', '.join(available)}.")
    return open_backend(available[0] if spec.backend == "auto" else spec.backend, spec.threads, spec.spin)
