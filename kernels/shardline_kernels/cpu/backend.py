"""The CPU back end runs one instruction set's native kernels on one thread pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline_kernels.cpu import _native, layout
from shardline_kernels.cpu.recorder import RecordedPass
from shardline_kernels.cpu.recurrent import StateCache
from shardline_kernels.ops import Backend, Forward, Limits, Weight
from shardline_kernels.sampling import HostSampler, SampleSpec


class CpuBackend(Backend):
    """Packs weights into panels, and records a pass as a native program."""

    def __init__(self, instruction_set: str, threads: int, spin: bool) -> None:
        self.name = f"cpu-{instruction_set}"
        self._processor = _native.Processor(instruction_set, threads, spin)
        self._weights, self._caches = layout.Arena(), layout.Arena()

    def resize(self, threads: int, spin: bool) -> None:
        self._processor.resize(threads, spin)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> layout.PackedMatrix:
        return layout.pack(weight, bias, self._weights)

    def unpack(self, matrix: layout.PackedMatrix) -> tuple[Weight, Tensor | None]:
        return matrix.unpack()

    def new_cache(self, blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> layout.PagedCache:
        return layout.new_cache(blocks, kv_heads, head_dim, dtype, self._caches)

    def kv_pages(self, cache: layout.PagedCache) -> list[Tensor]:
        return [cache.data.transpose(0, 1)]

    def new_state(self, slots: int, width: int) -> StateCache:
        return StateCache.allocate(slots, width, self._caches)

    def new_latent_cache(self, blocks: int, width: int, dtype: torch.dtype) -> layout.LatentCache:
        return layout.new_latent_cache(blocks, width, dtype, self._caches)

    def record(self, forward: Forward, limits: Limits) -> RecordedPass:
        return RecordedPass(self._processor, forward, limits)

    def sampler(self) -> HostSampler:
        return HostSampler(self)

    def sample(self, logits: Tensor, specs: Sequence[SampleSpec]) -> list[int]:
        return self._processor.sample(logits.numpy(), specs)

    def log_sum_exp(self, logits: Tensor) -> list[float]:
        return self._processor.log_sum_exp(logits.numpy())
