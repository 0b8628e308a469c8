"""The flags of `shardline bench`, and the choice between its two modes."""

from collections.abc import Iterable
from typing import Any

import click
from click.core import ParameterSource
from msgspec import Struct

from shardline.bench.settings import CapacitySettings, RemoteSettings, RunSettings
from shardline.bench.workloads import SWEEPS, WORKLOADS, Workload, combine
from shardline.inputs.flags import FiniteRange, flags_of
from shardline_core.settings import DEFAULT_MODEL, ModelSettings

SHAPE_FLAGS = ("batch_size", "rate", "input_len", "output_len", "shared_len")
MAX_LENGTH = 1 << 24


class CommaList(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, item: Any, name: str = "n,...") -> None:
        self._item = item
        self.name = name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        parts = [part.strip() for part in value.split(",")]
        if any(len(part) > 1 and part.isdecimal() and part.startswith("0") for part in parts):
            self.fail(f"{value} is a list, in which commas part the values. Write 1024, not 1,024.", param, ctx)
        return tuple(dict.fromkeys(self._item.convert(part, param, ctx) for part in parts))


def names(choices: Iterable[str]) -> CommaList:
    return CommaList(click.Choice(list(choices), case_sensitive=False), "name,...")


def counts(least: int, most: int) -> CommaList:
    return CommaList(click.IntRange(least, most))


@click.command()
@click.argument("model", required=False)
@click.option("--model", "model_flag", help="MODEL, as a flag.")
@click.option("--workload", type=names(WORKLOADS), help=f"{', '.join(each.title for each in WORKLOADS.values())}.")
@click.option("--sweep", type=names(SWEEPS), help="prefill (by prompt length), decode (256 tokens) or depth.")
@click.option("--batch-size", "--concurrency", "batch_size", type=counts(1, 4096), help="Users at once.  [default: 1]")
@click.option("--rate", type=CommaList(FiniteRange(1e-3, 1e6)), help="Poisson arrivals a second. Needs --url.")
@click.option("--input-len", type=counts(1, MAX_LENGTH), help="Each prompt's own tokens.  [default: 128]")
@click.option("--output-len", type=counts(1, MAX_LENGTH), help="Tokens in each answer.  [default: 128]")
@click.option("--shared-len", "--shared-prefix", "shared_len", type=counts(0, MAX_LENGTH), help="A common prefix.")
@click.option("--profile", is_flag=True, help="Give the time by op too. Not with --url.")
@flags_of(RunSettings)
@flags_of(RemoteSettings)
@flags_of(CapacitySettings)
@flags_of(ModelSettings)
def bench(model: str | None, model_flag: str | None, **flags: Any) -> int:
    """Measure the speed of MODEL with no server, or of the server at --url.

    Every combination of the listed sizes is measured. The flags from --api-key to --max-users need --url, and those
    after them are for MODEL.
    """
    if model and model_flag:
        raise click.UsageError("Give MODEL or --model, and not both.")
    model = model or model_flag
    run = RunSettings(**_pick(RunSettings, flags))
    if not flags["find_capacity"]:
        _refuse(_pick(CapacitySettings, flags), "needs --find-capacity")
    if _typed(["url"]):
        _refuse([*_pick(ModelSettings, flags), "profile"], "has no effect on the server at --url")
        remote = RemoteSettings(**_pick(RemoteSettings, flags))
        if flags["find_capacity"]:
            chosen = ["batch_size", "rate", "workload", "sweep", "requests"]
            _refuse(chosen, "cannot go with --find-capacity, which chooses the load. See --max-users and --runs")
            from shardline.bench.capacity import find_capacity

            limits = CapacitySettings(**_pick(CapacitySettings, flags))
            return find_capacity(remote, model, _workloads(flags), run, limits)
        from shardline.bench.remote.run import bench_server

        return bench_server(remote, model, _workloads(flags), run)

    _refuse([*_pick(RemoteSettings, flags), "rate", "find_capacity"], "needs --url")
    workloads = _workloads(flags)
    from shardline.bench.local.run import bench_model

    settings = ModelSettings(model=model or DEFAULT_MODEL, **_pick(ModelSettings, flags))
    bench_model(settings, workloads, run, flags["profile"])
    return 0


def _workloads(flags: dict[str, Any]) -> list[Workload]:
    named = [WORKLOADS[name] for name in flags["workload"] or ()]
    named += [workload for name in flags["sweep"] or () for workload in SWEEPS[name]]
    if named:
        _refuse([*SHAPE_FLAGS, "prompts"], "cannot go with --workload or --sweep, which set their own sizes")
        return named
    if flags["prompts"]:
        _refuse(["input_len", "shared_len", "prompt_format", "vocab_size"], "is for random prompts, not --prompts")
    return combine(
        users=flags["batch_size"] or (() if flags["rate"] else (1,)),
        rates=flags["rate"] or (),
        input_lens=(None,) if flags["prompts"] else flags["input_len"] or (128,),
        output_lens=flags["output_len"] or (128,),
        shared_lens=flags["shared_len"] or (0,),
    )


def _pick(settings: type[Struct], flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in settings.__struct_fields__ if name in flags}


def _typed(flags: Iterable[str]) -> list[str]:
    source = click.get_current_context().get_parameter_source
    return [name for name in flags if source(name) is ParameterSource.COMMANDLINE]


def _refuse(flags: Iterable[str], reason: str) -> None:
    if typed := _typed(flags):
        raise click.UsageError(f"--{typed[0].replace('_', '-')} {reason}.")
