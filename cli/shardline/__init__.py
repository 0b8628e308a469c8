"""The public Python API: a client for a running server, and `LLM`, which runs a model in this process."""

import gc
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from shardline.client import Client, ClientError, OperationError
from shardline_core.admin.record import Operation
from shardline_core.errors import ApiError, SetupError

if TYPE_CHECKING:
    from shardline.llm import LLM, Embedding, Ranked, Result

__all__ = [
    "LLM",
    "ApiError",
    "Client",
    "ClientError",
    "Embedding",
    "Operation",
    "OperationError",
    "Ranked",
    "Result",
    "SetupError",
]


def __getattr__(name: str) -> object:
    """Imports `LLM` when it is first used, because it needs torch and the client does not."""
    if name in ("LLM", "Embedding", "Ranked", "Result"):
        return getattr(_import_llm(), name)
    raise AttributeError(f"module 'shardline' has no attribute {name!r}")


@cache
def _import_llm() -> object:
    """Imports with the collector off, which would walk torch's objects again and again while they are made."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module("shardline.llm")
    finally:
        if not gc.get_freeze_count():  # this moves them to the oldest generation without a walk
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()
