"""Times a second start: until `shardline serve` is healthy, and until `LLM` gives a token.

With --against, the runs alternate with those of another checkout, such as one from `git archive`. It needs its own C++
extension in kernels/shardline_kernels/cpu/. The start cache is a new folder, which one first start fills.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from benchmarks.script import log, machine, model_flag, rounds_flag, run_script
from benchmarks.servers import start
from shardline.bench.report.table import Table
from shardline_core.errors import SetupError

PARTS = ("cli", "router", "cluster", "workers", "kernels", "core")
SERVE = "from shardline.main import main; main()"
GENERATE = """
import os, sys, time
from shardline import LLM
(llm := LLM(sys.argv[1])).generate("The capital of France is", max_tokens=1)
print(time.process_time(), flush=True)
os._exit(0)
"""

Timing = tuple[float, float]  # seconds, and CPU seconds over all processes


def time_serve(model: str, variables: dict[str, str]) -> Timing:
    began = time.perf_counter()
    with start("Shardline", [sys.executable, "-P", "-c", SERVE, "serve", model], variables) as server:
        seconds, family = time.perf_counter() - began, [server.process, *server.process.children(recursive=True)]
        return seconds, sum(sum(process.cpu_times()[:4]) for process in family)


def time_llm(model: str, variables: dict[str, str]) -> Timing:
    began, command = time.perf_counter(), [sys.executable, "-P", "-c", GENERATE, model]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as process:
        if not (process.stdout and (line := process.stdout.readline())):
            raise SetupError("The LLM gave no token.")
        return time.perf_counter() - began, float(line)


def checkout(folder: Path) -> dict[str, str]:
    """Compiles a checkout's modules, as an install does, and returns the variable that makes Python use them."""
    parts = [str(folder.absolute() / part) for part in PARTS]
    subprocess.run([sys.executable, "-m", "compileall", "-q", *parts], check=True)
    return {"PYTHONPATH": os.pathsep.join(parts)}


@click.command(help=__doc__)
@model_flag
@rounds_flag
@click.option("--against", type=click.Path(True, file_okay=False, path_type=Path), help="Another checkout.")
def startup(model: str, rounds: int, against: Path | None) -> None:
    with tempfile.TemporaryDirectory() as cache:
        ours = checkout(Path(__file__).parents[1]) | {"SHARDLINE_START_CACHE": cache}
        timings: defaultdict[str, list[Timing]] = defaultdict(list, {"LLM, first start": [time_llm(model, ours)]})
        runs: dict[str, Callable[[], Timing]] = {}
        if against:
            runs[f"serve, {against.name}"] = partial(time_serve, model, checkout(against))
        runs |= {"serve": partial(time_serve, model, ours), "LLM": partial(time_llm, model, ours)}
        for _ in range(rounds):
            for name, run in runs.items():
                timings[name].append(run())
                log.info("%s: %.1f s", name, timings[name][-1][0])

    medians = {name: [statistics.median(each) for each in zip(*found, strict=True)] for name, found in timings.items()}
    base = next(iter(runs))
    rows = [
        [name, f"{seconds:.1f}", f"{busy:.1f}", f"{seconds / medians[base][0]:.2f}"]
        for name, (seconds, busy) in medians.items()
    ]
    Table(f"{model} on {machine()}, medians of {rounds}", ["", "seconds", "CPU seconds", f"of {base}"], rows).print()


if __name__ == "__main__":
    run_script(startup)
