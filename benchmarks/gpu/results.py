"""A run's results, one JSON object on each line. Each is appended as it comes, so a stage that dies loses none."""

import json
import os
from pathlib import Path
from typing import Any

FOLDER, RUN, STAGE = "SHARDLINE_GPU_OUT", "SHARDLINE_GPU_RUN", "SHARDLINE_GPU_STAGE"  # a stage's environment
FILE = "results.jsonl"

Result = dict[str, Any]


def folder() -> Path:
    return Path(os.environ[FOLDER])


def append(kind: str, **fields: object) -> None:
    result = {"run": os.environ[RUN], "stage": os.environ[STAGE], "kind": kind, **fields}
    with (folder() / FILE).open("a") as file:
        file.write(json.dumps(result, default=str) + "\n")


def report(kind: str, **fields: object) -> None:
    """Appends it and prints it."""
    append(kind, **fields)
    shown = (f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in fields.items())
    print(f"{kind}: {', '.join(shown)}", flush=True)


def of_this_run() -> list[Result]:
    results = map(json.loads, (folder() / FILE).read_text().splitlines())
    return [result for result in results if result["run"] == os.environ[RUN]]
