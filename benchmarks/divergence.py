"""How much of a scheme's true KL from float32 `shardline eval` finds from the top logprobs alone."""

import statistics
from collections.abc import Sequence

import click
import torch
from torch import Tensor

from benchmarks.quality import passages
from benchmarks.script import model_flag, run_script
from shardline.bench.command import CommaList
from shardline.bench.local.fit import fit
from shardline.bench.report.table import Table
from shardline.bench.workloads import Workload
from shardline.eval.estimates import least_divergence
from shardline_cluster.model.resolve import resolve_model
from shardline_cluster.model.specs import local_node
from shardline_core.messages import Sampling, Submit
from shardline_core.settings import ModelSettings
from shardline_kernels.ops import Batch
from shardline_workers.engine.engine import Engine
from shardline_workers.rank.local import LocalReplica

LISTED = (5, 20)


def all_logprobs(settings: ModelSettings, texts: Sequence[list[int]]) -> Tensor:
    """[positions, vocabulary]."""
    spec = fit(settings, resolve_model(settings), [Workload(1, max(map(len, texts)), 1)], local_node())
    rows = []

    class Recording(LocalReplica):
        def forward(self, batch: Batch) -> Tensor:
            rows.append((logits := super().forward(batch)).log_softmax(-1))
            return logits

    with Recording(spec) as replica:
        engine = Engine(spec, replica)
        for number, tokens in enumerate(texts):
            engine.handle(Submit(number, tokens, Sampling(max_tokens=0, logprobs=0, score_prompt=True)))
            while not engine.idle:
                engine.step()
    return torch.cat(rows)


def tops(logprobs: Tensor, count: int) -> list[dict[str, float]]:
    values, tokens = (each.tolist() for each in logprobs.topk(count))
    return [dict(zip(map(str, names), row, strict=True)) for names, row in zip(tokens, values, strict=True)]


@click.command(help=__doc__)
@model_flag
@click.option("--quantize", type=CommaList(click.STRING, "scheme,..."), default="int8,int4-32", show_default=True)
@click.option("--tokens", type=click.IntRange(2, 10_000), default=1000, show_default=True)
def divergence(model: str, quantize: Sequence[str], tokens: int) -> None:
    texts, rows = passages(model, tokens), []
    exact = all_logprobs(ModelSettings(model=model, dtype="float32"), texts)
    for scheme in quantize:
        rounded = all_logprobs(ModelSettings(model=model, quantize=scheme), texts)
        true = float((exact.exp() * (exact - rounded)).sum(-1).mean())
        found = [statistics.fmean(map(least_divergence, tops(exact, n), tops(rounded, n))) for n in LISTED]
        rows.append([scheme, f"{true:.5f}", *(f"{each:.5f} ({each / true:.0%})" for each in found)])
    title = f"{model}, at {len(exact):,} positions of Python's documentation"
    Table(title, ["scheme", "true KL", *(f"from the top {count}" for count in LISTED)], rows).print()


if __name__ == "__main__":
    run_script(divergence)
