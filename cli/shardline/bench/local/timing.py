"""Runs a workload through the engine, and times its prefill and its decode."""

import time

from msgspec import Struct
from torch import Tensor

from shardline.bench.prompts import random_tokens
from shardline.bench.workloads import Workload
from shardline_core.errors import SetupError
from shardline_core.messages import Sampling, Submit
from shardline_kernels.ops import Batch
from shardline_kernels.sampling import Sampler
from shardline_workers.engine.engine import Engine
from shardline_workers.engine.pooler import Pooler
from shardline_workers.rank.local import LocalReplica
from shardline_workers.vision.encoder import ImageEncoder


class Phase(Struct):
    tokens: int = 0
    seconds: float = 0.0
    accepted: int = 0  # draft tokens
    rejected: int = 0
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


class BatchLog:
    """Implements `ModelRunner` by passing each batch to a replica, and keeps the batches for the roofline."""

    def __init__(self, replica: LocalReplica) -> None:
        self._replica = replica
        self.batches: list[Batch] = []

    def sampler(self) -> Sampler:
        return self._replica.sampler()

    def image_encoder(self) -> ImageEncoder:
        return self._replica.image_encoder()

    def pooler(self) -> Pooler:
        return self._replica.pooler()

    def feed(self, batch: Batch) -> None:
        self.batches.append(batch)
        self._replica.feed(batch)

    def await_stages(self) -> float:
        return self._replica.await_stages()

    def forward(self, batch: Batch) -> Tensor:
        self.batches += [] if batch.draft or self._replica.spec.weights.pp > 1 else [batch]
        return self._replica.forward(batch)


def time_workload(replica: LocalReplica, workload: Workload, profile: bool = False) -> Timing:
    """Times one run of a workload on a new engine, so that the prefix cache starts empty."""
    users, spec = workload.users or 1, replica.spec
    prefill, decode = Phase(tokens=users * workload.prompt_len), Phase()
    runner = BatchLog(replica)
    unanswered = set(range(users))

    def step() -> int:
        outputs = engine.step().outputs
        if failure := next((output.error for output in outputs if output.error), None):
            raise SetupError(f"{workload.title} failed: {failure}")
        decode.accepted += sum(output.accepted for output in outputs)
        decode.rejected += sum(output.rejected for output in outputs)
        unanswered.difference_update(output.id for output in outputs if output.tokens)
        return sum(len(output.tokens) for output in outputs)

    engine = Engine(spec, runner)
    prompts = random_tokens(workload, users, spec.weights.architecture.vocab_size)
    take_profile = replica.runners[0].forward.profile
    take_profile(profile)

    began = time.perf_counter()
    for number, prompt in enumerate(prompts):
        engine.handle(Submit(number, prompt, Sampling(max_tokens=workload.output_len, temperature=0)))
    while unanswered:
        step()
    prefill.seconds, prefill.op_seconds = time.perf_counter() - began, take_profile(profile)

    prefill_steps, began = len(runner.batches) - engine.in_flight, time.perf_counter()
    while not engine.idle:
        decode.tokens += step()
    decode.seconds, decode.op_seconds = time.perf_counter() - began, take_profile(False)
    prefill.batches, decode.batches = runner.batches[:prefill_steps], runner.batches[prefill_steps:]
    return Timing(prefill, decode)
