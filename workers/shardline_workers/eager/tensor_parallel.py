"""Shards a transformers model by its own TP plan, over Shardline's TP group.

Attention is cut between KV heads, unevenly if need be, and experts are shared out whole. Every rank holds all of a
module that the plan leaves out, or that has fewer units than there are ranks.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardline_workers.models.axes import Units

AllReduce = Callable[[Tensor], Tensor]
# The styles of a linear layer, each with the axis of its weight that is cut.
AXES = {"colwise": 0, "rowwise": 1, "colwise_gather_output": 0, "rowwise_split_input": 1}
PAIRED = ("colwise", "rowwise")  # what passes between these is cut too, so their block must be cut alike
EXPERTS = "experts"


class Cut(NamedTuple):
    """Says how the ranks share one module."""

    style: str
    units: Units

    def axes(self, module: nn.Module) -> Iterator[tuple[str, int]]:
        """Yields the parameters that are cut, each with its axis. A rowwise layer's bias stays whole."""
        for name, parameter in module.named_parameters(recurse=False):
            if (axis := AXES.get(self.style, 0)) < parameter.ndim:
                yield name, axis


def plan_cuts(model: Any, attention: dict[str, int], towers: Sequence[str] = ()) -> dict[str, Cut]:
    """Finds the modules to cut. `attention` gives the units of each attention module."""
    plan = {re.escape(pattern).replace(r"\*", r"\d+"): style for pattern, style in (model.tp_plan or {}).items()}
    plan = {pattern: style.removeprefix("unit_") for pattern, style in plan.items()}  # every cut here is in whole units
    patterns = [(re.compile(pattern), style) for pattern, style in plan.items() if style in AXES]
    vocabulary = model.get_input_embeddings(), model.get_output_embeddings()
    cuts, blocks = dict[str, Cut](), defaultdict[str, dict[str, tuple[str, int]]](dict)
    for name, module in model.named_modules():
        if name.startswith(tuple(towers)):
            continue
        if _is_experts(module):
            cuts[name] = Cut(EXPERTS, Units(module.num_experts, module.num_experts))
        elif style := next((style for pattern, style in patterns if pattern.fullmatch(name)), None):
            size = module.weight.shape[AXES[style]] if type(module) is nn.Linear and module not in vocabulary else 0
            if style in PAIRED:
                blocks[name.rpartition(".")[0]][name] = style, size
            elif size:
                cuts[name] = Cut(style, Units(size, size))
    for block, members in blocks.items():
        styles, sizes = zip(*members.values(), strict=True)
        units = attention.get(block) or math.gcd(*sizes)
        whole_pair = set(styles) == set(PAIRED) and all(sizes) and (block in attention or len(set(sizes)) == 1)
        if units > 1 and whole_pair and not any(size % units for size in sizes):
            cuts |= {name: Cut(style, Units(size, units)) for name, (style, size) in members.items()}
    return cuts


def _is_experts(module: nn.Module) -> bool:
    """Tells whether a module has transformers' experts interface, and holds only one slice for each expert."""
    sizes = {parameter.shape[:1] for parameter in module.parameters()}
    return hasattr(module, "has_gate") and sizes == {(getattr(module, "num_experts", 0),)}


class Sharder:
    """Cuts a model's modules down to one rank's part, each as soon as it has been loaded."""

    def __init__(self, model: nn.Module, cuts: dict[str, Cut], rank: int, tp: int, all_reduce: AllReduce) -> None:
        self._all_reduce = all_reduce
        spans = ((name, cut, cut.units.span(rank, tp)) for name, cut in cuts.items())
        self._left = [(model.get_submodule(name), cut, span) for name, cut, span in spans if len(span) < cut.units.size]

    def cut(self, only_loaded: bool = False) -> None:
        left, self._left = self._left, []
        for module, cut, span in left:
            if only_loaded and any(parameter.is_meta for parameter in module.parameters()):
                self._left.append((module, cut, span))
                continue
            for name, axis in list(cut.axes(module)):
                own = getattr(module, name).narrow(axis, span.start, len(span))
                setattr(module, name, nn.Parameter(own.clone(memory_format=torch.contiguous_format), False))
            if cut.style != "colwise":
                module.forward = ShardedForward(module, cut, span, self._all_reduce)


class ShardedForward:
    """Replaces the forward method of a module whose ranks must combine their results."""

    def __init__(self, module: Any, cut: Cut, span: range, all_reduce: AllReduce) -> None:
        self._module, self._cut, self._span, self._all_reduce = module, cut, span, all_reduce
        if cut.style == EXPERTS:
            module.num_experts = len(span)

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x, *routing), module, span = (*args, *kwargs.values()), self._module, self._span
        if self._cut.style == EXPERTS:
            return self._all_reduce(self._own_experts(x, *routing))
        if self._cut.style == "colwise_gather_output":
            own = functional.linear(x, module.weight, module.bias)
            return self._all_reduce(functional.pad(own, (span.start, self._cut.units.size - span.stop)))
        x = x[..., span.start : span.stop] if self._cut.style == "rowwise_split_input" else x
        total = self._all_reduce(functional.linear(x, module.weight))
        return total if module.bias is None else total + module.bias

    def _own_experts(self, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        """Runs each pair of a token and an expert of this rank as a token with one expert."""
        rows, places = ((picks >= self._span.start) & (picks < self._span.stop)).nonzero(as_tuple=True)
        out = torch.zeros_like(x)
        if not len(rows):
            return out
        own = picks[rows, places, None] - self._span.start, weights[rows, places, None]
        return out.index_add_(0, rows, type(self._module).forward(self._module, x[rows], *own))
