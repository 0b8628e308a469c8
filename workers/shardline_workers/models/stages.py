"""Cuts a model's layers into pipeline stages of about equal cost. It imports no torch."""

from functools import cache
from itertools import accumulate
from math import inf
from typing import NamedTuple

from shardline_core.errors import SetupError
from shardline_workers.models.architecture import Architecture, LayerSpec
from shardline_workers.models.axes import Axis
from shardline_workers.models.sharding import Shard


class StepShape(NamedTuple):
    """Describes the step for which stages are balanced. Its cost is the bytes that it reads."""

    rows: int  # they decide how many of a layer's experts are read
    layer_bytes: float  # of one weight
    head_bytes: float


def balance_stages(model: Architecture, pp: int, step: StepShape) -> tuple[int, ...]:
    """Returns the first layer of each stage after the first, such that the costliest stage costs the least.

    The last stage also has the LM head and any MTP head. The embedding is only looked up, and costs nothing.
    """
    allowed = allowed_cuts(model)
    if pp > len(allowed) + 1:
        raise SetupError(_too_many(model, pp, len(allowed) + 1))
    costs = _layer_costs(model, step)
    edges, before = [0, *allowed, len(costs)], [0, *accumulate(costs)]
    # For each number of stages, the best way to reach each edge. Among equal worst stages, the most even way wins.
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0, 0, ())}
    for _ in range(pp):
        reached, best = best, {}
        for end in edges[1:]:
            ways = (
                (max(worst, cost := before[end] - before[start]), squares + cost**2, (*starts, start))
                for start, (worst, squares, starts) in reached.items()
                if start < end
            )
            best[end] = min(ways, default=(inf, inf, ()))
    return best[len(costs)][2][1:]


def allowed_cuts(model: Architecture) -> list[int]:
    """Lists the layers that may begin a stage: those from which on no layer reads an earlier one's KV or picks."""
    specs = model.layer_specs
    spans = [(spec.mixer.borrows_from(index), index) for index, spec in enumerate(specs) if spec.mixer]
    return [cut for cut in range(1, model.layer_count) if not any(first < cut <= last for first, last in spans)]


def _layer_costs(model: Architecture, step: StepShape) -> list[float]:
    """Gives each layer's cost, with that of all that follows the layers in the last one's."""

    @cache
    def cost(spec: LayerSpec) -> float:
        weights = 0.0
        for each in spec.projections(Axis(model.hidden)):
            copies_read = each.copies * (1 - (1 - each.active / each.copies) ** step.rows)
            weights += sum(axis.size for axis in each.outputs.values()) * each.inputs.size * copies_read
        return weights * step.layer_bytes

    whole, count = Shard(model), model.layer_count
    costs = [whole.layer_weights * step.layer_bytes / count] * count if model.eager else [*map(cost, model.layer_specs)]
    costs[-1] += sum(map(cost, model.mtp_layers)) + whole.head_weights * step.head_bytes * model.has_lm_head
    return costs


def _too_many(model: Architecture, pp: int, most: int) -> str:
    if model.eager and model.layer_count == 1:
        why = "the eager runner cannot cut this model between its layers"
    elif most == model.layer_count:
        why = f"the model has {most} layer(s)"
    else:
        why = "layers that share keys and values, or an indexer, must be in one stage"
    return f"--pp {pp} is too many stages: {why}. Use --pp {most}{' or less' * (most > 1)}."
