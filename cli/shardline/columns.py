"""Runs an `LLM` over a batch of columns, as Ray Data's `map_batches` passes one."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline_core.errors import ApiError, invalid

Columns = dict[str, NDArray[Any]]
INPUTS = {"generate": ("messages", "prompt"), "embed": ("input", "text", "prompt"), "rerank": ("document",)}


def input_column(batch: Mapping[str, Any], task: str, chosen: str | None) -> str:
    """Names the column that holds the model's input."""
    names = [chosen] if chosen else INPUTS[task]
    if found := next((name for name in names if name in batch), None):
        return found
    has = ", ".join(map(str, batch))
    raise invalid("column", f"The batch has no column named {' or '.join(names)}. Pass column=NAME, one of: {has}.")


def plain(value: Any) -> Any:
    """Turns a cell into lists and dicts. Arrow gives every message each key that any has, so nulls are dropped."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items() if item is not None}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def run_rows(run: Callable[[list[Any]], Sequence[Any]], cells: list[Any], fields: Mapping[str, Any]) -> list[list[Any]]:
    """Returns each row's results, or its ApiError in their place. The rows run sorted, so that they share prefixes."""
    order = sorted(range(len(cells)), key=lambda row: json.dumps(cells[row], sort_keys=True, default=repr))
    outcomes = dict(zip(order, _run_apart(run, [cells[row] for row in order], fields), strict=True))
    return [outcomes[row] for row in range(len(cells))]


def _run_apart(
    run: Callable[[list[Any]], Sequence[Any]], cells: list[Any], fields: Mapping[str, Any]
) -> list[list[Any]]:
    """Halves a call that is refused until the bad rows are alone. A refusal comes before any work."""
    try:
        results = run(cells) if cells else []
    except ApiError as error:
        if (error.param or "").partition(".")[0] in fields and error.code != "context_length_exceeded":
            raise  # it would be the same for every row
        if half := len(cells) // 2:
            return _run_apart(run, cells[:half], fields) + _run_apart(run, cells[half:], fields)
        return [[error]]
    each = len(results) // max(1, len(cells))
    return [list(results[row * each : (row + 1) * each]) for row in range(len(cells))]


def with_results(batch: Mapping[str, Any], outcomes: list[list[Any]], task: str) -> Columns:
    """Adds the results' columns, with a row for each of `n` choices. No column has a null, so each keeps its type."""
    rows = np.repeat(np.arange(len(outcomes)), list(map(len, outcomes)))
    flat = [each for outcome in outcomes for each in outcome]
    good = [None if isinstance(each, ApiError) else each for each in flat]
    errors = [each.message if isinstance(each, ApiError) else getattr(each, "error", None) or "" for each in flat]
    added: Columns
    if task == "generate":
        added = {
            "generated_text": _objects([each.text if each else "" for each in good]),
            "generated_tokens": _objects([np.array(each.token_ids if each else [], np.int64) for each in good]),
            "finish_reason": _objects([each.finish_reason if each else "error" for each in good]),
            "reasoning": _objects([each.reasoning if each else "" for each in good]),
            "tool_calls": _objects([json.dumps(each.tool_calls if each else []) for each in good]),
        }
    elif task == "embed":
        added = {"embedding": _objects([np.array(each or [], np.float32) for each in good])}
    else:
        added = {"score": np.array([np.nan if each is None else each for each in good], np.float32)}
    return {name: np.asarray(batch[name])[rows] for name in batch} | added | {"error": _objects(errors)}


def _objects(values: list[Any]) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))
