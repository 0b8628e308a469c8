"""Launch settings, as pure functions of shapes and the GPU. Nothing is tuned at run time."""

from dataclasses import dataclass

import torch

ROW_STEPS = (8, 16, 64, 256)  # a product changes its kernel or its tile when its rows exceed one of these


@dataclass(frozen=True)
class Target:
    """What the kernels are built for."""

    dtype: torch.dtype  # of activations: bfloat16, float16, or float32 without TF32
    deterministic: bool  # must be the same as the buckets'
    capability: tuple[int, int]
    processors: int  # streaming multiprocessors
    shared_memory: int  # bytes that one block may opt in to
