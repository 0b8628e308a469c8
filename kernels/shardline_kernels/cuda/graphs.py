"""Runs a pass on the device: by replaying the CUDA graph of the first bucket that holds the batch, or else op by op."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shardline_kernels.cuda.device import Device, upload
from shardline_kernels.cuda.kernels.batch import Bucket, DeviceBatch, fill
from shardline_kernels.cuda.kernels.tiles import FUSED_ROWS
from shardline_kernels.ops import Batch, Limits, Recording

Pass = Callable[[DeviceBatch], Tensor]

ALIGNED_ROWS = 16  # a large eager step is padded to a multiple of this, as FP8 matmuls need


class GraphedPass(Recording):
    """Replays or calls `run`. Only `capture` waits for the device.

    `run` returns a row for each logit row, or if it `sends` its result to a later stage, for each token.
    """

    def __init__(
        self, device: Device, run: Pass, deterministic: bool, check: Callable[[], None], sends: bool = False
    ) -> None:
        self._device, self._run, self._deterministic, self._check = device, run, deterministic, check
        self._sends = sends
        self._activations: Tensor | None = None  # where the graphs read what an earlier stage has sent
        self._replays: dict[Bucket, Callable[[], None]] = {}  # the decode buckets first, and the smallest first

    def __call__(self, batch: Batch, stores: bool = True) -> Tensor:
        """Runs one step. Without `stores` it writes no KV or state, and its result means nothing."""
        self._check()
        needed = Bucket.for_batch(batch, self._deterministic)
        for bucket, replay in self._replays.items():
            if bucket.holds(needed):
                self._load(batch, bucket, stores)
                replay()
                return self._result[: self._rows(needed)]
        bucket = eager_bucket(needed)
        buffer = self._stage(batch, bucket, stores).to(self._device.place, non_blocking=True)
        view = DeviceBatch.view(buffer, bucket, batch)
        if batch.activations is not None:
            view = view._replace(activations=upload(self._device, batch.activations))
        return self._run(view)[: needed.tokens] if self._sends else self._run(view)

    def capture(self, limits: Limits, received_bytes: int = 0) -> None:
        """Captures a graph for each bucket, all over the same input and output buffers.

        The largest is captured first, so that the rest fit in its memory. A row's activations have `received_bytes`.
        """
        options = self._deterministic, limits.window_tables, limits.states
        buckets = [Bucket.decode(rows, limits.positions, *options) for rows in limits.graphs]
        buckets += [Bucket.mixed(tokens, limits, self._deterministic) for tokens in limits.mixed_graphs]
        buckets = list(dict.fromkeys(buckets))  # the smallest mixed ones hold only decodes
        if not buckets:
            return
        example = self(batch := Batch.alone([0]), stores=False)
        self._result = example.new_empty(max(map(self._rows, buckets)), example.shape[1])
        if received_bytes:
            self._activations = example.new_zeros(
                max(each.tokens for each in buckets), received_bytes, dtype=torch.uint8
            )
        self._buffer = torch.zeros(max(each.size for each in buckets), dtype=torch.int32, device=self._device.place)
        replays = {}
        for bucket in sorted(buckets, key=lambda bucket: bucket.tokens, reverse=True):
            self._load(batch, bucket, stores=False)
            view, result = DeviceBatch.view(self._buffer, bucket), self._result[: self._rows(bucket)]
            if self._activations is not None:
                view = view._replace(activations=self._activations[: bucket.tokens])
            replays[bucket] = self._device.capture(partial(_run_into, self._run, view, result))
        self._replays = {bucket: replays[bucket] for bucket in buckets}

    def _rows(self, bucket: Bucket) -> int:
        return bucket.tokens if self._sends else bucket.logit_rows

    def _load(self, batch: Batch, bucket: Bucket, stores: bool) -> None:
        """Queues the batch's copy into the graphs' buffer, behind the last step, which may still be reading it."""
        staged = self._stage(batch, bucket, stores)
        self._buffer[: len(staged)].copy_(staged, non_blocking=True)
        if self._activations is not None:
            self._activations[: bucket.tokens].zero_()
            if batch.activations is not None:
                self._activations[: len(batch.tokens)] = upload(self._device, batch.activations)

    def _stage(self, batch: Batch, bucket: Bucket, stores: bool) -> Tensor:
        size = bucket.sections["tables"].start + batch.tables.size * (1 + bucket.windowed)
        staged = self._device.staging(size, torch.int32)
        return staged[: fill(staged.numpy(), batch, bucket, stores)]


def eager_bucket(needed: Bucket) -> Bucket:
    """Pads a large step that runs outside a graph. The padding is one more prefill job and state job."""
    if needed.tokens <= FUSED_ROWS or not (padding := -needed.tokens % ALIGNED_ROWS):
        return needed
    return replace(
        needed, tokens=needed.tokens + padding, prefill_jobs=needed.prefill_jobs + 1, state_jobs=needed.state_jobs + 1
    )


def _run_into(run: Pass, batch: DeviceBatch, result: Tensor) -> None:
    result.copy_(run(batch))
