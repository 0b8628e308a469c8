"""`shardline bench --url`."""

import logging
import secrets
from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import uvloop

from shardline.bench.drafts import Drafts, draft_tables
from shardline.bench.prompts import Line, Prompt, random_prompts, read_prompts
from shardline.bench.remote.endpoint import Endpoint
from shardline.bench.remote.results import ServerResult, panels, summarize, table
from shardline.bench.remote.traffic import Run, send
from shardline.bench.report.outputs import Outputs
from shardline.bench.settings import RemoteSettings, RunSettings
from shardline.bench.workloads import Workload
from shardline_core.errors import SetupError

log = logging.getLogger("shardline")

REQUESTS_AT_A_RATE = 32
REASONS_SHOWN = 3


def bench_server(settings: RemoteSettings, model: str | None, workloads: Sequence[Workload], run: RunSettings) -> int:
    """Measures each workload, and returns the exit status, which is 1 if any request failed."""
    endpoint = Endpoint(settings.url, model, settings.api_key, settings.timeout)
    if settings.requests and settings.requests < (users := max(workload.users or 1 for workload in workloads)):
        raise SetupError(f"--requests {settings.requests} cannot keep {users} users busy. Use at least {users}.")
    lines = read_prompts(Path(settings.prompts)) if settings.prompts else []
    outputs, drafts = Outputs(run, ServerResult), list[Drafts]()

    async def measure() -> None:
        async with endpoint:
            await warm_up(endpoint, settings, workloads[0])
            for workload in workloads:
                log.info("Measuring %s", workload.title)
                # A file's prompts come again in each run, and only a salt can hide them from the cache.
                salts = [secrets.token_hex(8) if lines else "" for _ in range(run.runs)]
                runs = [await send(endpoint, workload, _prompts(settings, workload, lines), salt) for salt in salts]
                log_problems(runs)
                outputs.add(result := summarize(run.label, endpoint, workload, runs))
                drafts.append(Drafts.of(workload, result.output_tokens, (each for r in runs for each in r.completed)))

    uvloop.run(measure())
    results = outputs.results
    outputs.show([table(results), *draft_tables(drafts)], panels(results), {"results": results, "drafts": drafts})
    if errors := sum(result.errors for result in results):
        log.error("%d request(s) failed", errors)
    return 1 if errors else 0


async def warm_up(endpoint: Endpoint, settings: RemoteSettings, workload: Workload) -> None:
    text = settings.prompt_format == "text" or bool(settings.prompts)
    reply = await endpoint.complete(random_prompts(workload.shortened(), 1, settings.vocab_size, text)[0])
    if reply.outcome == "error":
        raise SetupError(f"The warm-up request to {endpoint.url} failed: {reply.reason}")


def _prompts(settings: RemoteSettings, workload: Workload, lines: Sequence[Line]) -> list[Prompt]:
    if lines:
        chosen = islice(cycle(lines), settings.requests or max(len(lines), workload.users or 1))
        return [Prompt(line.prompt, line.max_tokens or workload.output_len) for line in chosen]
    count = settings.requests or workload.users or REQUESTS_AT_A_RATE
    return random_prompts(workload, count, settings.vocab_size, settings.prompt_format == "text")


def log_problems(runs: Sequence[Run]) -> None:
    if not all(run.evenly_streamed for run in runs):
        log.warning("The server sent fewer chunks than tokens, so the figures per user and per token are approximate")
    for outcome, word in (("refused", "refused"), ("error", "failed")):
        reasons = Counter(reply.reason for run in runs for reply in run.replies if reply.outcome == outcome)
        for reason, count in reasons.most_common(REASONS_SHOWN):
            log.warning("%d request(s) %s: %s", count, word, reason)
