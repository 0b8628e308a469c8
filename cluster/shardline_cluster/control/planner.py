"""Works out the desired state that an operator's command asks for. It reads sources, and changes nothing."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec.structs import replace

from shardline_cluster.model.adapters import AdapterFitter, ServedAdapter
from shardline_cluster.model.calibration_text import CalibrationText, read_calibration_text
from shardline_cluster.model.resolve import Model, resolve_model
from shardline_cluster.model.specs import replica_spec
from shardline_cluster.sizing.budget import with_fair_cache
from shardline_cluster.sizing.nodes import Node, Share, reshare, share_nodes, size_cache
from shardline_cluster.state import ClusterState, EpochSpec, ReplicaLimits
from shardline_core.admin.commands import AddAdapter, LoadModel, Reshard, Save
from shardline_core.cache import StartCache
from shardline_core.errors import ApiError, SetupError, first_line, quote, without_secrets
from shardline_core.kv_store.spec import KvStoreSpec
from shardline_core.served import ALIASES, ServedModel
from shardline_core.settings import ServeSettings
from shardline_core.storage.access import copy_limit
from shardline_core.storage.confinement import confined
from shardline_core.storage.location import Location, parse_roots
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_workers.checkpoints.calibration.cache import CalibrationCache
from shardline_workers.checkpoints.saves.target import SaveRequest, begin_save
from shardline_workers.checkpoints.schemes import Scheme, parse_scheme
from shardline_workers.checkpoints.sources.pinned import Calibrated, Located, Sent
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.lora.adapter import MAX_ADAPTERS, Adapter

log = logging.getLogger("shardline")

OnProgress = Callable[[str, int, int], None]  # a stage, and how much of its total is done

MAX_NAME_CHARACTERS = 256
TOWER_CHANGED = "its adapter changes the vision tower; merge it into the model to use images"


@dataclass(frozen=True)
class DeploymentPlan:
    """Describes one epoch: the model, its tokenizer and adapters, and each replica's resources."""

    model: Model  # with the scheme as it was measured, so that a reshard or a rollback keeps it
    tokenizer: Tokenizer
    share: Share
    desired: EpochSpec  # it may also hold removed adapters that still have requests
    adapters: dict[str, ServedAdapter] = field(default_factory=dict)  # by name
    calibration: CalibrationText | None = None  # the operator's choice, which a later `load` keeps

    @property
    def served(self) -> ServedModel:
        """Returns what the router needs to process requests for this epoch."""
        spec = self.desired.spec
        base = ServedModel(
            epoch=self.desired.epoch,
            version=spec.version,
            tokenizer=self.tokenizer,
            vocab_size=spec.weights.architecture.vocab_size,
            max_model_len=spec.max_model_len,
            short_tokens=spec.weights.architecture.short_tokens,
            sampling_defaults=self.model.sampling_defaults,
            suppressed_tokens=self.model.suppressed_tokens,
            images=self.model.images,
            no_images=self.model.no_images,
            pooling=self.model.pooling,
        )

        def view(adapter: Adapter, tokenizer: Tokenizer) -> ServedModel:
            source = adapter.origin.describe()
            own = replace(base, adapter=adapter.id, source=source, tokenizer=tokenizer, vocab_size=adapter.vocab_size)
            return replace(own, images=None, no_images=TOWER_CHANGED) if adapter.changes_tower and base.images else own

        return replace(
            base, adapters={name: view(each.adapter, each.tokenizer) for name, each in self.adapters.items()}
        )

    def with_adapters(self, adapters: dict[str, ServedAdapter], nameless: Iterable[Adapter] = ()) -> "DeploymentPlan":
        held = {each.id: each for each in (*nameless, *(each.adapter for each in adapters.values()))}
        desired = EpochSpec(self.desired.epoch, replace(self.desired.spec, adapters=tuple(held.values())))
        return dataclasses.replace(self, desired=desired, adapters=adapters)


class Planner:
    """Makes each epoch's plan for the `nodes` found at start-up. Its methods block, and raise SetupError."""

    def __init__(
        self, settings: ServeSettings, limits: ReplicaLimits, nodes: list[Node], template: str | None = None
    ) -> None:
        self._load_tokenizer = partial(Tokenizer.load, chat_template=template)
        self.settings = replace(settings, api_key=None, admin_key=None)  # since a planner is kept in Ray's head
        self.first_limits = limits
        self._nodes = nodes
        self._epoch = 0
        self._roots = parse_roots(settings.admin_paths)
        self._cache = CalibrationCache(settings.calibration_cache, settings.calibration_cache_gb)
        self._start_cache = StartCache.of(settings)
        self._kv_store = KvStoreSpec.of(settings)
        self.copy_limit = copy_limit()
        self.server_id = secrets.token_hex(8)  # sets this deployment's holds apart from others' on the same node
        # All replicas share a private Ray's one machine. A cluster may grow for those that are added.
        self.private = settings.ray_address is None
        sharers = limits.most if self.private else max(limits.least, 1)
        self.fair_bytes: int | None = None  # the memory that other models leave for each replica, if there are any
        self._first_share = share_nodes(
            nodes, sharers, settings.tp, settings.threads, settings.device, limits.prefill, settings.pp
        )

    def first(
        self,
        model: Model,
        tokenizer: Tokenizer,
        calibration: CalibrationText | None = None,
        on_progress: OnProgress | None = None,
    ) -> DeploymentPlan:
        plan = self._fit(self.settings, self._holdable(model), tokenizer, self._first_share)
        plan = self._calibrated(plan, calibration, on_progress)
        for name, source in first_adapters(self.settings).items():
            command = AddAdapter(name=name, source=source)
            plan = plan.with_adapters(self._add_adapter(plan, command, self.settings.model_names))
        return plan

    def add_adapter(self, now: DeploymentPlan, command: AddAdapter, taken: tuple[str, ...]) -> dict[str, ServedAdapter]:
        with reading_source(self._roots):
            return self._add_adapter(now, command, taken)

    def _add_adapter(
        self, now: DeploymentPlan, command: AddAdapter, taken: tuple[str, ...]
    ) -> dict[str, ServedAdapter]:
        name = command.name
        if name in (*taken, *ALIASES):
            raise SetupError(f"{quote(name)} names the model itself. Give the adapter another name.")
        check_name(name, "An adapter")
        if len(now.adapters.keys() - {name}) >= MAX_ADAPTERS:
            raise SetupError(f"There are {MAX_ADAPTERS} adapters, which is the limit. Remove one first.")
        added = self._base(now).add(command.source, command.revision, command.key_file, now.adapters.values())
        origin = added.adapter.origin
        origin = replace(origin, location=self._with_hold(origin.location, added.adapter.source))
        return now.adapters | {name: dataclasses.replace(added, adapter=replace(added.adapter, origin=origin))}

    def remove_adapter(self, now: DeploymentPlan, name: str) -> dict[str, ServedAdapter]:
        if name not in now.adapters:
            raise ApiError(404, "adapter_not_found", f"There is no adapter {quote(name)}. /v1/models lists them.")
        return {other: each for other, each in now.adapters.items() if other != name}

    def carry_adapters(self, now: DeploymentPlan, plan: DeploymentPlan) -> DeploymentPlan:
        """Adds the present adapters to `plan`, since they outlast every change of the weights, even a rollback."""
        same = plan.tokenizer is now.tokenizer and plan.model.weights.architecture == now.model.weights.architecture
        return plan.with_adapters(self._base(plan).carry(now.adapters, same))

    def load(self, now: DeploymentPlan, command: LoadModel, on_progress: OnProgress | None = None) -> DeploymentPlan:
        """Plans another model. The flags that described the first model's source do not apply to it."""
        weights = now.model.weights
        settings = replace(
            self.settings,
            model=command.source,
            revision=command.revision,
            model_config=command.model_config,
            hf_overrides=command.hf_overrides,
            load_format=command.load_format,
            key_file=command.key_file,
            readers=command.readers or self.settings.readers,
            quantize="none",
            tp=weights.tp,
            pp=weights.pp,
        )
        with reading_source(self._roots):
            model = resolve_model(settings, command.tokenizer, now.model)
            folder = model.tokenizer_folder
            try:
                tokenizer = self._load_tokenizer(folder, model.end_tokens)
            except SetupError as error:  # it may name a private copy
                name = without_secrets(command.tokenizer or command.source)
                raise SetupError(str(error).replace(str(folder), name)) from error
            plan = self._refit(_quantized(self._holdable(model), now.model.asked_scheme), tokenizer, now.share)
            return self._calibrated(plan, now.calibration, on_progress)

    def update(self, now: DeploymentPlan, memory: Path, holder: Location | None = None) -> DeploymentPlan:
        """Plans the same model with a trainer's tensors, which are in `memory`. Other nodes read them from `holder`."""
        spec, served = now.desired.spec, now.model.weights.source
        source = Sent.pin(memory, served)
        location = self._with_hold(source.location, source)
        remote = holder and replace(holder, base=f"{holder.base}/{location.hold}")
        source = replace(source, location=location, remote=remote)
        model = dataclasses.replace(_with_weights(now.model, source=source), quantized=False)
        if spec.weights.scheme.imported:
            plan = self._refit(_with_weights(model, scheme=_own_scheme(spec.weights)), now.tokenizer, now.share)
            return dataclasses.replace(plan, calibration=now.calibration)
        if (draft := spec.draft) and draft.weights.source == served and not model.draft:  # --speculate self
            draft = replace(draft, weights=replace(draft.weights, source=source))
        spec = replace(spec, weights=replace(spec.weights, source=source), draft=draft)
        return dataclasses.replace(now, model=model, desired=EpochSpec(self._next_epoch(), spec))

    def begin_save(self, now: DeploymentPlan, command: Save) -> SaveRequest:
        now.model.weights.architecture.require_native("be saved")
        in_use = [now.model.weights.source, _uncalibrated(now.model).weights.source]
        with confined(self._roots):
            return begin_save(command.target, command.format, command.key_file, command.overwrite, in_use)

    def quantize(
        self, now: DeploymentPlan, scheme: str, calibrate: str | None = None, on_progress: OnProgress | None = None
    ) -> DeploymentPlan:
        weights = (model := _quantized(_uncalibrated(now.model), scheme)).weights
        if now.model.quantized:
            raise SetupError(
                f"The source, {weights.source.describe()}, is already quantized to {weights.scheme.name}, and "
                "quantizing it again would add error. Load the original weights first."
            )
        weights.source.check_unchanged()
        with reading_source(self._roots):
            text = read_calibration_text(calibrate, model)
        return self._calibrated(self._refit(model, now.tokenizer, now.share), text, on_progress)

    def reshard(self, now: DeploymentPlan, command: Reshard, cluster: ClusterState) -> DeploymentPlan:
        (held := now.model.weights).source.check_unchanged()
        model = _with_weights(now.model, tp=command.tp or held.tp, pp=command.pp or held.pp)
        plan = self._refit(model, now.tokenizer, self._share(now, model.weights, cluster))
        return dataclasses.replace(plan, calibration=now.calibration)

    def roll_back(self, now: DeploymentPlan, earlier: DeploymentPlan, cluster: ClusterState) -> DeploymentPlan:
        earlier.model.weights.source.check_unchanged()
        plan = dataclasses.replace(earlier, desired=EpochSpec(self._next_epoch(), earlier.desired.spec))
        return self._with_share(plan, self._share(now, earlier.model.weights, cluster))

    def scale(self, now: DeploymentPlan, limits: ReplicaLimits) -> DeploymentPlan:
        if not self.private:
            return now
        weights = now.desired.spec.weights
        share = share_nodes(
            self._nodes, limits.most, weights.tp, self.settings.threads, weights.device, limits.prefill, weights.pp
        )
        return self._with_share(now, share)

    def _calibrated(
        self, plan: DeploymentPlan, text: CalibrationText | None, on_progress: OnProgress | None
    ) -> DeploymentPlan:
        """Gives a fitted plan calibrated weights, of the same size. Only a running server passes `on_progress`."""
        if text is None or plan.model.quantized:
            return dataclasses.replace(plan, calibration=text)
        from shardline_cluster.model.calibration import calibrated_weights  # it imports torch

        if len(self._nodes) > 1 and not self.settings.calibration_cache:
            where = self._cache.location.describe()
            log.warning("Every node will read %s. If they do not share it, pass --calibration-cache", where)
        model = dataclasses.replace(plan.model, weights=plan.desired.spec.weights)
        found = calibrated_weights(model, plan.tokenizer, text, self._cache, on_progress, background=bool(on_progress))
        model = self._holdable(_with_weights(plan.model, source=found.source, scheme=found.scheme))
        spec = replace(plan.desired.spec, weights=replace(found, source=model.weights.source))
        return dataclasses.replace(plan, model=model, desired=EpochSpec(plan.desired.epoch, spec), calibration=text)

    def _holdable(self, model: Model) -> Model:
        if not isinstance(source := model.weights.source, Located):
            return model
        return _with_weights(model, source=replace(source, location=self._with_hold(source.location, source)))

    def _with_hold(self, location: Location, source: Located | None) -> Location:
        """Names the hold of a local source after its files, so that loading them again shares it."""
        if not (source and location.is_local):
            return location
        digest = sha256(msgspec.msgpack.encode((location.base, source.identity))).hexdigest()[:16]
        return replace(location, hold=f"{self.server_id}/{digest}")

    def _base(self, plan: DeploymentPlan) -> AdapterFitter:
        return AdapterFitter(plan.model, plan.tokenizer, self._load_tokenizer)

    def _next_epoch(self) -> int:
        self._epoch += 1
        return self._epoch

    def _with_share(self, plan: DeploymentPlan, share: Share) -> DeploymentPlan:
        """Gives the plan another share of the cores. It keeps its epoch unless its KV cache has to shrink."""
        spec = plan.desired.spec
        if share.gpu:
            return plan
        try:
            size_cache(spec.weights, share.replica_memory_bytes, spec.kv_cache_tokens, None)
        except SetupError:
            smaller = self._shrink(plan, share).with_adapters(plan.adapters)
            return dataclasses.replace(smaller, calibration=plan.calibration)
        desired = EpochSpec(plan.desired.epoch, replace(spec, threads=share.threads, spin=share.spin))
        return dataclasses.replace(plan, share=share, desired=desired)

    def _shrink(self, plan: DeploymentPlan, share: Share) -> DeploymentPlan:
        """Plans a smaller KV cache. The context shrinks too if it must, unless --max-model-len set it."""
        spec = plan.desired.spec
        with contextlib.suppress(SetupError):
            settings = replace(self.settings, max_model_len=spec.max_model_len)
            return self._fit(settings, plan.model, plan.tokenizer, share)
        return self._refit(plan.model, plan.tokenizer, share)

    def _share(self, now: DeploymentPlan, weights: Weights, cluster: ClusterState) -> Share:
        """Returns each rank's resources at another TP size or number of stages."""
        replicas, held, threads = len(cluster.replicas), now.model.weights.ranks, self.settings.threads
        tp, pp, ranks = weights.tp, weights.pp, weights.ranks
        if not now.share.gpu and self.private:
            return share_nodes(self._nodes, cluster.limits.largest, tp, threads, pp=pp)
        if not now.share.gpu:  # each first stage reserved cores, and fewer ranks stay on the first of those
            most = max(-(-ranks // self.settings.pp), min(ranks, self.settings.tp))
            return reshare(self._first_share, self.settings.tp, most, threads)
        from shardline_cluster.nodes import free_gpus  # it imports Ray, which the first plan does without

        if (more := replicas * (ranks - held)) > (free := free_gpus()):
            most = held + free // replicas
            asked, fitting = (
                (f"TP {tp} with PP {pp}", f"{most} GPU(s) a replica") if pp > 1 else (f"TP {tp}", f"TP {most}")
            )
            raise SetupError(
                f"{asked} needs {more} more GPUs for {replicas} replica(s); the cluster has {free} free. "
                f"The most that fits is {fitting}."
            )
        return dataclasses.replace(now.share, replica_memory_bytes=now.share.replica_memory_bytes * ranks // held)

    def _refit(self, model: Model, tokenizer: Tokenizer, share: Share) -> DeploymentPlan:
        """Sizes a changed model. A flag cannot change while serving, so a --max-model-len past its limit is cut."""
        settings, positions = self.settings, model.weights.architecture.max_positions
        if (settings.max_model_len or 0) > positions:
            log.info("The context will be the model's %d tokens, not --max-model-len", positions)
            settings = replace(settings, max_model_len=positions)
        return self._fit(settings, model, tokenizer, share)

    def _fit(self, settings: ServeSettings, model: Model, tokenizer: Tokenizer, share: Share) -> DeploymentPlan:
        spec = replace(replica_spec(settings, model, share), start_cache=self._start_cache)
        spec = replace(spec, kv_host_gb=settings.kv_host_gb, kv_store=self._kv_store)
        if self.fair_bytes is not None and not settings.kv_cache_tokens:
            spec = with_fair_cache(spec, self.fair_bytes, settings.max_model_len)
        model = _with_weights(model, scheme=spec.weights.scheme)
        return DeploymentPlan(model, tokenizer, share, EpochSpec(self._next_epoch(), spec))


def check_name(name: str, owner: str) -> None:
    if len(name) > MAX_NAME_CHARACTERS or name != name.strip() or not name.isprintable() or not name.strip("./"):
        raise SetupError(
            f"{owner}'s name has up to {MAX_NAME_CHARACTERS} printable characters, no space at either end, and more "
            f"than dots and slashes; got {quote(name)}."
        )


@contextlib.contextmanager
def reading_source(roots: tuple[str, ...]) -> Iterator[None]:
    """Confines what the block reads, and blames the source for content that makes a library fail."""
    try:
        with confined(roots):
            yield
    except (SetupError, CancelledError):
        raise
    except Exception as error:
        log.warning("A source could not be read", exc_info=error)
        raise SetupError(f"The source cannot be read: {type(error).__name__}: {first_line(error)}") from error


def first_adapters(settings: ServeSettings) -> dict[str, str]:
    """Parses --adapters into each adapter's source, by name."""
    sources: dict[str, str] = {}
    for pair in filter(str.strip, (settings.adapters or "").split(",")):
        name, _, source = map(str.strip, pair.partition("="))
        if not name or not source or name in sources:
            raise SetupError("--adapters takes NAME=SOURCE pairs with commas between them, and each name once.")
        sources[name] = source
    return sources


def _quantized(model: Model, scheme: str) -> Model:
    """Records the operator's choice of scheme, and applies it unless the source is already quantized."""
    parsed, model = parse_scheme(scheme), dataclasses.replace(model, asked_scheme=scheme)
    return model if model.quantized else _with_weights(model, scheme=parsed)


def _own_scheme(weights: Weights) -> Scheme:
    """Gives the nearest scheme that a rank can quantize to, for weights that were calibrated or came quantized."""
    precision = weights.scheme.layers
    if precision and precision.floating and weights.device == "cuda":
        return parse_scheme("fp8")
    return parse_scheme("int4-32" if precision and precision.bytes_per_weight < 0.75 else "int8")


def _uncalibrated(model: Model) -> Model:
    source = model.weights.source
    return _with_weights(model, source=source.original) if isinstance(source, Calibrated) else model


def _with_weights(model: Model, **changes: object) -> Model:
    return dataclasses.replace(model, weights=replace(model.weights, **changes))
