"""What every benchmark's command line has."""

import logging
import os
import platform
import re
import shlex
import signal
import sys
from pathlib import Path

import click

from shardline_core.errors import SetupError
from shardline_core.settings import DEFAULT_MODEL

log = logging.getLogger("benchmarks")


def split_flags(_: click.Context, __: click.Parameter, value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


model_flag = click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub id or a folder.")
rounds_flag = click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Runs of each.")
serve_args_flag = click.option("--serve-args", default="", callback=split_flags, help="More flags for Shardline.")


def cores() -> int:
    """Child processes inherit them, so `taskset` holds a whole benchmark to the same ones."""
    return len(os.sched_getaffinity(0))


def machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{cores()} core(s) of {name[1] if name else platform.machine()}"


def run_script(command: click.Command) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # so that the servers are stopped
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        command.main(max_content_width=120)
    except SetupError as error:
        sys.exit(f"error: {error}")
