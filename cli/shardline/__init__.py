"""The public Python API: a client for a running server, and `LLM`, which runs a model in this process."""

from importlib import import_module
from typing import TYPE_CHECKING

from shardline.client import Client, ClientError, OperationError
from shardline_core.admin.record import Operation
from shardline_core.errors import ApiError, SetupError

if TYPE_CHECKING:
    from shardline.llm import LLM, Result

__all__ = ["LLM", "ApiError", "Client", "ClientError", "Operation", "OperationError", "Result", "SetupError"]


def __getattr__(name: str) -> object:
    """Imports `LLM` when it is first used, because it needs torch and the client does not."""
    if name in ("LLM", "Result"):
        return getattr(import_module("shardline.llm"), name)
    raise AttributeError(f"module 'shardline' has no attribute {name!r}")
