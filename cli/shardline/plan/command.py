"""The flags of `shardline plan`."""

from typing import Any

import click

from shardline.bench.command import CommaList, bench, counts
from shardline.inputs.flags import flags_of
from shardline.plan.settings import PlanSettings
from shardline_core.settings import ModelSettings

SERVE_FLAGS = {
    "revision",
    "hf_overrides",
    "model_impl",
    "dtype",
    "kv_dtype",
    "max_running",
    "step_tokens",
    "gpu_memory_utilization",
}


@click.command()
@click.argument("model")
@flags_of(PlanSettings)
@click.option("--tp", "--tensor-parallel-size", "tp", type=counts(1, 64), help="Only these TP sizes.")
@click.option("--pp", "--pipeline-parallel-size", "pp", type=counts(1, 64), help="Only these numbers of stages.")
@click.option("--quantize", type=CommaList(click.STRING, "scheme,..."), help="Only these schemes.")
def plan(
    model: str, tp: tuple[int, ...] | None, pp: tuple[int, ...] | None, quantize: tuple[str, ...] | None, **flags: Any
) -> None:
    """Say whether and how MODEL would serve. With --gpu, estimate which TP, PP and schemes fit, and their users.

    MODEL is a hub id, a folder or a config.json. No weights are read, and no GPU is needed.
    """
    from shardline.plan.run import run_plan

    serving = ModelSettings(model=model, **{name: flags.pop(name) for name in SERVE_FLAGS})
    run_plan(serving, PlanSettings(**flags), tp or (), pp or (), quantize or ())


plan.params += [flag for flag in bench.params if flag.name in SERVE_FLAGS]
