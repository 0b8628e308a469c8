"""What speculation gains or loses through HTTP, beside --speculate off, and whether it changes any reply."""

import asyncio
import contextlib
import inspect
import secrets
import textwrap
import time
from pydoc_data.topics import topics
from statistics import median
from typing import NamedTuple

import aiohttp
import click
import msgspec
import uvloop

from benchmarks.script import machine, model_flag, rounds_flag, run_script, serve_args_flag
from benchmarks.servers import start_shardline
from shardline.bench.report.table import Table, number

PASSAGE = " ".join(topics["exceptions"].split()[3:150])
CODE = inspect.getsource(textwrap.indent)
SUBJECTS = ["a lighthouse keeper", "why the sky is blue", "how bread rises", "the fall of Rome"]
FORMS = ["Write a short story about {}.", "Explain {} to a child.", "Write a letter about {}.", "Write an essay on {}."]
FRESH = [form.format(subject) for subject in SUBJECTS for form in FORMS]


class Task(NamedTuple):
    prompts: list[str]
    together: bool = False
    temperature: float = 0.0


TASKS = {
    "copy": Task([f"Repeat this text exactly, word for word:\n\n{PASSAGE}"]),
    "edit": Task([f"```python\n{CODE}```\nRewrite this code with `prefix` renamed to `margin`. Change nothing else."]),
    "chat": Task(FRESH[::7]),
    "chat-0.7": Task(FRESH[::7], temperature=0.7),
    "16-users": Task(FRESH, together=True),
}


class Reply(NamedTuple):
    text: str
    tokens: int
    accepted: int
    rejected: int
    first: float  # when its first token came, and its last
    last: float


async def ask(session: aiohttp.ClientSession, prompt: str, temperature: float, max_tokens: int) -> Reply:
    """Streams one reply. It has a new cache salt, so that no earlier reply can be its draft."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": temperature}
    body |= {"seed": 1, "cache_salt": secrets.token_hex(8), "stream": True, "stream_options": {"include_usage": True}}
    pieces, arrivals = [], []
    async with session.post("/v1/chat/completions", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = msgspec.json.decode(line[6:])
                if text := "".join(choice["delta"].get("content") or "" for choice in chunk["choices"]):
                    pieces.append(text)
                    arrivals.append(time.perf_counter())
    details = chunk["usage"].get("completion_tokens_details", {})  # llama-server has none
    drafts = details.get("accepted_prediction_tokens", 0), details.get("rejected_prediction_tokens", 0)
    return Reply("".join(pieces), chunk["usage"]["completion_tokens"], *drafts, arrivals[0], arrivals[-1])


async def run(url: str, task: Task, max_tokens: int) -> tuple[float, list[Reply]]:
    """Returns the tokens a second after the first ones, and the replies."""
    async with aiohttp.ClientSession(url, raise_for_status=True, timeout=aiohttp.ClientTimeout()) as session:
        asks = [ask(session, prompt, task.temperature, max_tokens) for prompt in task.prompts]
        replies = await asyncio.gather(*asks) if task.together else [await each for each in asks]
    whole = max(each.last for each in replies) - min(each.first for each in replies)
    seconds = whole if task.together else sum(each.last - each.first for each in replies)
    return sum(each.tokens - 1 for each in replies) / seconds, replies


@click.command(help=__doc__)
@model_flag
@serve_args_flag
@rounds_flag
@click.option("--speculate", "modes", multiple=True, default=["auto"], show_default=True, help="May be repeated.")
@click.option("--task", "tasks", type=click.Choice(list(TASKS)), multiple=True, default=list(TASKS))
@click.option("--max-tokens", type=click.IntRange(2), default=160, show_default=True)
def speculation(
    model: str, serve_args: list[str], rounds: int, modes: tuple[str, ...], tasks: tuple[str, ...], max_tokens: int
) -> None:
    rows = []
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(start_shardline(model, [*serve_args, "--speculate", m])) for m in ("off", *modes)
        ]
        for name in tasks:
            runs = [[uvloop.run(run(each.url, TASKS[name], max_tokens)) for each in servers] for _ in range(rounds)]
            texts = [reply.text for reply in runs[0][0][1]]
            for index, mode in enumerate(modes, 1):
                replies = [reply for each in runs for reply in each[index][1]]
                accepted = sum(reply.accepted for reply in replies)
                drafted = accepted + sum(reply.rejected for reply in replies)
                speeds = [number(median(each[side][0] for each in runs)) for side in (0, index)]
                gains = [each[index][0] / each[0][0] for each in runs]
                gain = f"{median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})"
                same = "the same" if [reply.text for reply in replies] == texts * rounds else "DIFFERENT"
                rows.append([name, mode, *speeds, gain, f"{accepted} of {drafted}", same])
    columns = ["task", "--speculate", "off, tok/s", "on, tok/s", "ratio", "drafts accepted", "replies"]
    Table(f"{model} {' '.join(serve_args)} on {machine()}", columns, rows).print()


if __name__ == "__main__":
    run_script(speculation)
