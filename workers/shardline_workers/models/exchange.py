"""Exchanges the weights of two copies of a model in place, so that what was recorded over one runs the other's."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import zip_longest

import torch
from torch import Tensor

from shardline_workers.models.decoder import Decoder
from shardline_workers.models.encoder import Encoder
from shardline_workers.models.layers import Derived, LayerCache, Layers, Linear

RUN_BYTES = {"cpu": 1 << 19, "cuda": 64 << 20}  # are exchanged at a time: within the cache, or enough to fill the bus

Model = Decoder | Encoder


class Exchange:
    """Pairs the tensors of models that run with those of models that were loaded beside them."""

    def __init__(self, running: Sequence[Model], loaded: Sequence[Model]) -> None:
        self._matrices = list(zip_longest(*map(_matrix_tensors, (running, loaded))))
        self._vectors = list(zip_longest(*map(_vector_tensors, (running, loaded))))
        self._scalars = list(map(_scalars, (running, loaded)))

    @property
    def fits(self) -> bool:
        """Says whether the layouts are equal. They are not if, for one, only one model has a head of its own."""
        return self._scalars[0] == self._scalars[1] and all(
            own is not None and other is not None and (own.shape, own.dtype) == (other.shape, other.dtype)
            for own, other in self._matrices + self._vectors
        )

    def run(self) -> list[Tensor]:
        """Exchanges the values, and returns the running models' host tensors that have changed."""
        for own, other in self._matrices:
            _exchange(own, other)
        # All are read before any is written, since one may be a view of another.
        changed = [(own, other, own.clone(), other.clone()) for own, other in self._vectors if not own.equal(other)]
        for own, other, own_values, other_values in changed:
            own.copy_(other_values)
            other.copy_(own_values)
        return [own for own, *_ in changed]


def _exchange(own: Tensor, other: Tensor) -> None:
    if own.is_contiguous() and other.is_contiguous():
        runs = (each.view(-1).view(torch.uint8).split(RUN_BYTES[own.device.type]) for each in (own, other))
    else:
        runs = (each.split(len(each)) for each in (own, other))
    for own_run, other_run in zip(*runs, strict=True):
        before = own_run.to("cpu", copy=True)
        own_run.copy_(other_run)
        other_run.copy_(before)


def _matrix_tensors(models: Sequence[Model]) -> Iterator[Tensor]:
    return _tensors([each.matrix for model in models for each in model.layers.matrices], {})


def _vector_tensors(models: Sequence[Model]) -> Iterator[Tensor]:
    """Lists the vectors, and all that the blocks derive from them."""
    return _tensors([[model.layers.vectors, model] for model in models], {})


def _scalars(models: Sequence[Model]) -> list[float]:
    """Lists the weights that a pass takes as plain numbers, which are part of any recording."""
    vectors = (vector for model in models for vector in model.layers.vectors)
    return [float(vector.weight) for vector in vectors if vector.name.endswith(".layer_scalar")]


def _tensors(value: object, seen: dict[int, object]) -> Iterator[Tensor]:
    """Walks a model's or a matrix's objects, in an order that depends only on their structure."""
    if id(value) in seen or isinstance(value, Layers | Linear | Derived | LayerCache):
        return
    seen[id(value)] = value
    if isinstance(value, Tensor):
        yield from [value] * bool(value.numel())
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each, seen)
    elif type(value).__module__.startswith("shardline_") and not hasattr(value, "all_reduce"):  # a group has no weights
        cached = {name for kind in type(value).__mro__ for name, each in vars(kind).items() if _is_cached(each)}
        for name in sorted(cached | getattr(value, "__dict__", {}).keys()):
            yield from _tensors(getattr(value, name), seen)


def _is_cached(attribute: object) -> bool:
    return isinstance(attribute, cached_property)
