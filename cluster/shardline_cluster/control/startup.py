"""Prepares a new server before its controller starts: pins the models, checks the nodes and plans each."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from shardline_cluster.control.planner import DeploymentPlan, OnProgress, Planner, reading_source
from shardline_cluster.model.calibration_text import CalibrationText, read_calibration_text
from shardline_cluster.model.resolve import Model, resolve_model
from shardline_cluster.sizing.budget import Footprint, Need, check_fit
from shardline_cluster.sizing.nodes import Node, check_lengths, fixed_bytes
from shardline_cluster.sizing.residency import count_spares
from shardline_cluster.state import NodeFault, ReplicaLimits
from shardline_core.cache import StartCache
from shardline_core.errors import SetupError, quote
from shardline_core.settings import ServeSettings
from shardline_core.storage.confinement import check_within
from shardline_core.storage.location import parse_roots
from shardline_core.tokenizer.template import read_template
from shardline_core.tokenizer.tokenizer import Tokenizer

log = logging.getLogger("shardline")


class PinnedModel(NamedTuple):
    """Holds what is read of a model before anything starts."""

    model: Model
    tokenizer: Tokenizer
    template: str | None  # --chat-template's text
    calibration: CalibrationText | None
    settings: ServeSettings  # of this model alone


class FirstStates(NamedTuple):
    """Holds a new server's settings, its nodes and each model's first plan."""

    settings: ServeSettings
    nodes: list[Node]
    plans: list[tuple[Planner, DeploymentPlan]]

    @property
    def early_ranks(self) -> int:
        """Counts the CPU ranks that a private Ray will start at once, with the spares."""
        models = [
            (plan.desired.spec, planner.first_limits)
            for planner, plan in self.plans
            if planner.private and plan.desired.spec.weights.device == "cpu"
        ]
        stopped = [limits.spare_ranks(spec) for spec, limits in models if not limits.least]
        spares = count_spares(stopped, [limits.spare_ranks(spec) for spec, limits in models])
        return sum(limits.with_prefill(limits.least) * spec.weights.ranks for spec, limits in models) + spares


def limits_of(settings: ServeSettings) -> ReplicaLimits:
    try:
        return ReplicaLimits.parse(settings.replicas, settings.prefill_replicas)
    except ValueError as error:
        raise SetupError(f"--replicas cannot be {quote(settings.replicas)}: {error}.") from None


def pin_models(settings: ServeSettings) -> list[PinnedModel]:
    pinned = []
    for each in settings.deployments:
        with _naming(each, settings):
            limits_of(each)
            pinned.append(pin_model(each))
    return pinned


def pin_model(settings: ServeSettings) -> PinnedModel:
    """Reads the model's config and tokenizer. It needs no Ray, and imports torch unless both are in the cache."""
    template = None if settings.chat_template is None else read_template(settings.chat_template)
    cache = StartCache() if settings.key_file else StartCache.of(settings)  # the side files are encrypted too
    model = resolve_model(settings, settings.tokenizer, cache=cache)
    if not model.pooling:  # which takes only those of the shared lengths that suit it
        check_lengths(model.weights, settings.kv_cache_tokens, settings.max_model_len)
    elif settings.prefill_replicas:
        log.warning("--prefill-replicas has no effect on %s, which generates nothing", settings.model_name)
        settings = replace(settings, prefill_replicas=0)
    calibration = read_calibration_text(settings.calibrate, model)
    tokenizer = Tokenizer.load_cached(cache, model.tokenizer_folder, model.end_tokens, template)
    return PinnedModel(model, tokenizer, template, calibration, settings)


def find_nodes(settings: ServeSettings, pinned: Sequence[PinnedModel]) -> list[Node]:
    """Returns what the usable nodes have free. If too few join in time, the plan will say what is lacking."""
    from shardline_cluster.nodes import await_room, free_nodes, has_room

    models = [each.settings for each in pinned]
    if on_gpus := [each for each in models if _rank_resource(each) == "GPU"]:
        always = sum(_first_ranks(each) for each in on_gpus if limits_of(each).least)
        resource, amount = "GPU", 1
        count = always + max((_first_ranks(each) for each in on_gpus if not limits_of(each).least), default=0)
    else:  # the models lend each other their cores
        sizes = [(each.threads, _first_ranks(each)) for each in models if each.threads]
        resource, (amount, count) = "CPU", max(sizes, key=lambda size: size[0] * size[1], default=(1, 1))
    if settings.ray_address and settings.wait_for_nodes and not has_room(resource, amount, count):
        log.info("Waiting up to %g s for %d free %s(s)", settings.wait_for_nodes, amount * count, resource)
        await_room(resource, amount, count, settings.wait_for_nodes)
    avoided = find_faulty_nodes(settings, pinned) if settings.ray_address else ()
    return free_nodes(any(each.device != "cpu" for each in models), avoided)


def find_faulty_nodes(settings: ServeSettings, pinned: Sequence[PinnedModel]) -> set[str]:
    """Checks the nodes that could hold a rank, and this one, which holds the controller. Returns those to skip."""
    from shardline_cluster.checks.checker import check_nodes, describe_faults, nodes_with, this_node
    from shardline_cluster.checks.probe import MODEL_FAULT, this_release

    faults: dict[str, NodeFault] = {}
    for each in pinned:
        nodes = nodes_with(_rank_resource(each.settings))
        found = asyncio.run(check_nodes([this_node(), *nodes], this_release(), each.model.weights.source))
        faults |= {fault.node_id: fault for fault in found if fault.node_id in nodes}
        if own := [each for each in found if each.node_id == this_node() and not each.cause.startswith(MODEL_FAULT)]:
            raise SetupError(f"{describe_faults(own)} Its Ray must run in the environment that this command runs in.")
    if faults and not settings.skip_faulty_nodes:
        raise SetupError(f"{describe_faults(faults.values())} Repair that, or pass --skip-faulty-nodes.")
    for fault in faults.values():
        log.warning("%s. It is left out", fault)
    return set(faults)


def first_states(settings: ServeSettings, pinned: Sequence[PinnedModel], nodes: list[Node]) -> FirstStates:
    """Plans every model's first epoch. The memory that their weights leave is split evenly among their replicas."""
    budget, limits = Footprint.of_nodes(nodes), [limits_of(each.settings) for each in pinned]
    fixed = [fixed_bytes(each.model.weights) for each in pinned]
    left = budget.memory_bytes - sum(size * each.largest for size, each in zip(fixed, limits, strict=True))
    plans, needs = [], []
    for each, own, size in zip(pinned, limits, fixed, strict=True):
        fair = size + left // sum(each.largest for each in limits) if len(pinned) > 1 else None
        with _naming(each.settings, settings):
            planner, plan = first_plan(each.settings, own, each, nodes, fair)
        plans.append((planner, plan))
        footprint = Footprint.of_replica(plan.desired.spec) * own.with_prefill(max(own.least, 1))
        needs.append(Need(each.settings.model_name, footprint, not own.least))
    check_fit(needs, budget)
    names = [name for planner, plan in plans for name in (*planner.settings.model_names, *plan.adapters)]
    for name in {name for name in names if names.count(name) > 1}:
        raise SetupError(f"{quote(name)} names an adapter, and another adapter or model too. Rename one of them.")
    return FirstStates(settings, nodes, plans)


def first_plan(
    settings: ServeSettings,
    limits: ReplicaLimits,
    pinned: PinnedModel,
    nodes: list[Node],
    fair_bytes: int | None = None,
    on_progress: OnProgress | None = None,
) -> tuple[Planner, DeploymentPlan]:
    """Plans the first epoch. It needs no Ray, and imports torch for --adapters, --quantize auto and --calibrate."""
    planner = Planner(settings, limits, nodes, pinned.template)
    planner.fair_bytes = fair_bytes
    plan = planner.first(pinned.model, pinned.tokenizer, pinned.calibration, on_progress)
    spec = plan.desired.spec
    line = "Starting %s (%s)" if limits.least else "%s (%s) will start on its first request"
    log.info(line, spec.weights.source.describe(), spec.weights.dtype)
    log.info("Context of %d tokens", spec.max_model_len)
    return planner, plan


def plan_added(
    server: ServeSettings, settings: ServeSettings, nodes: list[Node], fair_bytes: int | None, on_progress: OnProgress
) -> tuple[Planner, DeploymentPlan]:
    """Pins and plans a model that an operator adds. All that its settings name must be within --admin-paths."""
    roots, template = parse_roots(server.admin_paths), settings.chat_template
    with reading_source(roots):
        if template and "{{" not in template and "{%" not in template:
            check_within(str(Path(template).expanduser().absolute()), roots)
        pinned = pin_model(settings)
        return first_plan(pinned.settings, limits_of(pinned.settings), pinned, nodes, fair_bytes, on_progress)


@contextlib.contextmanager
def _naming(model: ServeSettings, server: ServeSettings) -> Iterator[None]:
    """Says which of several models an error or a log line is about."""

    def name(record: logging.LogRecord) -> bool:
        record.model = model.model_name
        return True

    log.addFilter(name)
    try:
        yield
    except SetupError as error:
        if len(server.models) < 2:
            raise
        raise SetupError(f"The model {quote(model.model_name)}: {error}") from error
    finally:
        log.removeFilter(name)


def _first_ranks(settings: ServeSettings) -> int:
    """Counts the ranks with which a model starts."""
    limits = limits_of(settings)
    return limits.with_prefill(max(limits.least, 1)) * settings.tp * settings.pp


def _rank_resource(settings: ServeSettings) -> str:
    from shardline_cluster.nodes import has_gpus

    return "GPU" if settings.device == "cuda" or (settings.device == "auto" and has_gpus()) else "CPU"
