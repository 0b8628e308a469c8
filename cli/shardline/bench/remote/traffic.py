"""Sends a run's requests, and works its speeds out from the replies."""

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
    """Speeds are in tokens a second. Only completed requests count toward speeds and waits."""

    replies: list[Reply]

    @property
    def completed(self) -> list[Reply]:
        return [reply for reply in self.replies if reply.outcome == "completed"]

    @property
    def prefill(self) -> float | None:
        """For one user, so it includes the wait in the server's queue."""
        return mean(reply.prompt_tokens / (reply.arrivals[0] - reply.sent) for reply in self.completed)

    @property
    def decode(self) -> float | None:
        """For one user, after the first token."""
        spans = [(reply.output_tokens - 1, reply.arrivals[-1] - reply.arrivals[0]) for reply in self.completed]
        seconds_per_token = mean(seconds / tokens for tokens, seconds in spans if tokens and seconds)
        return 1 / seconds_per_token if seconds_per_token else None

    @property
    def total(self) -> float | None:
        """Every user's output over the whole run, prefill included."""
        seconds = max(reply.ended for reply in self.replies) - min(reply.sent for reply in self.replies)
        return sum(reply.output_tokens for reply in self.completed) / seconds or None

    @property
    def evenly_streamed(self) -> bool:
        """Whether nearly every token had a chunk. One with no text may have none, and its time is then unknown."""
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
    """Each user sends its next request when its last one ends. At a rate, no request waits for another."""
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
