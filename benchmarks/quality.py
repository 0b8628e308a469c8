"""What quantizing costs: the error of prompt logprobs against float32 on English text, and the weights' bytes.

The text is Python's `pydoc_data.topics`, so the figures vary with Python's version.
"""

import json
import math
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import click
from msgspec import Struct
from transformers import AutoTokenizer

from benchmarks.peer import GUIDE, find_gguf
from benchmarks.script import cores, log, model_flag, run_script
from shardline.bench.command import CommaList
from shardline.bench.local.fit import fit
from shardline.bench.report.table import Table
from shardline.bench.workloads import Workload
from shardline_cluster.model.resolve import resolve_model
from shardline_cluster.model.specs import local_node
from shardline_core.errors import SetupError
from shardline_core.messages import Sampling, Submit
from shardline_core.settings import ModelSettings
from shardline_workers.engine.engine import Engine
from shardline_workers.rank.local import LocalReplica

PASSAGE_TOKENS = 500
PEER_TYPES = ("Q8_0", "Q4_0")


class Scored(Struct, frozen=True):
    name: str
    weight_bytes: int
    logprobs: list[float]  # of each passage's tokens after its first


def passages(model: str, tokens: int) -> list[list[int]]:
    """From places spread evenly over Python's language reference, without its layout."""
    tokenizer = AutoTokenizer.from_pretrained(resolve_model(ModelSettings(model=model)).tokenizer_folder)
    text = " ".join(word for name in sorted(topics) for word in topics[name].split() if any(map(str.isalnum, word)))
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    count = math.ceil(tokens / PASSAGE_TOKENS)
    return [ids[index * (len(ids) // count) :][: tokens // count] for index in range(count)]


def score(name: str, settings: ModelSettings, texts: Sequence[list[int]]) -> Scored:
    log.info("Scoring with %s", name)
    spec = fit(settings, resolve_model(settings), [Workload(1, max(map(len, texts)), 1)], local_node())
    logprobs = []
    with LocalReplica(spec) as replica:
        engine = Engine(spec, replica)
        for number, tokens in enumerate(texts):
            engine.handle(Submit(number, tokens, Sampling(max_tokens=0, logprobs=0, score_prompt=True)))
            while not engine.idle:
                logprobs += [each.chosen for output in engine.step().outputs for each in output.prompt_logprobs]
        return Scored(name, replica.weight_bytes, logprobs)


def score_with_peer(name: str, python: str, gguf: Path, texts: Sequence[list[int]]) -> Scored:
    log.info("Scoring with %s", name)
    command = [python, str(Path(__file__).with_name("peer_logprobs.py")), str(gguf), str(cores())]
    result = subprocess.run(command, input=json.dumps(texts), capture_output=True, text=True, check=False)
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise SetupError(f"{python} could not score with llama_cpp: {reason}. {GUIDE}")
    return Scored(name, gguf.stat().st_size, json.loads(result.stdout))


@click.command(help=__doc__)
@model_flag
@click.option("--quantize", type=CommaList(click.STRING, "scheme,..."), default="none,int8,int4-32", show_default=True)
@click.option("--backend", default="auto", show_default=True)
@click.option("--tokens", type=click.IntRange(2, 50_000), default=2000, show_default=True)
@click.option("--peer-python", type=click.Path(True, dir_okay=False), help="A Python that has llama_cpp.")
@click.option("--gguf-dir", type=click.Path(path_type=Path), help="The folder of NAME-Q8_0.gguf and NAME-Q4_0.gguf.")
def quality(
    model: str, quantize: Sequence[str], backend: str, tokens: int, peer_python: str | None, gguf_dir: Path | None
) -> None:
    if gguf_dir and not peer_python:
        raise click.UsageError("--gguf-dir needs --peer-python.")
    files = {kind: find_gguf(gguf_dir, model, kind) for kind in PEER_TYPES if peer_python}
    texts = passages(model, tokens)
    exact = score("float32", ModelSettings(model=model, dtype="float32", backend=backend), texts)
    results = [exact]
    for scheme in quantize:
        settings = ModelSettings(model=model, quantize=scheme, backend=backend)
        results.append(score(f"--quantize {scheme}", settings, texts))
    if peer_python:
        results += [score_with_peer(f"llama.cpp {kind}", peer_python, gguf, texts) for kind, gguf in files.items()]

    rows = []
    for result in results:
        error = statistics.fmean(abs(a - b) for a, b in zip(result.logprobs, exact.logprobs, strict=True))
        perplexity = math.exp(-statistics.fmean(result.logprobs))
        rows.append([result.name, f"{result.weight_bytes / 1e6:,.1f}", f"{error:.4f}", f"{perplexity:.2f}"])
    title = f"{model} on {len(exact.logprobs):,} tokens of Python's documentation"
    Table(title, ["", "weights MB", "mean absolute error", "perplexity"], rows).print()


if __name__ == "__main__":
    run_script(quality)
