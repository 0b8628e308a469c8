"""Scores three local tasks with lm-evaluation-harness, through Shardline and through transformers, in float32."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click

from benchmarks.script import log, model_flag, run_script, serve_args_flag
from benchmarks.servers import start_shardline
from shardline.bench.report.table import Table
from shardline.eval.choice import layout
from shardline.eval.questions import Question
from shardline_cluster.model.resolve import resolve_model
from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings

CONTEXT = 1024
PASSAGE_CHARACTERS = 1500
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_EVALUATE_OFFLINE": "1"}
TASKS: dict[str, dict[str, Any]] = {
    "choice": {"output_type": "multiple_choice", "doc_to_text": "prompt", "doc_to_choice": list("ABCD")},
    "text": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "generate": {
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
    },
}
METRICS = {"choice": "acc", "text": "word_perplexity", "generate": "exact_match"}


def documents(count: int) -> dict[str, list[dict[str, Any]]]:
    """Sums to choose and to write out, and the starts of some pages of Python's language reference."""
    draw, choice, generate = random.Random(0), [], []
    for _ in range(count):
        a, b = draw.sample(range(2, 30), 2)
        sums = [str(a + b + error) for error in draw.sample([0, *draw.sample([-3, -2, -1, 1, 2, 3], 3)], 4)]
        question = Question(f"What is {a} + {b}?", tuple(sums), sums.index(str(a + b)))
        row = {"question": question.text, "choices": sums, "answer": question.answer}
        choice.append(row | {"prompt": layout(question)})
        generate.append({"prompt": f"1 + 2 = 3\n10 + 5 = 15\n{a} + {b} =", "answer": f" {a + b}"})
    pages = [" ".join(topics[name].split())[:PASSAGE_CHARACTERS] for name in sorted(topics)]
    return {"choice": choice, "text": [{"text": page} for page in pages[: -(-count // 10)]], "generate": generate}


def write_tasks(folder: Path, count: int) -> None:
    for name, rows in documents(count).items():
        (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        task = {"task": f"local_{name}", "doc_to_target": "answer", "metric_list": [{"metric": METRICS[name]}]}
        (folder / f"{name}.yaml").write_text(json.dumps(task | source | TASKS[name]))


def run_harness(python: str, folder: Path, kind: str, arguments: str) -> dict[str, tuple[float, list[Any]]]:
    """Each task's score, and every answer that the model gave in it."""
    log.info("Scoring through %s", kind)
    command = [python, "-m", "lm_eval", "--model", kind, "--model_args", arguments, "--device", "cpu"]
    command += ["--tasks", *(str(folder / f"{name}.yaml") for name in TASKS), "--batch_size", "4"]
    command += ["--log_samples", "--output_path", str(out := folder / kind)]
    environment = os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(folder / "cache")}
    result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SetupError("\n".join(["The harness failed. Its last lines were:", *result.stderr.splitlines()[-10:]]))
    scores, found = json.loads(next(out.rglob("results_*.json")).read_text())["results"], {}
    for name in TASKS:
        samples = map(json.loads, next(out.rglob(f"samples_local_{name}_*.jsonl")).read_text().splitlines())
        answers = [
            each for sample in sorted(samples, key=lambda row: row["doc_id"]) for each in sample["filtered_resps"]
        ]
        found[name] = (scores[f"local_{name}"][f"{METRICS[name]},none"], answers)
    return found


def agreement(name: str, ours: list[Any], theirs: list[Any]) -> str:
    pairs = list(zip(ours, theirs, strict=True))
    if name == "generate":
        return f"{sum(a == b for a, b in pairs)} of {len(pairs)} replies are the same"
    gaps = [abs(float(a[0]) - float(b[0]) if isinstance(a, list) else float(a) - float(b)) for a, b in pairs]
    return f"{len(pairs)} log-likelihoods differ by at most {max(gaps):.5f}"


@click.command(help=__doc__)
@model_flag
@serve_args_flag
@click.option(
    "--harness-python", required=True, type=click.Path(True, dir_okay=False), help="One with lm-eval[api,hf]."
)
@click.option("--questions", type=click.IntRange(1, 10_000), default=40, show_default=True)
def harness(model: str, serve_args: list[str], harness_python: str, questions: int) -> None:
    resolved, python = resolve_model(ModelSettings(model=model)), str(Path(harness_python).absolute())
    files = resolved.tokenizer_folder
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name), questions)
        with start_shardline(model, ["--dtype", "float32", "--served-model-name", "served", *serve_args]) as server:
            remote = f"base_url={server.url}/v1/completions,model=served,tokenizer_backend=huggingface"
            ours = run_harness(python, folder, "local-completions", f"{remote},tokenizer={files},max_length={CONTEXT}")
            command = [str(Path(sys.executable).with_name("shardline")), "eval", str(folder / "choice.jsonl")]
            own = json.loads(subprocess.check_output([*command, "--url", server.url, "--json"]))
        theirs = run_harness(python, folder, "hf", f"pretrained={files},dtype=float32,max_length={CONTEXT}")

    rows = [
        [name, METRICS[name], f"{score:.5f}", f"{theirs[name][0]:.5f}", agreement(name, answers, theirs[name][1])]
        for name, (score, answers) in ours.items()
    ]
    rows.append(["shardline eval on choice", "accuracy", f"{own['accuracy']:.5f}"])
    Table(model, ["task", "metric", "Shardline", "transformers", ""], rows).print()


if __name__ == "__main__":
    run_script(harness)
