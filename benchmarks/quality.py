"""What quantizing costs: the error of prompt logprobs against float32 on English text, and the weights' bytes.

The text is Python's `pydoc_data.topics`, so the figures vary with Python's version.
"""

import dataclasses
import json
import math
import random
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

import click
from msgspec import Struct
from msgspec.structs import replace
from transformers import AutoTokenizer

from benchmarks.peers import GUIDE, find_gguf
from benchmarks.script import cores, log, model_flag, run_script
from shardline.bench.command import CommaList
from shardline.bench.local.fit import fit
from shardline.bench.report.table import Table
from shardline.bench.workloads import Workload
from shardline_cluster.model.calibration import calibrated_weights
from shardline_cluster.model.calibration_text import PIECE, CalibrationText
from shardline_cluster.model.resolve import resolve_model
from shardline_cluster.model.specs import local_node
from shardline_core.errors import SetupError
from shardline_core.messages import Sampling, Submit
from shardline_core.settings import ModelSettings, ServeSettings
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_workers.checkpoints.calibration.cache import CalibrationCache
from shardline_workers.engine.engine import Engine
from shardline_workers.rank.local import LocalReplica

PASSAGE_TOKENS = 500
PEER_TYPES = ("Q8_0", "Q4_0")


class Scored(Struct, frozen=True):
    name: str
    weight_bytes: int
    logprobs: list[float]  # of each passage's tokens after its first


def documentation() -> str:
    """Python's language reference, without its layout."""
    return " ".join(word for name in sorted(topics) for word in topics[name].split() if any(map(str.isalnum, word)))


def passages(model: str, tokens: int, length: int = PASSAGE_TOKENS) -> list[list[int]]:
    """From places spread evenly over the documentation."""
    tokenizer = AutoTokenizer.from_pretrained(resolve_model(ModelSettings(model=model)).tokenizer_folder)
    ids: list[int] = tokenizer.encode(documentation(), add_special_tokens=False, verbose=False)
    count = math.ceil(tokens / length)
    return [ids[index * (len(ids) // count) :][: tokens // count] for index in range(count)]


def other_passages(model: str, scored: Sequence[list[int]]) -> CalibrationText:
    """The rest of that text, without anything that is scored. Its sections repeat each other, so runs are compared."""
    tokenizer = AutoTokenizer.from_pretrained(resolve_model(ModelSettings(model=model)).tokenizer_folder)
    seen, pieces = " ".join(str(tokenizer.decode(each)) for each in scored), PIECE.findall(documentation())
    pieces = [each for each in pieces if not any(each[at : at + 60] in seen for at in range(0, len(each) - 60, 30))]
    random.Random(0).shuffle(pieces)
    return CalibrationText(tuple(pieces))


def score(
    name: str, settings: ModelSettings, texts: Sequence[list[int]], calibration: CalibrationText | None = None
) -> Scored:
    log.info("Scoring with %s", name)
    spec = fit(settings, model := resolve_model(settings), [Workload(1, max(map(len, texts)), 1)], local_node())
    if calibration:
        chosen, tokenizer = dataclasses.replace(model, weights=spec.weights), Tokenizer.load(model.tokenizer_folder, ())
        cache = CalibrationCache(None, ServeSettings().calibration_cache_gb)
        spec = replace(spec, weights=calibrated_weights(chosen, tokenizer, calibration, cache))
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
@click.option(
    "--calibrate",
    type=CommaList(click.Choice(["off", "auto", "similar"]), "text,..."),
    default="off",
    help="For each four-bit scheme. similar is other passages of the same documentation.",
)
@click.option("--kv-dtype", type=click.Choice(["auto", "int8"]), default="auto", help="Scores each scheme with it too.")
@click.option("--backend", default="auto", show_default=True)
@click.option("--tokens", type=click.IntRange(2, 50_000), default=2000, show_default=True)
@click.option("--passage-tokens", type=click.IntRange(2), default=PASSAGE_TOKENS, show_default=True)
@click.option("--peer-python", type=click.Path(True, dir_okay=False), help="A Python that has llama_cpp.")
@click.option("--gguf-dir", type=click.Path(path_type=Path), help="The folder of NAME-Q8_0.gguf and NAME-Q4_0.gguf.")
def quality(
    model: str,
    quantize: Sequence[str],
    calibrate: Sequence[str],
    kv_dtype: Literal["auto", "int8"],
    backend: str,
    tokens: int,
    passage_tokens: int,
    peer_python: str | None,
    gguf_dir: Path | None,
) -> None:
    if gguf_dir and not peer_python:
        raise click.UsageError("--gguf-dir needs --peer-python.")
    files = {kind: find_gguf(gguf_dir, model, kind) for kind in PEER_TYPES if peer_python}
    texts = passages(model, tokens, passage_tokens)
    results = []

    def add(name: str, settings: ModelSettings, calibration: CalibrationText | None = None) -> None:
        results.append(score(name, settings, texts, calibration))
        if kv_dtype != "auto":
            name += f" --kv-dtype {kv_dtype}"
            results.append(score(name, replace(settings, kv_dtype=kv_dtype), texts, calibration))

    add("float32", ModelSettings(model=model, dtype="float32", backend=backend))
    exact = results[0]
    for scheme in quantize:
        settings = ModelSettings(model=model, quantize=scheme, backend=backend)
        for text in calibrate if scheme.startswith(("int4", "auto")) else ["off"]:
            own = other_passages(model, texts) if text == "similar" else CalibrationText() if text == "auto" else None
            add(f"--quantize {scheme}" + f" --calibrate {text}" * bool(own), settings, own)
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
