"""Times the load of a local save against reading and hashing its files, and measures the memory that it takes.

Each load is in a new process, the measurements alternate, and the files are in the page cache for all of them.
A virtual machine may hand freed memory back to its host, and then pays dearly to touch it again. So each run times a
load after a pause, and another at once, into the memory that the first has just freed.
"""

import hashlib
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple, TypeVar

import click
import psutil

from shardline_cluster.model.conversion import convert_model
from shardline_cluster.model.resolve import resolve_model
from shardline_core.settings import ModelSettings
from shardline_kernels.backends import available_backends, open_backend
from shardline_workers.checkpoints.loader import load_weights
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.models.decoder import build_model
from shardline_workers.models.sharding import Shard

Result = TypeVar("Result")

READ_BYTES = 8 << 20
PAUSE_SECONDS = 10


class LoadTiming(NamedTuple):
    seconds: float
    cores: float  # that it kept busy
    kernel_seconds: float  # over all of its threads
    growth: float  # of private memory at its peak, over the shard's bytes


def read_and_hash(save: Path, threads: int) -> float:
    """The threads take turns at the blocks of each file, and each reuses one buffer."""

    def work(thread: int) -> None:
        digest, buffer = hashlib.sha256(), memoryview(bytearray(READ_BYTES))
        for path in save.iterdir():
            with path.open("rb", buffering=0) as file:
                for offset in range(thread * READ_BYTES, path.stat().st_size, threads * READ_BYTES):
                    file.seek(offset)
                    digest.update(buffer[: file.readinto(buffer)])

    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    return time.perf_counter() - began


def load(weights: Weights) -> LoadTiming:
    """As rank 0 does, after its imports."""
    backend, layers = open_backend(available_backends()[0], 1, False), build_model(Shard(weights.architecture)).layers
    process, done = psutil.Process(), threading.Event()

    def private() -> int:
        memory = process.memory_info()
        return int(memory.rss - memory.shared)

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(private())

    samples = [private()]
    threading.Thread(target=watch, daemon=True).start()
    began, before = time.perf_counter(), process.cpu_times()
    held = load_weights(weights, layers, backend, 1, lambda *_: None)
    seconds, after = time.perf_counter() - began, process.cpu_times()
    done.set()
    user, kernel = after.user - before.user, after.system - before.system
    return LoadTiming(seconds, (user + kernel) / seconds, kernel, (max(*samples, private()) - samples[0]) / held)


def write_save(model: str, scheme: str, save: Path) -> None:
    settings = ModelSettings(model=model, quantize=scheme, dtype="bfloat16")
    convert_model(resolve_model(settings), str(save), "safetensors", None, False)


def apart(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", show_default=True)
@click.option("--scheme", "schemes", multiple=True, default=["none", "int4-32"], show_default=True)
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True)
@click.option("--saves", type=click.Path(path_type=Path), help="A folder in which to keep the saves for another run.")
def main(model: str, schemes: list[str], runs: int, saves: Path | None) -> None:
    """Prints medians and ranges. A ratio is that of a load to the reads just before it."""
    with tempfile.TemporaryDirectory() as scratch:
        for scheme in schemes:
            save = (saves or Path(scratch)) / f"{Path(model).name}-{scheme}"
            if not save.exists():
                apart(write_save, model, scheme, save)
            weights = resolve_model(ModelSettings(model=str(save))).weights
            size, threads = sum(path.stat().st_size for path in save.iterdir()), weights.source.concurrency
            columns: dict[str, list[float]] = defaultdict(list)
            for _ in range(runs):
                resume = time.monotonic() + PAUSE_SECONDS
                read_and_hash(save, threads)  # fills the page cache
                alone, together = read_and_hash(save, 1), read_and_hash(save, threads)
                row = {"Read and hash on one thread, s": alone, f"Read and hash on {threads} threads, s": together}
                time.sleep(max(0, resume - time.monotonic()))
                for when in ("After a pause", "At once"):
                    loaded = apart(load, weights)
                    row |= {
                        f"{when}: load, s": loaded.seconds,
                        f"{when}: load / one thread": loaded.seconds / alone,
                        f"{when}: load / {threads} threads": loaded.seconds / together,
                        f"{when}: cores kept busy": loaded.cores,
                        f"{when}: time in the kernel, s": loaded.kernel_seconds,
                        f"{when}: growth of memory / shard": loaded.growth,
                    }
                for name, value in row.items():
                    columns[name].append(value)
            click.echo(f"{model}, {scheme}: {size / 1e9:.2f} GB")
            for name, values in columns.items():
                click.echo(f"  {name:46} {statistics.median(values):5.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
