"""Shardline against llama.cpp, ik_llama.cpp and OpenVINO, through HTTP, on the same cores, in alternating runs."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, get_args

import click
import uvloop
from msgspec import Struct

from benchmarks import speculation
from benchmarks.peers import Peer, Programs, Setting, candidates, find_gguf, find_server, speculating, start_peer
from benchmarks.scores import COLUMNS, Column, Sample, Scores
from benchmarks.script import log, machine, model_flag, rounds_flag, run_script, serve_args_flag, split_flags
from benchmarks.servers import Server, start_shardline
from shardline.bench.command import names
from shardline.bench.report.plot import check_plot_path
from shardline.bench.report.sheet import Sheet, timestamp
from shardline.bench.workloads import WORKLOADS
from shardline_core.errors import SetupError

CONTENDER = 0.8  # a peer setting below this share of the best one, in each of a workload's columns, is not run again
TEXTS = ("copy", "edit", "chat")  # the workloads of real text, on which the servers speculate
REPLY_TOKENS, TEXT_TOKENS = 160, 1000  # their replies' length, and room for a prompt too
NAMES = [*WORKLOADS, *TEXTS]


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
    peer_python: Path | None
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
@click.option("--peer-python", type=path, help="A Python with the wheels of ik_llama.cpp and OpenVINO GenAI.")
@click.option("--rows", type=names(ROWS), default="int4-32,int8,bfloat16", show_default=True)
@click.option("--workloads", type=names(NAMES), default=",".join(NAMES), show_default=True)
@rounds_flag
@serve_args_flag
@click.option("--peer-args", default="", callback=split_flags, help="More flags for llama-server.")
@click.option("--exhaustive", is_flag=True, help="Try more of the peers' settings, and all of them in every round.")
@click.option("--label", help="Sets these rows apart in the CSV file.  [default: --serve-args]")
@click.option("--csv", type=path, default="build/bench/compare.csv", show_default=True, help="Appended to.")
@click.option("--plot", type=path, help="[default: beside the CSV file]")
@click.option("--redraw", is_flag=True, help="Measure nothing; make the table and the plot from the CSV file.")
def compare(csv: Path, plot: Path | None, redraw: bool, **flags: Any) -> None:
    """Compare Shardline's default settings with the best peer's best for each workload."""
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
    programs = Programs(find_server(options.llama_bin), options.peer_args, options.peer_python)
    if not options.peer_python:
        log.info("llama.cpp is the only peer. PEER_PYTHON= or --peer-python adds ik_llama.cpp and OpenVINO")
    files = {name: find_gguf(options.gguf_dir, options.model, ROWS[name].file_type) for name in options.rows}
    label = shlex.join(options.serve_args) if options.label is None else options.label
    started = timestamp()
    groups = [([name for name in options.workloads if (name in TEXTS) == texts], texts) for texts in (False, True)]
    for (name, gguf), (workloads, texts) in product(files.items(), [group for group in groups if group[0]]):
        log.info("Starting the servers for %s", row := f"{name} / {ROWS[name].file_type}")
        with contextlib.ExitStack() as stack:
            source = str(gguf) if ROWS[name].same_file else options.model
            flags = [*ROWS[name].serve_flags, *(["--speculate", "auto"] if texts else []), *options.serve_args]
            ours = stack.enter_context(start_shardline(source, flags))
            wanted = {workload: _settings(options, workload, ROWS[name].file_type) for workload in workloads}
            for workload, peers in _start_peers(stack, programs, gguf, wanted).items():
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


def _settings(options: Options, workload: str, file_type: str) -> list[Setting]:
    if workload in TEXTS:
        return speculating(options.exhaustive)
    peers: Sequence[Peer] = get_args(Peer) if options.peer_python else ["llama-server"]
    return [each for peer in peers for each in candidates(peer, WORKLOADS[workload], file_type, options.exhaustive)]


def _start_peers(
    stack: contextlib.ExitStack, programs: Programs, gguf: Path, wanted: dict[str, list[Setting]]
) -> dict[str, list[Server]]:
    """One server for each setting. They all stay up, since an idle one takes no time from the others."""
    servers: dict[Setting, Server] = {}
    for setting in dict.fromkeys(setting for settings in wanted.values() for setting in settings):
        workloads = [WORKLOADS.get(name) for name, settings in wanted.items() if setting in settings]
        tokens = max(each.prompt_len + each.output_len if each else TEXT_TOKENS for each in workloads)
        servers[setting] = stack.enter_context(start_peer(programs, gguf, setting, tokens))
    return {workload: [servers[setting] for setting in settings] for workload, settings in wanted.items()}


def _run(server: Server, workload: str, warmup: bool = False) -> dict[Column, float]:
    columns = [column for column in COLUMNS if column.workload == workload]
    if workload in TEXTS:
        speed, _ = uvloop.run(speculation.run(server.url, speculation.TASKS[workload], 8 if warmup else REPLY_TOKENS))
        return dict.fromkeys(columns, speed)
    run = server.measure(WORKLOADS[workload].shortened() if warmup else WORKLOADS[workload])
    return {column: getattr(run, column.figure) for column in columns}


def _alternate(
    options: Options, workload: str, ours: Server, peers: list[Server]
) -> Iterator[tuple[int, Server, Column, float]]:
    """The order flips each round, so that a drift in the machine's speed favours neither side."""
    for server in (ours, *peers):
        columns = list(_run(server, workload, warmup=True))
    best: dict[tuple[Server, Column], float] = {}
    for number in range(1, options.rounds + 1):
        for server in [ours, *peers] if number % 2 else [*peers, ours]:
            for column, speed in _run(server, workload).items():
                best[server, column] = max(speed, best.get((server, column), 0))
                yield number, server, column, speed
        if not options.exhaustive:
            bars = {column: CONTENDER * max(best[peer, column] for peer in peers) for column in columns}
            peers = [peer for peer in peers if any(best[peer, column] >= bar for column, bar in bars.items())]


if __name__ == "__main__":
    run_script(compare)
