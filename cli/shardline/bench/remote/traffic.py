"""Sends one run's requests, and computes throughput and latency from the replies."""

import asyncio
import random
import time
from collections.abc import Sequence
from itertools import accumulate, pairwise

from msgspec import Struct

from shardline.bench.prompts import Prompt
from shardline.bench.remote.endpoint import Endpoint, Reply
from shardline.bench.summary import mean
from shardline.bench.workloads import Workload


class Run(Struct, frozen=True):
    """The replies of one run. Speeds are in tokens a second, and count only completed requests."""

    replies: list[Reply]

    @property
    def completed(self) -> list[Reply]:
        return [reply for reply in self.replies if reply.outcome == "completed"]

    @property
    def prefill(self) -> float | None:
        """Prefill speed per user, including time in the server's queue."""
        return mean(reply.prompt_tokens / (reply.arrivals[0] - reply.sent) for reply in self.completed)

    @property
    def decode(self) -> float | None:
        """Decode speed per user, after the first token."""
        spans = [(reply.output_tokens - 1, reply.arrivals[-1] - reply.arrivals[0]) for reply in self.completed]
        seconds_per_token = mean(seconds / tokens for tokens, seconds in spans if tokens and seconds)
        return 1 / seconds_per_token if seconds_per_token else None

    @property
    def total(self) -> float | None:
        """Output throughput of all users over the whole run, prefill included."""
        seconds = max(reply.ended for reply in self.replies) - min(reply.sent for reply in self.replies)
        return sum(reply.output_tokens for reply in self.completed) / seconds or None

    @property
    def evenly_streamed(self) -> bool:
        """Whether nearly every token came in its own chunk, so that inter-token latencies are exact."""
        completed = self.completed
        return sum(len(reply.arrivals) for reply in completed) >= 0.95 * sum(reply.output_tokens for reply in completed)

    @property
    def first_token_waits(self) -> list[float]:
        return [reply.arrivals[0] - reply.sent for reply in self.completed]

    @property
    def token_gaps(self) -> list[float]:
        return [later - earlier for reply in self.completed for earlier, later in pairwise(reply.arrivals)]


def arrival_times(count: int, rate: float) -> list[float]:
    """Poisson arrivals, stretched to have exactly this mean rate. Every run meets the same bursts."""
    draw = random.Random(0).expovariate
    times = list(accumulate((draw(1) for _ in range(count - 1)), initial=0.0))
    return [each * (count - 1) / rate / (times[-1] or 1) for each in times]


async def send(endpoint: Endpoint, workload: Workload, prompts: Sequence[Prompt], cache_salt: str = "") -> Run:
    """Sends the prompts in a closed loop for each user, or in an open loop at the workload's rate."""
    replies: list[Reply] = []

    async def ask(prompt: Prompt) -> None:
        replies.append(await endpoint.complete(prompt, cache_salt))

    async def user() -> None:
        for prompt in unsent:
            await ask(prompt)

    unsent = iter(prompts)
    async with asyncio.TaskGroup() as tasks:
        if workload.rate:
            began = time.perf_counter()
            for prompt, due in zip(prompts, arrival_times(len(prompts), workload.rate), strict=True):
                await asyncio.sleep(max(0, began + due - time.perf_counter()))
                tasks.create_task(ask(prompt))
        else:
            for _ in range(workload.users or 1):
                tasks.create_task(user())
    return Run(replies)
