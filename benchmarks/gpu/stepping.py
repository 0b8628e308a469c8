"""Drives an engine over a runner, and tells the host's time from the time spent waiting for the GPU."""

import time
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from shardline_core.messages import Output, Sampling, Submit
from shardline_kernels.ops import BLOCK_TOKENS, Batch
from shardline_kernels.sampling import Sampler
from shardline_workers.engine.engine import Engine
from shardline_workers.engine.model_runner import Runner
from shardline_workers.engine.pooler import Pooler
from shardline_workers.vision.encoder import ImageEncoder


class Step(NamedTuple):
    outputs: list[Output]
    seconds: float
    host_seconds: float


class Stepper:
    """The engine believes that the cache holds `kv_tokens`. If it holds fewer, distant sequences share blocks."""

    def __init__(self, runner: Runner, kv_tokens: int = 0, step_tokens: int = 0) -> None:
        spec = runner.spec
        self.batches: list[Batch] = []  # that have run
        self.shares_kv = kv_tokens > spec.kv_cache_tokens
        self._runner, self._vocabulary = runner, spec.weights.architecture.vocab_size
        self._ids, self._random = count(), np.random.default_rng(0)
        self._waited = 0.0
        self._pretended: Tensor | None = None  # logits that are given in place of running a batch
        spec = replace(spec, kv_cache_tokens=kv_tokens or spec.kv_cache_tokens, prefill_seconds=0, speculate=False)
        self.engine = Engine(replace(spec, step_tokens=step_tokens or spec.step_tokens), self)

    @classmethod
    def decoding(cls, runner: Runner, users: int, context: int, steps: int, spare_tokens: int = 0) -> "Stepper":
        """With that many sequences, which will decode for that many steps. Their prompts are not really read."""
        tokens = users * (context + steps + 2 * BLOCK_TOKENS) + spare_tokens
        tokens = 0 if runner.spec.blocks.states else tokens  # sequences cannot share a slot of state
        stepper = cls(runner, tokens, max(users * context, runner.spec.step_tokens))
        stepper._pretended = runner.forward(Batch.alone([0])).new_zeros(users, stepper._vocabulary)
        for _ in range(users):
            stepper.submit(stepper.prompt(context), steps + 2)
        stepper.step()
        stepper._pretended = None
        return stepper

    def prompt(self, length: int) -> list[int]:
        tokens: list[int] = self._random.integers(self._vocabulary, size=length).tolist()
        return tokens

    def submit(self, prompt: list[int], max_tokens: int) -> int:
        self.engine.handle(Submit(number := next(self._ids), prompt, Sampling(max_tokens=max_tokens, temperature=0)))
        return number

    def step(self) -> Step:
        synchronize = torch.cuda.Event.synchronize  # a step's only wait

        def timed(event: torch.cuda.Event) -> None:
            began = time.perf_counter()
            synchronize(event)
            self._waited += time.perf_counter() - began

        self._waited, torch.cuda.Event.synchronize = 0.0, timed  # type: ignore[method-assign, assignment]
        try:
            began = time.perf_counter()
            outputs = self.engine.step().outputs
            seconds = time.perf_counter() - began
        finally:
            torch.cuda.Event.synchronize = synchronize  # type: ignore[method-assign]
        if error := next((output.error for output in outputs if output.error), None):
            raise RuntimeError(f"a sequence failed: {error}")
        return Step(outputs, seconds, seconds - self._waited)

    def sampler(self) -> Sampler:
        return self._runner.sampler()

    def image_encoder(self) -> ImageEncoder:
        return self._runner.image_encoder()

    def pooler(self) -> Pooler:
        return self._runner.pooler()

    def feed(self, batch: Batch) -> None:
        raise NotImplementedError("one rank has no earlier stage")

    def await_stages(self) -> float:
        raise NotImplementedError("one rank has no earlier stage")

    def forward(self, batch: Batch) -> Tensor:
        if self._pretended is not None:
            return self._pretended
        if self.shares_kv:
            batch = batch._replace(tables=batch.tables % self._runner.spec.blocks.full)
        self.batches.append(batch)
        return self._runner.forward(batch)
