"""The CUDA back end packs weights for the Triton kernels, warms the kernels up, and captures CUDA graphs."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from shardline_kernels.cuda.autotune import Autotuner
from shardline_kernels.cuda.graphs import GraphedPass, eager_bucket
from shardline_kernels.cuda.kernels import latent_rows, layout, sampling
from shardline_kernels.cuda.kernels.batch import Bucket, DeviceBatch
from shardline_kernels.cuda.kernels.launching import compile_all, patch_interpreter
from shardline_kernels.cuda.kernels.tiles import Target
from shardline_kernels.cuda.offloader import WeightOffloader
from shardline_kernels.cuda.ops import CudaOps, PassResources
from shardline_kernels.cuda.sampling import DeviceSampler
from shardline_kernels.cuda.warmup import covering_batches, tuning_batches
from shardline_kernels.distributed.group import DistributedGroup
from shardline_kernels.ops import Forward, Limits, Weight

MAX_CHOICES = 1 << 16  # in a step
META = torch.device("meta")


class CudaBackend:
    """`record` and `sampler` work only while the offloader is entered. `pdl` allows programmatic dependent launch."""

    def __init__(
        self,
        offloader: WeightOffloader,
        dtype: torch.dtype,
        deterministic: bool,
        group: DistributedGroup | None,
        pdl: bool,
    ) -> None:
        patch_interpreter()
        self.name = "cuda-emulated" if offloader.device.emulated else "cuda"
        self.autotuner = Autotuner()
        self._offloader, self._dtype, self._deterministic, self._group = offloader, dtype, deterministic, group
        self._pdl, self._tuned = pdl, WeakSet[Forward]()
        self._check = group.check if group else lambda: None
        self._last_tokens = torch.zeros(MAX_CHOICES, dtype=torch.int32)  # only its copy on the device changes

    def pack(self, weight: Weight, bias: Tensor | None = None) -> layout.DeviceMatrix:
        return self._offloader.hold(layout.pack(weight, bias, self._dtype))

    def unpack(self, matrix: layout.DeviceMatrix) -> tuple[Weight, Tensor | None]:
        return layout.unpack(matrix)

    def stack(self, matrices: Sequence[layout.DeviceMatrix]) -> None:
        self._offloader.stack(matrices)

    def new_cache(self, blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        return layout.new_cache(blocks, kv_heads, head_dim, dtype, self._offloader.device.place)

    def kv_pages(self, cache: Tensor) -> list[Tensor]:
        return [cache]

    def new_latent_cache(self, blocks: int, width: int, dtype: torch.dtype) -> Tensor:
        return latent_rows.new_cache(blocks, width, dtype, self._offloader.device.place)

    def new_state(self, slots: int, width: int) -> Tensor:
        return torch.empty(slots, width, dtype=torch.float32, device=self._offloader.device.place)

    def precompile(self, forward: Forward, limits: Limits, threads: int) -> None:
        resources = PassResources(self._target(), lambda tensor: tensor, META)

        def launch_all() -> None:
            for batch in covering_batches(limits):
                bucket = eager_bucket(Bucket.for_batch(batch, self._deterministic))
                view = DeviceBatch.view(torch.empty(bucket.size, dtype=torch.int32, device=META), bucket)
                result = forward(CudaOps(view, resources))
                if not limits.sends:
                    sampling.precompile(result[:1])

        compile_all(launch_all, threads)

    def record(self, forward: Forward, limits: Limits) -> GraphedPass:
        """Loads every kernel, has the autotuner measure, and captures every graph.

        Recordings share their graphs' memory, and all stay valid until the device's `release`, which alone frees it.
        """
        device = self._offloader.device
        self._offloader.settle()
        resources = PassResources(self._target(), self._offloader.copy_of, device.place, self.autotuner)
        run = partial(self._run, forward, resources)
        recording = GraphedPass(device, run, self._deterministic, self._check, limits.sends)
        if forward not in self._tuned and not self._deterministic:
            with self.autotuner.measuring(device):
                for batch in tuning_batches(device.warmup_limits(limits)):
                    recording(batch, stores=False)
            device.trim()  # or the paths that lost would count as workspace
            self._tuned.add(forward)
        for batch in covering_batches(device.warmup_limits(limits)):
            recording(batch, stores=False)
        recording.capture(limits, limits.received * self._dtype.itemsize)
        return recording

    def sampler(self) -> DeviceSampler:
        return DeviceSampler(self._offloader.device, partial(self._offloader.copy_of, self._last_tokens), self._check)

    def _target(self) -> Target:
        """Describes the GPU and makes it this thread's, which is how Triton knows what to compile for."""
        return Target(self._dtype, self._deterministic, *self._offloader.device.activate(), pdl=self._pdl)

    def _run(self, forward: Forward, resources: PassResources, batch: DeviceBatch) -> Tensor:
        """Runs the pass. Only rank 0 has the last step's tokens, so it fills the placeholders and broadcasts them."""
        if not self._group or self._group.rank == 0:
            sampling.fill_placeholders(batch.tokens, resources.on_device(self._last_tokens))
        if self._group:
            self._group.broadcast(batch.tokens)
        return forward(CudaOps(batch, resources))
