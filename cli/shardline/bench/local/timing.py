"""Runs a workload through the engine, and times its two phases."""

import time

from msgspec import Struct
from torch import Tensor

from shardline.bench.local.replica import LocalReplica
from shardline.bench.prompts import random_tokens
from shardline.bench.workloads import Workload
from shardline_kernels.ops import Batch
from shardline_workers.engine.engine import Engine
from shardline_workers.errors import SetupError
from shardline_workers.protocol import Sampling, Submit


class Phase(Struct):
    tokens: int = 0
    seconds: float = 0.0
    batches: list[Batch] = []
    op_seconds: dict[str, float] = {}  # on rank 0, if profiled

    @property
    def speed(self) -> float | None:
        return self.tokens / self.seconds if self.tokens else None


class Timing(Struct, frozen=True):
    prefill: Phase  # until every sequence has its first token
    decode: Phase  # the rest

    @property
    def seconds(self) -> float:
        return self.prefill.seconds + self.decode.seconds


def time_workload(replica: LocalReplica, workload: Workload, profile: bool = False) -> Timing:
    """Each call has an engine of its own, whose prefix cache is empty."""
    users, spec = workload.users or 1, replica.spec
    prefill, decode = Phase(tokens=users * workload.prompt_len), Phase()
    batches: list[Batch] = []
    unanswered = set(range(users))

    def forward(batch: Batch) -> Tensor:
        batches.append(batch)
        return replica.forward(batch)

    def step() -> int:
        outputs = engine.step().outputs
        if failure := next((output.error for output in outputs if output.error), None):
            raise SetupError(f"{workload.title} failed: {failure}")
        unanswered.difference_update(output.id for output in outputs if output.tokens)
        return sum(len(output.tokens) for output in outputs)

    engine = Engine(spec, replica.runner.backend, forward)
    prompts = random_tokens(workload, users, spec.weights.architecture.vocab_size)
    take_profile = replica.runner.forward.profile
    take_profile(profile)

    began = time.perf_counter()
    for number, prompt in enumerate(prompts):
        engine.handle(Submit(number, prompt, Sampling(max_tokens=workload.output_len, temperature=0)))
    while unanswered:
        step()
    prefill.seconds, prefill.op_seconds = time.perf_counter() - began, take_profile(profile)

    prefill_steps, began = len(batches) - engine.in_flight, time.perf_counter()
    while not engine.idle:
        decode.tokens += step()
    decode.seconds, decode.op_seconds = time.perf_counter() - began, take_profile(False)
    prefill.batches, decode.batches = batches[:prefill_steps], batches[prefill_steps:]
    return Timing(prefill, decode)
