"""Loads one rank's shard of the model and runs its forward pass. It needs neither Ray nor a socket."""

import contextlib
import dataclasses
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Protocol
from weakref import WeakSet

import torch
from msgspec.structs import replace
from torch import Tensor

from shardline_core.errors import SetupError, first_line
from shardline_kernels.backends import available_backends, open_backend, open_gpu_backend
from shardline_kernels.cuda.device import open_device
from shardline_kernels.cuda.offloader import WeightOffloader
from shardline_kernels.cuda.warmup import largest_batch, warm_up_sampler
from shardline_kernels.distributed.group import DistributedGroup
from shardline_kernels.ops import Backend, Batch, Group, Limits, Recording
from shardline_kernels.reference import ReferenceBackend
from shardline_kernels.sampling import Sampler
from shardline_workers.checkpoints.loader import OnProgress, load_weights
from shardline_workers.checkpoints.sources.pinned import Dummy, Sent, Source
from shardline_workers.engine.draft_shard import DraftShard, WithDraft
from shardline_workers.engine.pooler import Pooler
from shardline_workers.engine.spec import GpuBudget, ReplicaSpec, fit_to_room, graph_sizes, kv_room, mixed_graph_sizes
from shardline_workers.engine.stage_links import StageLinks
from shardline_workers.engine.tiers.copier import RankCopier
from shardline_workers.engine.tiers.pages import Pages, pages_of
from shardline_workers.kv_cache.spec import CacheBlocks
from shardline_workers.lora.adapter import Adapter
from shardline_workers.lora.slots import AdapterSlots
from shardline_workers.models.decoder import build_model
from shardline_workers.models.exchange import Exchange, Model
from shardline_workers.models.layers import LayerCache, Norm
from shardline_workers.vision.encoder import ImageEncoder
from shardline_workers.vision.tower import CPU, Tower, random_tensors

log = logging.getLogger("shardline")


class ModelRunner(Protocol):
    """Defines what the engine needs of a model. `GroupRunner` implements it by calling every rank's runner."""

    def forward(self, batch: Batch, /) -> Tensor:
        """Runs a batch on every rank, and returns its logits, which are valid until the next call.

        In a pipeline it runs only the last stage, on the oldest batch that was fed, or on a draft's.
        """

    def feed(self, batch: Batch, /) -> None:
        """Has the pipeline stages before the last run a batch, and does not wait. Only a pipeline's engine calls it."""

    def await_stages(self) -> float:
        """Waits until the oldest batch that was fed reaches the last stage, and returns the others' seconds on it."""

    def sampler(self) -> Sampler:
        """Makes a sampler for the device that holds those logits."""

    def image_encoder(self) -> ImageEncoder:
        """Makes an encoder over rank 0's vision tower. An engine asks for one only if its model has a `vision`."""

    def pooler(self) -> Pooler:
        """Makes what takes the sampler's place. An engine asks for one only if its model has a `pooler`."""


def limits_of(spec: ReplicaSpec) -> Limits:
    """Returns the largest batch that an engine of this spec can make."""
    graphs = graph_sizes(spec), mixed_graph_sizes(spec)
    rows = spec.step_tokens + spec.spare_rows, spec.logit_rows + spec.spare_rows
    return Limits(*rows, spec.max_model_len, *graphs, bool(spec.cache_split.window), bool(spec.blocks.states))


class BaseRunner(ABC):
    """Holds one rank's weights, KV cache and forward pass. `group` is its stage's, and None at TP 1.

    The constructor loads the weights. That involves no other rank, so it may run while another runner serves. A
    `staged` runner keeps its weights in host memory, and does not touch the GPU until it starts.
    """

    forward: Recording  # runs its stage, once started. All ranks pass the same batch; only rank 0 gets logits
    _model_bytes: int
    _has_started = False  # ever

    def __init__(
        self,
        spec: ReplicaSpec,
        group: Group | None = None,
        on_progress: OnProgress = lambda *_: None,
        staged: bool = False,
        stage: int = 0,
    ) -> None:
        torch.set_num_threads(spec.threads)
        weights = spec.weights
        self.spec = spec  # `start` updates it with the measured sizes of the KV cache and the context
        self._layout = _layout(spec)
        self.group, self.rank = group, (weights.pp - 1 - stage) * weights.tp + (group.rank if group else 0)
        self.shard = weights.shard(self.rank)
        self.budget: GpuBudget | None = None  # on a GPU, once started
        self.copier: RankCopier | None = None  # while it is started
        self._peers = group if isinstance(group, DistributedGroup) else None
        self._offloader = WeightOffloader(open_device()) if weights.device == "cuda" else None
        self.device = self._offloader.device.name if self._offloader else "cpu"
        self.backend = self._open_backend()
        gpu = self._offloader.device if self._offloader else None
        self.links = StageLinks(self.shard, gpu, self._peers) if weights.pp > 1 else None
        self._tower: Tower | str = "its model takes no images"  # a clause says why there is none
        self._cache = replace(spec.start_cache, read_only=staged)  # a trainer may change the weights every minute
        self._encoders = WeakSet[ImageEncoder]()
        with self._explaining_memory(), contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            if self._offloader and not staged:
                self._offloader.enter()
            self._load(on_progress)
            on_failure.pop_all()

    @property
    def weight_bytes(self) -> int:
        return self._model_bytes

    @property
    @abstractmethod
    def kv_bytes(self) -> int: ...

    @property
    def backend_name(self) -> str:
        return self.backend.name

    @property
    def unusable_adapters(self) -> dict[str, str]:
        """Says why some adapters could not be loaded, by id."""
        return {}

    def sampler(self) -> Sampler:
        return self.backend.sampler()

    def image_encoder(self) -> ImageEncoder:
        vision = self.spec.weights.architecture.vision
        assert vision
        self._encoders.add(encoder := ImageEncoder(vision, self._tower, self.spec.threads))
        return encoder

    def pooler(self) -> Pooler:
        raise NotImplementedError

    def precompile(self, threads: int, on_progress: OnProgress = lambda *_: None) -> None:
        """Compiles any kernels that `start` needs. It takes none of the GPU's memory, so other weights may serve."""
        return

    def start(self) -> None:
        """Allocates the KV cache, records the forward pass and runs a test step. All ranks call it together."""
        self._has_started = True
        self._limit_torch()
        with self._explaining_memory():
            if self._offloader:
                self._enter_gpu(self._offloader)
            elif self._peers:
                self._peers.join(torch.device("cpu"))
            self._record(self.spec.blocks, self._limits)
        self.test_step()
        device = self._offloader.device if self._offloader else None
        pages = () if self.spec.weights.architecture.encoder else self._pages()
        self.copier = RankCopier(pages, self._rounding, device, self.shard.stage)

    def step(self, batch: Batch) -> Tensor:
        """Runs one of an engine's batches, which later copies of blocks must then follow."""
        assert self.copier
        if self.links and batch.draft:  # no other stage hears of it
            return self.forward(batch)
        logits = self._run_stage(batch)
        self.copier.count_step()
        return logits

    def count_fed(self) -> None:
        """Notes on rank 0 that the first stage has been given a batch, which later copies of blocks must follow."""
        assert self.copier
        self.copier.fed += 1

    def await_stages(self) -> float:
        """Does as `ModelRunner.await_stages` says."""
        assert self.links
        return self.links.peek()[0].seconds

    def abort(self) -> None:
        """Ends every wait for this rank, and its own for others, for good. Any thread may call it."""
        if self.group:
            self.group.abort()
        if self.links:
            self.links.close()

    def may_exchange(self, staged: "BaseRunner") -> bool:
        """Says whether a staged runner differs only by a trainer's update, so that `exchange` is worth trying."""
        return False

    def exchange(self, staged: "BaseRunner") -> bool:
        """Exchanges weights in place with a staged runner, if it can, and so keeps its KV cache, group and recording.

        All ranks call it together, between two steps and with no sequence running, and all get the same answer.
        """
        return False

    def test_step(self) -> None:
        """Raises SetupError if a step gives logits that are not finite. All ranks call it together."""
        with self._explaining_memory():
            finite = bool(self._run_stage(Batch.alone([0])).isfinite().all()) or self.rank > 0
        if not self._min_over_stages(self._peers.min_over_ranks(int(finite)) if self._peers else finite):
            advice = "" if self.spec.weights.dtype != "float16" else ", or overflow float16; try another --dtype"
            raise SetupError(f"The model's logits in a test step were not finite. Its weights are corrupt{advice}.")

    def tune(self, threads: int, spin: bool) -> None:
        """Changes the number of CPU threads and whether they spin. It must be called between two steps."""
        from shardline_kernels.cpu.backend import CpuBackend  # a GPU needs no C++ extension
        from shardline_kernels.cpu.group import SharedGroup

        self.spec = replace(self.spec, threads=threads, spin=spin)
        self._limit_torch()
        if isinstance(self.backend, CpuBackend):
            self.backend.resize(threads, spin)
        if isinstance(self.group, SharedGroup):
            self.group.native.spin = spin
        for encoder in self._encoders:
            encoder.threads = threads

    def stop(self) -> None:
        """Frees the KV cache and offloads the weights to host memory, until `start` is called again."""
        self._leave(keep=True)

    def close(self) -> None:
        """Frees the KV cache and the GPU for good, without waiting for other ranks."""
        self._leave(keep=False)
        if self.links:
            self.links.close()

    @abstractmethod
    def _load(self, on_progress: OnProgress) -> None:
        """Builds the model, reads its weights, and sets `_model_bytes`."""

    @abstractmethod
    def _record(self, blocks: CacheBlocks, limits: Limits) -> None:
        """Sets `forward`, over a KV cache of so many blocks."""

    @abstractmethod
    def _pages(self) -> Iterable[Pages]:
        """Finds each block's bytes in the KV cache."""

    @property
    def _rounding(self) -> str:
        """Names what decides this rank's bits besides the weights. torch's own ops run a tower and an eager model."""
        place = self._offloader.device.model if self._offloader else torch.backends.cpu.get_cpu_capability()
        deterministic = bool(self._offloader) and self.spec.deterministic
        return f"{self.backend_name} on {place}, torch {torch.__version__}, deterministic={deterministic}"

    @property
    def _limits(self) -> Limits:
        """Gives the limits of this stage's pass."""
        shard = self.shard
        received = 0 if shard.is_first else len(shard.span(shard.carried(shard.layers.start)))
        return dataclasses.replace(limits_of(self.spec), received=received, sends=not shard.is_last)

    def _run_stage(self, batch: Batch) -> Tensor:
        """Runs the pass on what the stage before has sent, and sends its result to the next."""
        if not self.links:
            return self.forward(batch)
        earlier = 0.0
        if not self.shard.is_first:
            header, activations = self.links.receive()
            batch, earlier = batch._replace(activations=activations), header.seconds
        began, result = time.perf_counter(), self.forward(batch)
        if not self.shard.is_last:
            self.links.send(result, began - earlier)
        return result

    def _min_over_stages(self, value: int) -> int:
        return self.links.min_over_stages(int(value)) if self.links else value

    def _open_tower(self, device: torch.device) -> None:
        """Sets `_tower`, if this rank has one."""
        return

    def _free_caches(self) -> None:
        if self.copier:
            self.copier.close()
        self.copier = None
        vars(self).pop("forward", None)

    def _limit_torch(self) -> None:
        torch.set_num_threads(self.spec.threads)

    def _open_backend(self) -> Backend:
        spec = self.spec
        if self._offloader:
            dtype = getattr(torch, spec.weights.dtype)
            return open_gpu_backend(
                spec.backend, self._offloader, dtype, spec.deterministic, self._peers, not spec.disable_pdl
            )
        available = available_backends()
        if spec.backend != "auto" and spec.backend not in available:
            raise SetupError(f"--backend {spec.backend} cannot run on this node. It has {', '.join(available)}.")
        return open_backend(available[0] if spec.backend == "auto" else spec.backend, spec.threads, spec.spin)

    def _enter_gpu(self, gpu: WeightOffloader) -> None:
        """Moves the weights to the GPU, joins the TP group, and sizes the KV cache from the memory that is left."""
        gpu.enter()
        self._open_tower(gpu.device.place)
        gpu.device.release()
        if self._peers:
            self._peers.join(gpu.device.place)
        self.precompile(self.spec.threads)
        free, total = self._profile_memory(gpu)
        token_bytes = self.spec.weights.rank_kv_bytes(self.rank)
        room, reserved = kv_room(self.spec, free, total, token_bytes, self.rank)
        room = self._min_over_stages(self._peers.min_over_ranks(room) if self._peers else room)
        self.spec = fit_to_room(self.spec, room)
        kv_bytes = self.spec.kv_cache_tokens * token_bytes
        self.budget = GpuBudget(total, self.weight_bytes, kv_bytes, total - free - self.weight_bytes + reserved)

    def _profile_memory(self, gpu: WeightOffloader) -> tuple[int, int]:
        """Returns the free and total bytes after a warmup with the largest step and graphs, and one KV block."""
        limits = self._limits
        largest = dataclasses.replace(limits, graphs=limits.graphs[-1:], mixed_graphs=limits.mixed_graphs[-1:])
        self._record(CacheBlocks(1), largest)
        logits = self.forward(largest_batch(gpu.device.warmup_limits(limits)))
        if self.rank == 0 and not self.spec.weights.architecture.pooler:
            warm_up_sampler(self.backend.sampler(), logits)
        del logits
        memory = gpu.device.memory()
        self._free_caches()
        gpu.device.release()
        return memory

    def _leave(self, keep: bool) -> None:
        for encoder in self._encoders:
            encoder.close()
        if self._offloader or not keep:
            self._tower = "its replica has stopped"
        with self._peers.leaving() if self._peers else contextlib.nullcontext():
            self._free_caches()
            if self._offloader:
                self._offloader.leave(keep)

    @contextlib.contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        """Turns torch's out-of-memory error into one that says which flags to change."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"{self.device} ran out of memory ({first_line(error).partition(' Of the allocated')[0]}) Free it of "
                "other processes, lower --gpu-memory-utilization or --step-tokens, or use --quantize or a larger --tp."
            ) from error


class Runner(BaseRunner):
    """Runs a model of one of Shardline's own families, as a recorded pass over the back end's kernels."""

    _compiled = False
    _draft: DraftShard | None = None

    @property
    def kv_bytes(self) -> int:
        return sum(cache.nbytes for layer in self._caches if (cache := layer.cache) is not None)

    @property
    def unusable_adapters(self) -> dict[str, str]:
        return self.adapters.unusable

    @property
    def weight_bytes(self) -> int:
        return self._model_bytes + self.adapters.nbytes + (self._draft.weight_bytes if self._draft else 0)

    def pooler(self) -> Pooler:
        spec = self.spec.weights.architecture.pooler
        assert spec
        return Pooler(spec, {each.name: each.weight.numpy() for each in self.layers.pooler})

    def fetch(
        self, adapter: Adapter, on_progress: OnProgress = lambda *_: None, stop: threading.Event | None = None
    ) -> None:
        """Loads an adapter and compiles its kernels, so that `hold` can serve it. Steps may run meanwhile."""
        self._read(adapter, on_progress, stop)
        self._precompile(tuple({each.id: each for each in (*self.spec.adapters, adapter)}.values()), 1, on_progress)

    def precompile(self, threads: int, on_progress: OnProgress = lambda *_: None) -> None:
        if not self._compiled:
            self._precompile(self.spec.adapters, threads, on_progress)
            self._compiled = True

    def hold(self, adapters: tuple[Adapter, ...]) -> None:
        """Serves exactly these adapters from the next step on. All ranks call it together; the KV cache stays."""
        self.spec = replace(self.spec, adapters=adapters)
        with self.copier.lock if self.copier else contextlib.nullcontext():  # no copy runs while graphs are captured
            if self._offloader:
                self._offloader.device.release()
            vars(self).pop("forward", None)
            self.adapters.fill(adapters)
            with self._explaining_memory():
                self._record_passes(self._limits)

    def exchange(self, staged: BaseRunner) -> bool:
        if not (isinstance(staged, Runner) and self._layout == staged._layout):
            return False
        if not self._min_over_stages(self.may_exchange(staged)):  # only the last stage knows of a draft model
            return False
        exchange = Exchange(self._models_unlike(staged), staged._models_unlike(self))
        if not self._min_over_stages(self._on_all_ranks(exchange.fits)):
            return False
        for vector in exchange.run():
            if self._offloader:
                self._offloader.copy_of(vector).copy_(vector)
        self.spec, staged.spec = _with_weights_of(self.spec, staged.spec), _with_weights_of(staged.spec, self.spec)
        self.layers.tower, staged.layers.tower = staged.layers.tower, self.layers.tower
        for encoder in self._encoders:
            encoder.close()
        if isinstance(self._tower, Tower):
            self._tower = "its weights are being replaced"
            self._open_tower(self._offloader.device.place if self._offloader else CPU)
        plain = not self.layers.derived and all(isinstance(each, Norm) for each in self.layers.vectors)
        if not (self._offloader or plain):  # a CPU's recording has copies of some vectors, such as attention's sinks
            self._record_passes(self._limits)
        self.tune(staged.spec.threads, staged.spec.spin)
        return True

    def may_exchange(self, staged: BaseRunner) -> bool:
        if staged._has_started or self.spec.adapters or staged.spec.adapters or self._layout != staged._layout:
            return False
        sources, drafts = [self.spec.weights.source, staged.spec.weights.source], _draft_sources(self, staged)
        sent = [isinstance(source, Sent) for source in sources + drafts]
        return any(sent) if self._offloader else all(sent)  # a CPU may map any other weights read-only

    def _models_unlike(self, other: BaseRunner) -> list[Model]:
        """Lists the model, and its draft model unless the other runner has the same one."""
        draft = self._draft if _draft_sources(self, other) else None
        return [self._model, draft.model] if draft else [self._model]

    @property
    def _caches(self) -> list[LayerCache]:
        own = self.layers.caches if hasattr(self, "layers") else []
        return own + (self._draft.model.layers.caches if self._draft else [])

    def _read(self, adapter: Adapter, on_progress: OnProgress, stop: threading.Event | None = None) -> None:
        with self._explaining_memory():
            self.adapters.fetch(adapter, partial(on_progress, "reading an adapter"), stop)

    def _precompile(self, adapters: tuple[Adapter, ...], threads: int, on_progress: OnProgress) -> None:
        """Compiles on a second model that shares the weights, since the first may be serving other adapters."""
        if not self._offloader:
            return
        on_progress("compiling kernels", 0, 0)
        model = build_model(self.layers.shard, self.group)
        model.layers.share_weights(self.layers)
        self.adapters.install(adapters, model.layers)
        weights = self.spec.weights
        model.layers.allocate_caches(
            self.backend, CacheBlocks(0), getattr(torch, weights.cache_dtype), weights.kv_dtype
        )
        for forward in (model, model.mtp) if model.mtp else (model,):
            self.backend.precompile(forward, self._limits, threads)

    def _open_tower(self, device: torch.device) -> None:
        if (vision := self.spec.weights.architecture.vision) and self.rank == 0:
            try:
                self._tower = Tower(vision, self.layers.tower, device)
            except ValueError as error:  # it can still serve text, but an update must not cost it its images
                if self.layers.tower and isinstance(self.spec.weights.source, Sent):
                    raise SetupError(f"The update cannot embed images: {error}.") from None
                log.warning("The model will take no images: %s", error)
                self._tower = str(error)

    def _limit_torch(self) -> None:
        """Gives torch one thread unless it does the math, as its idle threads would spin on the kernels' cores."""
        torch.set_num_threads(self.spec.threads if isinstance(self.backend, ReferenceBackend) else 1)

    def _record(self, blocks: CacheBlocks, limits: Limits) -> None:
        weights = self.spec.weights
        self.layers.allocate_caches(self.backend, blocks, getattr(torch, weights.cache_dtype), weights.kv_dtype)
        if self.spec.draft and self.shard.is_last and not self._on_all_ranks(bool(self._draft)):
            self.spec, self._draft = replace(self.spec, draft=None), None
        if self._draft:
            self._draft.allocate()
        self._record_passes(limits)

    def _pages(self) -> Iterable[Pages]:
        return pages_of(self.layers, self.backend, self.spec.blocks)

    def _record_passes(self, limits: Limits) -> None:
        self.forward = self.backend.record(self._model, limits)
        if self._draft and self.spec.draft:
            self.forward = WithDraft(self.forward, self.backend.record(self._draft.model, limits_of(self.spec.draft)))
        elif head := self._model.mtp:
            own = dataclasses.replace(limits, states=False, received=0)
            self.forward = WithDraft(self.forward, self.backend.record(head, own))

    def _on_all_ranks(self, holds: bool) -> bool:
        if self._peers:
            return bool(self._peers.min_over_ranks(int(holds)))
        lacking = torch.tensor([[float(not holds)]])
        if self.group:
            self.group.all_reduce(lacking)
        return not lacking.item()

    def _free_caches(self) -> None:
        super()._free_caches()
        for layer in self._caches:
            layer.cache = None

    def _load(self, on_progress: OnProgress) -> None:
        spec, weights = self.spec, self.spec.weights
        self._model = build_model(self.shard, self.group, spec.max_model_len)
        self.layers = self._model.layers
        self.adapters = AdapterSlots(self.layers, self.backend, getattr(torch, weights.dtype), bool(self._offloader))
        self._model_bytes = load_weights(weights, self.layers, self.backend, spec.threads, on_progress, self._cache)
        if (vision := weights.architecture.vision) and self.rank == 0 and isinstance(weights.source, Dummy):
            self.layers.tower = random_tensors(vision, getattr(torch, weights.dtype))
            self._model_bytes += sum(each.nbytes for each in self.layers.tower.values())
        self._open_tower(CPU)  # on a GPU too, so that a swap does not wait for transformers' code to be imported
        try:
            if spec.draft and self.shard.is_last:
                self._draft = DraftShard(spec.draft, self.group, self.backend, on_progress, self._cache)
        except SetupError as error:  # no answer depends on it, so a replica whose draft's files have gone still starts
            log.warning("The draft model cannot be loaded, so only seen text gives drafts: %s", error)
        for adapter in spec.adapters:
            try:
                self._read(adapter, on_progress)
            except SetupError as error:  # the model and the other adapters can still serve
                self.adapters.unusable[adapter.id] = str(error)
        self.adapters.fill(spec.adapters)


def _layout(spec: ReplicaSpec) -> ReplicaSpec:
    """Returns what is left of a spec without its sources, adapters and threads."""
    weights, draft = replace(spec.weights, source=Dummy()), spec.draft and _layout(spec.draft)
    return replace(spec, weights=weights, draft=draft, adapters=(), threads=1, spin=False)


def _draft_sources(*runners: BaseRunner) -> list[Source | None]:
    """Lists the sources of two runners' draft models, if they differ."""
    sources = [each.spec.draft.weights.source if each.spec.draft else None for each in runners]
    return [] if sources[0] == sources[1] else sources


def _with_weights_of(spec: ReplicaSpec, other: ReplicaSpec) -> ReplicaSpec:
    return replace(spec, weights=other.weights, draft=spec.draft and other.draft)
