"""Runs `shardline plan`: checks the flags, reads the model's config, estimates the layouts and prints them."""

import dataclasses
import json
import sys
import textwrap
from collections.abc import Sequence
from itertools import chain, islice

import msgspec
from msgspec.structs import replace

from shardline.plan.cards import Card, describe_card
from shardline.plan.layouts import Estimator, Layout
from shardline.plan.report import describe_stages, notes, serve_command, table
from shardline.plan.settings import PlanSettings
from shardline.plan.verdict import show_verdict
from shardline_cluster.model.resolve import Model, resolve_model
from shardline_cluster.model.specs import replica_spec
from shardline_cluster.sizing.gpus import LARGEST_TP
from shardline_cluster.sizing.nodes import Share
from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings
from shardline_core.storage.stores import open_store
from shardline_workers.checkpoints.formats.manifest import MANIFEST
from shardline_workers.checkpoints.schemes import AUTO, SCHEMES, Scheme, parse_scheme
from shardline_workers.checkpoints.sources.places import locate
from shardline_workers.checkpoints.sources.side_files import CONFIG, PROCESSOR_FILES
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.models.config import read_config

CONTEXT = 4096
TP_SIZES = (*range(1, 9), 16, 32, LARGEST_TP)
BOUNDLESS = 1 << 60


def run_plan(
    serving: ModelSettings, settings: PlanSettings, sizes: Sequence[int], stages: Sequence[int], names: Sequence[str]
) -> None:
    """`sizes`, `stages` and `names` are the TP sizes, numbers of stages and schemes that were asked for, if any."""
    if replace(settings, json=False) == PlanSettings() and not (sizes or stages or names):
        show_verdict(serving.public_model, _resolve(_without_weights(serving)), settings.json)
        return
    count, users, asked = settings.count or 1, settings.users, _asked_context(settings)
    card = describe_card(settings.gpu, settings.gpu_memory, settings.gpu_bandwidth, settings.gpu_capability)
    if settings.count and users:
        raise SetupError("--users finds the number of GPUs. Give it or --count, not both.")
    if settings.min_speed and not card.gigabytes_per_second:
        raise SetupError("--min-speed needs --gpu-bandwidth.")
    if not users:
        _check_count(count, sizes, stages)
    schemes = list(map(parse_scheme, names))
    if AUTO in schemes:
        raise SetupError("--quantize auto chooses from the weights, between int4-32 and int8. Plan for those two.")

    serving = _without_weights(serving)
    model = _resolve(serving)
    if model.pooling:
        raise SetupError(f"These estimates are for models that generate, and this one's task is {model.pooling.task}.")
    schemes, positions = _schemes(model, schemes), model.weights.architecture.max_positions
    if asked and asked > positions:
        raise SetupError(f"A context of {asked} is past the model's limit of {positions} positions.")
    context, spec = asked or min(CONTEXT, positions), _spec(serving, model, card)
    estimator = Estimator(spec, card, context, asked, settings.gpus_per_node, settings.min_speed)
    layouts = [each for scheme in schemes for each in _layouts(estimator, scheme, sizes, stages, count, users or 0)]
    if settings.json:
        print(msgspec.json.format(msgspec.json.encode(layouts).decode()))
    else:
        table(serving.public_model, estimator, layouts, count, users).print()
        if best := _best(layouts, bool(users), estimator.node_gpus):
            print(f"At the highest precision that serves a user: {best.users:,} user(s) on {best.gpus:,} GPU(s), with")
            print(f"  {serve_command(serving, best, not model.quantized, asked, estimator.node_gpus)}\n")
            if best.pp > 1:
                print(describe_stages(best), end="\n\n")
        else:
            print(_advice(estimator, schemes), end="\n\n")
    for note in notes(estimator, layouts):
        print(textwrap.fill(f"- {note}", 120, subsequent_indent="  "), file=sys.stderr if settings.json else sys.stdout)


def _check_count(count: int, sizes: Sequence[int], stages: Sequence[int]) -> None:
    """Refuses a TP size or a number of stages that the GPUs cannot hold even beside the least of the other."""
    tp, pp = min(sizes, default=1), min(stages, default=1)
    for size, depth in (max(sizes, default=1), pp), (tp, max(stages, default=1)):
        if (needed := size * depth) > count:
            flags = " with ".join([f"--tp {size}"] * bool(sizes) + [f"--pp {depth}"] * bool(stages))
            raise SetupError(f"{flags} needs {needed} GPUs. Use --count {needed}.")


def _asked_context(settings: PlanSettings) -> int | None:
    lengths = [length for length in (settings.input_len, settings.output_len) if length]
    if len(lengths) == 1 or (lengths and settings.context):
        raise SetupError("Give both --input-len and --output-len, or else --context, which is their sum.")
    return settings.context or sum(lengths) or None


def _without_weights(serving: ModelSettings) -> ModelSettings:
    """Makes the settings load only a config. A save or a GGUF file is left as it is, since it holds its own scheme."""
    place = locate(serving.model, serving.revision, (CONFIG,))
    with open_store(place.location) as store:
        if place.gguf or (place.file in ("", MANIFEST) and store.has(MANIFEST)):
            return serving
    config = serving.model if place.file.lower().endswith(".json") else None
    return replace(serving, load_format="dummy", model_config=config)


def _resolve(serving: ModelSettings) -> Model:
    """Counts the vision tower that a config alone describes, which would serve with its image processor's file."""
    model = resolve_model(serving)
    weights, bare = model.weights, serving.load_format == "dummy" and model.files.keys().isdisjoint(PROCESSOR_FILES)
    if not (bare and model.no_images) or weights.architecture.eager:
        return model
    described = read_config(json.loads(model.files[CONFIG]), CONFIG, {}, "", {}).architecture
    return dataclasses.replace(model, weights=replace(weights, architecture=described))


def _schemes(model: Model, named: list[Scheme]) -> list[Scheme]:
    own = model.weights.scheme
    if model.weights.architecture.eager:
        if any(scheme.layers for scheme in named):
            model.weights.architecture.require_native("be quantized")
        return [own]
    if not model.quantized:
        return named or [scheme for scheme in SCHEMES if scheme is not AUTO]
    if any(scheme.layers and scheme.name != own.name for scheme in named):
        raise SetupError(f"The model is already quantized to {own.name}. Leave --quantize out.")
    return [own]


def _spec(serving: ModelSettings, model: Model, card: Card) -> ReplicaSpec:
    """Returns the back end, dtype and limits that the server would choose. None depends on memory or the scheme."""
    gpu = dataclasses.replace(card.idle, total_bytes=BOUNDLESS, free_bytes=BOUNDLESS)
    plain = dataclasses.replace(model, weights=replace(model.weights, scheme=parse_scheme("none")), quantized=False)
    return replica_spec(serving, plain, Share(1, 1, False, BOUNDLESS, gpu))


def _layouts(
    estimator: Estimator, scheme: Scheme, sizes: Sequence[int], stages: Sequence[int], count: int, users: int
) -> list[Layout]:
    """Estimates a scheme at the sizes that were asked for, or else at the usual ones and in the proposed pipelines."""
    usual = sorted({*TP_SIZES, min(count, LARGEST_TP), *(min(count // pp, LARGEST_TP) for pp in stages)} - {0})
    shapes = [(tp, pp) for pp in stages or [1] for tp in sizes or usual if users or tp * pp <= count]
    layouts = [estimator.layout(scheme, tp, pp, gpus=count, users=users) for tp, pp in shapes]
    if not sizes and not stages:
        layouts += estimator.pipelines(scheme, gpus=count, users=users)
    return [estimator.fewest_gpus(layouts)] if users and not sizes else layouts


def _best(layouts: Sequence[Layout], by_gpus: bool, node_gpus: int) -> Layout | None:
    """Picks, at the highest precision that serves a user, the layout with the fewest GPUs or the most users.

    TP across nodes is the last resort.
    """
    serving = [layout for layout in layouts if layout.users]
    sizes = {each.scheme: each.weight_bytes for each in sorted(serving, key=lambda each: (-each.tp, -each.pp))}
    widest = [layout for layout in serving if layout.scheme == max(sizes, key=sizes.__getitem__)]

    def cost(layout: Layout) -> tuple[int, ...]:
        return layout.tp > node_gpus, layout.gpus if by_gpus else -layout.users, layout.pp, layout.tp

    return min(widest, key=cost, default=None)


def _advice(estimator: Estimator, schemes: Sequence[Scheme]) -> str:
    """Says what would serve a user, when none of the layouts does."""

    def least(scheme: Scheme) -> str | None:
        sizes = (estimator.layout(scheme, tp, users=1) for tp in range(1, LARGEST_TP + 1))
        layouts = chain(islice(sizes, estimator.node_gpus), estimator.pipelines(scheme, users=1), sizes)
        if not (found := next((each for each in layouts if each.users), None)):
            return None
        return f"{found.gpus} for {scheme.name}" + f" (TP {found.tp}, PP {found.pp})" * (found.pp > 1)

    problem = f"None of these serves a user at {estimator.context:,} tokens."
    if needs := list(filter(None, map(least, schemes))):
        return f"{problem} The fewest GPUs that would: {', '.join(needs)}."
    lower = "--context or --min-speed" if estimator.min_speed else "--context"
    return f"{problem} Nor would {LARGEST_TP} of these GPUs. Use a lower {lower}, a smaller model or a larger GPU."
