"""Finds and chooses GPUs. Importing this does not import torch.

`SHARDLINE_EMULATED_GPUS=N` is a testing aid. It replaces the GPUs with N emulated ones, on which the cuda back end
runs over CPU tensors, in Triton's interpreter.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

EMULATED_NAME = "Emulated GPU"
EMULATED_BYTES = 2 << 30
KERNEL_CAPABILITY = (8, 0)  # the oldest GPU that the kernels, and bfloat16, run on
PADDED_SIDE = 128  # the kernels pad each side of a quantized matrix to a multiple of this

_selected = 0  # torch's current device belongs to a thread, and a rank's GPU to its whole process


@dataclass(frozen=True)
class Gpu:
    """What sizing and planning need to know about one GPU."""

    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int
    runs_torch: bool = True  # whether the node's torch holds code for it


def emulated_gpus() -> int:
    return int(os.environ.get("SHARDLINE_EMULATED_GPUS") or 0)


def count_gpus() -> int:
    """Counts the visible GPUs without creating a CUDA context."""
    import torch

    return emulated_gpus() or torch.cuda.device_count()


def local_gpu_ids() -> list[str]:
    """Lists the visible GPUs by the ids that Ray would give them."""
    count, visible = count_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return list(map(str, range(count))) if visible is None or emulated_gpus() else visible.split(",")[:count]


def describe_gpu(ray_gpu_id: str) -> Gpu:
    """Queries a GPU. It creates a CUDA context, as a rank will, so `free_bytes` is what a rank would find."""
    if emulated_gpus():
        return Gpu(EMULATED_NAME, (8, 0), EMULATED_BYTES, EMULATED_BYTES)
    import torch

    index = visible_index(ray_gpu_id)
    with torch.cuda.device(index):
        free, total = torch.cuda.mem_get_info()
    capability = torch.cuda.get_device_capability(index)
    runs_torch = holds_code(torch.cuda.get_arch_list(), capability)
    return Gpu(torch.cuda.get_device_name(index), capability, total, free, runs_torch)


def select_gpu(ray_gpu_id: str) -> None:
    """Binds this process to a GPU. The others stay visible, because NCCL needs that for peer-to-peer copies."""
    global _selected
    _selected = visible_index(ray_gpu_id)
    if not emulated_gpus():
        import torch

        torch.cuda.set_device(_selected)


def selected_gpu() -> int:
    """Returns torch's index of this process's GPU."""
    return _selected


def visible_index(ray_gpu_id: str) -> int:
    """Converts Ray's GPU id, which is an entry of CUDA_VISIBLE_DEVICES if that is set, to torch's index."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or emulated_gpus():
        return int(ray_gpu_id)
    names = [name.strip() for name in visible.split(",")]
    if ray_gpu_id.strip() not in names:
        raise ValueError(f"Ray gave this rank GPU {ray_gpu_id}, which is not in CUDA_VISIBLE_DEVICES={visible}")
    return names.index(ray_gpu_id.strip())


def holds_code(architectures: Sequence[str], capability: tuple[int, int]) -> bool:
    """Tells whether code built for these architectures runs on a GPU.

    Machine code (sm_86) runs on later GPUs of its major version, and PTX (compute_86) on every later GPU.
    """
    for architecture in architectures:
        if found := re.match(r"(sm|compute)_(\d+)(\d)", architecture):
            built = int(found[2]), int(found[3])
            if built <= capability and (found[1] == "compute" or built[0] == capability[0]):
                return True
    return False
