"""Finds how much of a model the module names in a quantization config cover, for planning memory from the config."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import translate
from itertools import islice, product
from typing import Any

from shardline_workers.checkpoints.formats.names import model_name
from shardline_workers.models.architecture import Architecture, LayerSpec
from shardline_workers.models.axes import Axis
from shardline_workers.models.specs.feed_forward import MoE

MAX_PATTERNS = 4096  # They only refine an estimate, so any more are not read
REGEX_PARTS = {".*": "*", r"\d+": "[0-9]*", r"\.": ".", ".": "?"}
REGEX_PART = re.compile("|".join(map(re.escape, REGEX_PARTS)))


def read_patterns(modules: Iterable[Any] | None) -> tuple[str, ...]:
    return tuple(f"{each!s:.256}" for each in islice(modules or (), MAX_PATTERNS))


def in_model_names(patterns: Iterable[str]) -> tuple[str, ...]:
    """Gives shell patterns over the model's own names, from a maker's shell patterns and regular expressions."""

    def renamed(pattern: str) -> str:
        pattern = re.sub(r"\.mixer(\.?\*)?$", ".*", pattern)  # all of a Nemotron-H layer
        stem = pattern.replace("shared_experts", "shared_expert").rstrip("*")
        return model_name(f"{stem}.").removesuffix(".") + "*" * pattern.endswith("*")

    plain = (own for each in patterns for own in (_shell_patterns(each[3:]) if each.startswith("re:") else [each]))
    return read_patterns(map(renamed, plain))


def _shell_patterns(regex: str) -> Iterator[str]:
    """Translates wildcards and flat alternatives. A config's expression is never run, as it could take any time."""
    whole = regex.removeprefix("^").removesuffix("$") + ".*" * (not regex.endswith("$"))
    pieces = re.split(r"\((?:\?:)?([^()]*)\)", whole)
    for parts in islice(product(*(piece.split("|") if i % 2 else [piece] for i, piece in enumerate(pieces))), 256):
        yield REGEX_PART.sub(lambda part: REGEX_PARTS[part[0]], "".join(parts))


def matched_share(model: Architecture, patterns: Iterable[str]) -> float:
    """Returns the share of the layers' quantizable weights that lie in the modules that shell patterns name."""
    patterns = (re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", each) for each in patterns)
    patterns = (re.sub(r"\.(block_sparse_moe|feed_forward)\b", ".mlp", each) for each in patterns)
    if not (regex := "|".join(translate(f"{each}{within}") for each in patterns for within in ("", ".*"))):
        return 0
    named, sizes = re.compile(regex), Counter[bool]()
    for index, layer in enumerate(model.layer_specs):
        for each in layer.projections(Axis(model.hidden)):
            for name, rows in () if each.precise else each.outputs.items():
                matched = any(named.match(f"model.layers.{index}.{stored}") for stored in _stored_names(layer, name))
                sizes[matched] += rows.size * each.inputs.size * each.copies
    return sizes[True] / sizes.total()


def _stored_names(layer: LayerSpec, name: str) -> list[str]:
    """Lists what a checkpoint may call a layer's matrix, or the first expert's."""
    if isinstance(layer.feed_forward, MoE) and layer.feed_forward.beside:  # Gemma 4's experts are outside its mlp
        name = name.replace("mlp.experts", "experts")
    fused = layer.mixer.fused if layer.mixer else {}
    return [name.format(0), *(whole for whole, own in fused.items() if name in own.parts)]
