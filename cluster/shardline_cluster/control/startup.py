"""Prepares a new server before its controller starts: pins the model, checks the nodes and makes the first plan."""

import asyncio
import logging
from typing import NamedTuple

from shardline_cluster.control.planner import DeploymentPlan, Planner
from shardline_cluster.model.calibration_text import CalibrationText, read_calibration_text
from shardline_cluster.model.resolve import Model, resolve_model
from shardline_cluster.sizing.nodes import Node, check_lengths
from shardline_cluster.state import ReplicaLimits
from shardline_core.cache import StartCache
from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings
from shardline_core.tokenizer.template import read_template
from shardline_core.tokenizer.tokenizer import Tokenizer

log = logging.getLogger("shardline")


class PinnedModel(NamedTuple):
    """Holds what is read of the first model before anything starts."""

    model: Model
    tokenizer: Tokenizer
    template: str | None  # --chat-template's text
    calibration: CalibrationText | None


def pin_model(settings: ServeSettings) -> PinnedModel:
    """Reads the model's config and tokenizer. It needs no Ray, and imports torch unless both are in the cache."""
    template = None if settings.chat_template is None else read_template(settings.chat_template)
    cache = StartCache() if settings.key_file else StartCache.of(settings)  # the side files are encrypted too
    model = resolve_model(settings, settings.tokenizer, cache=cache)
    check_lengths(model.weights, settings.kv_cache_tokens, settings.max_model_len)
    calibration = read_calibration_text(settings.calibrate, model)
    tokenizer = Tokenizer.load_cached(cache, model.tokenizer_folder, model.end_tokens, template)
    return PinnedModel(model, tokenizer, template, calibration)


def find_nodes(settings: ServeSettings, limits: ReplicaLimits, model: Model) -> list[Node]:
    """Returns what the usable nodes have free. If too few join in time, the plan will say what is lacking."""
    from shardline_cluster.nodes import await_room, free_nodes, has_room

    resource, ranks = _rank_resource(settings), limits.least * settings.tp
    amount, count = (1, ranks) if resource == "GPU" else (settings.threads, ranks) if settings.threads else (1, 1)
    if settings.ray_address and settings.wait_for_nodes and not has_room(resource, amount, count):
        log.info("Waiting up to %g s for %d free %s(s)", settings.wait_for_nodes, amount * count, resource)
        await_room(resource, amount, count, settings.wait_for_nodes)
    return free_nodes(settings.device != "cpu", find_faulty_nodes(settings, model) if settings.ray_address else ())


def find_faulty_nodes(settings: ServeSettings, model: Model) -> set[str]:
    """Checks the nodes that could hold a rank, and this one, which holds the controller. Returns those to skip."""
    from shardline_cluster.checks.checker import check_nodes, describe_faults, nodes_with, this_node
    from shardline_cluster.checks.probe import MODEL_FAULT, this_release

    nodes = nodes_with(_rank_resource(settings))
    found = asyncio.run(check_nodes([this_node(), *nodes], this_release(), model.weights.source))
    faults = [fault for fault in found if fault.node_id in nodes]
    if own := [fault for fault in found if fault.node_id == this_node() and not fault.cause.startswith(MODEL_FAULT)]:
        raise SetupError(f"{describe_faults(own)} Its Ray must run in the environment that this command runs in.")
    if faults and not settings.skip_faulty_nodes:
        raise SetupError(f"{describe_faults(faults)} Repair that, or pass --skip-faulty-nodes.")
    for fault in faults:
        log.warning("%s. It is left out", fault)
    return {fault.node_id for fault in faults}


def first_plan(
    settings: ServeSettings, limits: ReplicaLimits, pinned: PinnedModel, nodes: list[Node]
) -> tuple[Planner, DeploymentPlan]:
    """Plans the first epoch. It needs no Ray, and imports torch for --adapters, --quantize auto and --calibrate."""
    planner = Planner(settings, limits, nodes, pinned.template)
    plan = planner.first(pinned.model, pinned.tokenizer, pinned.calibration)
    spec = plan.desired.spec
    log.info("Starting %s (%s)", spec.weights.source.describe(), spec.weights.dtype)
    log.info("Context of %d tokens", spec.max_model_len)
    return planner, plan


def _rank_resource(settings: ServeSettings) -> str:
    from shardline_cluster.nodes import has_gpus

    return "GPU" if settings.device == "cuda" or (settings.device == "auto" and has_gpus()) else "CPU"
