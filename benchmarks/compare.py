"""Shardline against llama-server, through HTTP, on the same cores, in alternating runs."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from msgspec import Struct

from benchmarks.peer import Setting, candidates, find_gguf, find_server, start_peer
from benchmarks.scores import COLUMNS, Column, Sample, Scores
from benchmarks.script import log, machine, model_flag, rounds_flag, run_script, serve_args_flag, split_flags
from benchmarks.servers import Server, start_shardline
from shardline.bench.command import names
from shardline.bench.report.plot import check_plot_path
from shardline.bench.report.sheet import Sheet, timestamp
from shardline.bench.workloads import WORKLOADS, Workload
from shardline_core.errors import SetupError

CONTENDER = 0.8  # a peer setting below this share of the best one, in each of a workload's columns, is not run again


class Row(Struct, frozen=True):
    serve_flags: tuple[str, ...]
    file_type: str
    same_file: bool = False  # whether Shardline serves the peer's file, in place of the model


ROWS = {
    "int4-32": Row(("--quantize", "int4-32"), "Q4_0"),
    "int8": Row(("--quantize", "int8"), "Q8_0"),
    "bfloat16": Row(("--dtype", "bfloat16"), "BF16"),
    "gguf": Row((), "Q4_K_M", same_file=True),
}


class Options(Struct, frozen=True, kw_only=True):
    model: str
    llama_bin: Path | None
    gguf_dir: Path | None
    rows: Sequence[str]
    workloads: Sequence[str]
    rounds: int
    serve_args: list[str]
    peer_args: list[str]
    exhaustive: bool
    label: str | None


path = click.Path(path_type=Path)


@click.command()
@model_flag
@click.option("--llama-bin", type=path, help="The folder of llama-server.  [default: found on PATH]")
@click.option("--gguf-dir", type=path, help="The folder of NAME-Q4_0.gguf, and of the other rows' types.")
@click.option("--rows", type=names(ROWS), default="int4-32,int8,bfloat16", show_default=True)
@click.option("--workloads", type=names(WORKLOADS), default=",".join(WORKLOADS), show_default=True)
@rounds_flag
@serve_args_flag
@click.option("--peer-args", default="", callback=split_flags, help="More flags for llama-server.")
@click.option("--exhaustive", is_flag=True, help="Try more of the peer's settings, and all of them in every round.")
@click.option("--label", help="Sets these rows apart in the CSV file.  [default: --serve-args]")
@click.option("--csv", type=path, default="build/bench/compare.csv", show_default=True, help="Appended to.")
@click.option("--plot", type=path, help="[default: beside the CSV file]")
@click.option("--redraw", is_flag=True, help="Measure nothing; make the table and the plot from the CSV file.")
def compare(csv: Path, plot: Path | None, redraw: bool, **flags: Any) -> None:
    """Compare Shardline's default settings with llama-server's best for each workload."""
    check_plot_path(plot := plot or csv.with_suffix(".png"))
    if redraw and not csv.is_file():
        raise SetupError(f"{csv} does not exist. Name the results with --csv.")
    sheet = Sheet(csv, Sample)
    if not redraw:
        for sample in _measure(Options(**flags)):
            sheet.append(sample)
    scores = Scores(sheet.read())
    if not scores.cells:
        raise SetupError(f"{csv} has no workload that both servers ran.")
    scores.table().print()
    scores.plot(plot)
    log.info("The samples are in %s, and the plot is %s", csv, plot)


def _measure(options: Options) -> Iterator[Sample]:
    program = find_server(options.llama_bin)
    files = {name: find_gguf(options.gguf_dir, options.model, ROWS[name].file_type) for name in options.rows}
    label = shlex.join(options.serve_args) if options.label is None else options.label
    started = timestamp()
    for name, gguf in files.items():
        log.info("Starting the servers for %s", row := f"{name} / {ROWS[name].file_type}")
        with contextlib.ExitStack() as stack:
            source = str(gguf) if ROWS[name].same_file else options.model
            ours = stack.enter_context(start_shardline(source, [*ROWS[name].serve_flags, *options.serve_args]))
            for workload, peers in _start_peers(stack, options, program, gguf).items():
                for number, server, column, speed in _alternate(options, workload, ours, peers):
                    log.info("%s, %s, round %d: %.1f tokens/s from %s", row, column.name, number, speed, server.name)
                    yield Sample(
                        started=started,
                        machine=machine(),
                        model=options.model,
                        label=label,
                        row=row,
                        column=column.name,
                        round=number,
                        server=server.name,
                        tokens_per_second=speed,
                    )


def _start_peers(
    stack: contextlib.ExitStack, options: Options, program: Path, gguf: Path
) -> dict[Workload, list[Server]]:
    """One server for each setting. They all stay up, since an idle one takes no time from the others."""
    wanted = {WORKLOADS[name]: candidates(WORKLOADS[name], options.exhaustive) for name in options.workloads}
    servers: dict[Setting, Server] = {}
    for setting in dict.fromkeys(setting for settings in wanted.values() for setting in settings):
        workloads = [workload for workload, settings in wanted.items() if setting in settings]
        servers[setting] = stack.enter_context(start_peer(program, gguf, setting, workloads, options.peer_args))
    return {workload: [servers[setting] for setting in settings] for workload, settings in wanted.items()}


def _alternate(
    options: Options, workload: Workload, ours: Server, peers: list[Server]
) -> Iterator[tuple[int, Server, Column, float]]:
    """The order flips each round, so that a drift in the machine's speed favours neither side."""
    columns = [column for column in COLUMNS if column.workload == workload.name]
    for server in (ours, *peers):
        server.measure(workload.shortened())
    best: dict[tuple[Server, Column], float] = {}
    for number in range(1, options.rounds + 1):
        for server in [ours, *peers] if number % 2 else [*peers, ours]:
            run = server.measure(workload)
            for column in columns:
                speed = getattr(run, column.figure)
                best[server, column] = max(speed, best.get((server, column), 0))
                yield number, server, column, speed
        if not options.exhaustive:
            bars = {column: CONTENDER * max(best[peer, column] for peer in peers) for column in columns}
            peers = [peer for peer in peers if any(best[peer, column] >= bar for column, bar in bars.items())]


if __name__ == "__main__":
    run_script(compare)
