"""Finds a vision tower's tensors in a checkpoint, and reads them whole."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from shardline_core.storage.pool import Pool
from shardline_workers.checkpoints.formats.checkpoint import FLOAT_TYPES, Checkpoint, LazyTensor
from shardline_workers.checkpoints.weights import Weights

# Older checkpoints have no `model.`, and Gemma 3's have one more level within the tower.
TOWER = re.compile(
    r"(?:model\.)?(visual|vision_tower|vision_model|multi_modal_projector|embed_vision|connector)\."
    r"(?:vision_model\.)?([!-~]{1,200})"
)


def tower_tensors(stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Picks a tower's tensors, under transformers' present names. A quantized tower cannot run, and gives none."""
    found = {f"model.{match[1]}.{match[2]}": each for name, each in stored.items() if (match := TOWER.fullmatch(name))}
    found = {name: each for name, each in found.items() if math.prod(each.shape)}
    return found if all(each.dtype in FLOAT_TYPES for each in found.values()) else {}


def read_tower(checkpoint: Checkpoint, weights: Weights, rank: int, pool: Pool) -> dict[str, Tensor]:
    """Returns the tensors that a rank holds of the tower. Each is flattened to a matrix, as a save stores it."""
    if rank or not weights.architecture.vision:
        return {}
    tower = Checkpoint(checkpoint.what, tower_tensors(checkpoint.unused))

    def read(name: str) -> Tensor:
        height, *rest = tower.tensors[name].shape or (1,)
        data = torch.empty(height, math.prod(rest), dtype=getattr(torch, weights.dtype))
        for rows in tower.runs(name, range(height), range(data.shape[1])):
            data[rows.start : rows.stop] = tower.read(name, rows).reshape(len(rows), -1)
        return data

    return dict(zip(tower.tensors, pool.map(read, tower.tensors), strict=True))
