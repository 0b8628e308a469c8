"""One rank's shard of the model, loaded and recorded. It needs neither Ray nor a socket."""

import torch

from shardline_kernels.backends import available_backends, open_backend
from shardline_kernels.group import Group
from shardline_kernels.ops import Backend, Batch, Limits, Recording
from shardline_kernels.reference import ReferenceBackend
from shardline_workers.errors import SetupError
from shardline_workers.models.families import FAMILIES
from shardline_workers.models.parts import Parts
from shardline_workers.spec import Budget, ReplicaSpec
from shardline_workers.weights.loader import OnProgress, load_weights
from shardline_workers.weights.sharding import Shard


class Runner:
    """Making one loads the weights, which takes no other rank and may go on beside a runner that serves.

    `group` is None at TP 1. A `staged` runner leaves the device alone until it starts: its weights wait in host memory.
    """

    forward: Recording  # while started. Every rank must call it with the same batches; only rank 0 gets logits

    def __init__(
        self,
        spec: ReplicaSpec,
        group: Group | None = None,
        on_progress: OnProgress = lambda *_: None,
        staged: bool = False,
    ) -> None:
        torch.set_num_threads(spec.threads)
        weights, architecture = spec.weights, spec.weights.architecture
        self.spec = spec  # once started, with the KV cache's size as it turned out
        self.group = group
        self.device = "cpu"
        self.budget: Budget | None = None
        self.backend = _open_backend(spec)
        self.parts = Parts(Shard(architecture, group.rank if group else 0, weights.tp), group, spec.max_model_len)
        self._model = FAMILIES[architecture.family](architecture, self.parts)
        self.weight_bytes = load_weights(weights, self.parts, self.backend, spec.threads, on_progress)

    def start(self) -> None:
        """Takes the device, and runs a test step. All ranks call it together, and may again after `stop`."""
        spec, shard = self.spec, self.parts.shard
        cache_dtype = getattr(torch, spec.weights.cache_dtype)
        for attention in self.parts.attentions:
            attention.cache = self.backend.new_cache(
                spec.blocks, shard.kv_heads, shard.architecture.head_dim, cache_dtype
            )
        # Its idle threads would spin on the cores that the kernels need.
        torch.set_num_threads(spec.threads if isinstance(self.backend, ReferenceBackend) else 1)
        self.forward = self.backend.record(self._model, Limits(spec.step_tokens, spec.logit_rows))
        self.forward(Batch.alone([0]))

    def stop(self) -> None:
        """Frees the KV cache and gives the device up. The weights wait in host memory."""
        vars(self).pop("forward", None)
        for attention in self.parts.attentions:
            attention.cache = None

    def close(self) -> None:
        """Ends the runner and its group. It waits for no other rank."""
        self.stop()


def _open_backend(spec: ReplicaSpec) -> Backend:
    available = available_backends()
    if spec.backend != "auto" and spec.backend not in available:
        raise SetupError(f"--backend {spec.backend} cannot run on this node. It has {', '.join(available)}.")
    return open_backend(available[0] if spec.backend == "auto" else spec.backend, spec.threads, spec.spin)
