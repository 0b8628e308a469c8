"""The speed of an int8 KV cache beside the default one, deep in a context, turn by turn."""

import contextlib
import random
import statistics
import time

import click

from benchmarks.script import machine, model_flag, rounds_flag, run_script
from shardline import LLM
from shardline.bench.command import CommaList
from shardline.bench.report.table import Table, number

KV_DTYPES = ("auto", "int8")
ANSWER_TOKENS = 16


def seconds(llm: LLM, prompts: list[list[int]], tokens: int = ANSWER_TOKENS) -> float:
    """Times the answers. Once the context is cached, every step has one token of each stream."""
    start = time.perf_counter()
    llm.generate(prompts, max_tokens=tokens, temperature=0, ignore_eos=True)
    return time.perf_counter() - start


def _row(scheme: str, what: str, turns: list[list[float]]) -> list[str]:
    ratios, speeds = [narrow / wide for wide, narrow in turns], map(statistics.median, zip(*turns, strict=True))
    ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return [scheme, what, *map(number, speeds), ratio]


@click.command(help=__doc__)
@model_flag
@rounds_flag
@click.option("--quantize", type=CommaList(click.STRING, "scheme,..."), default="none,int4-32", show_default=True)
@click.option("--depth", type=click.IntRange(16), default=4096, show_default=True, help="A multiple of 16.")
@click.option("--streams", type=CommaList(click.IntRange(1, 64), "N,..."), default="1,4", show_default=True)
def kv_dtype(model: str, rounds: int, quantize: tuple[str, ...], depth: int, streams: tuple[int, ...]) -> None:
    context, rows = random.Random(0).choices(range(100, 1000), k=depth), []
    settings = {"speculate": "off", "kv_cache_tokens": depth + 64 * max(streams)}
    for scheme in quantize:
        with contextlib.ExitStack() as stack:
            llms = [stack.enter_context(LLM(model, quantize=scheme, kv_dtype=each, **settings)) for each in KV_DTYPES]
            prefill = [len(context) / seconds(llm, [context], 1) for llm in llms]
            rows.append(_row(scheme, "prefill, once", [prefill]))
            for count in streams:
                prompts = [[*context, 100 + stream] for stream in range(count)]
                turns = [[count * ANSWER_TOKENS / seconds(llm, prompts) for llm in llms] for _ in range(rounds)]
                rows.append(_row(scheme, f"{count} stream(s)", turns))
    title = f"{model} at a depth of {depth:,} shared tokens, on {machine()}; medians of {rounds}"
    Table(title, ["scheme", "", *(f"{each}\ntok/s" for each in KV_DTYPES), "ratio"], rows).print()


if __name__ == "__main__":
    run_script(kv_dtype)
