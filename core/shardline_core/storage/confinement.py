"""Confines what /admin reads and writes to the folders and URIs of --admin-paths."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from urllib.parse import unquote

from shardline_core.errors import SetupError, shorten, without_secrets

HUB_SCHEME = "hf://"  # --admin-paths names hub repositories as hf://OWNER or hf://OWNER/NAME

# Each location that is parsed keeps these roots, so that they also hold on the ranks. Empty allows everything.
ROOTS: ContextVar[tuple[str, ...]] = ContextVar("roots", default=())


class OutsideError(SetupError):
    """Reports a path or URI that --admin-paths does not allow."""


@contextlib.contextmanager
def confined(roots: tuple[str, ...]) -> Iterator[None]:
    token = ROOTS.set(roots)
    try:
        yield
    finally:
        ROOTS.reset(token)


def is_within(name: str, roots: tuple[str, ...]) -> bool:
    """Says whether an absolute path, with its links followed, or a URI lies under one of the roots."""
    if not roots:
        return True
    if name.startswith("/"):
        name, roots = os.path.realpath(name), tuple(os.path.realpath(root) for root in roots if root.startswith("/"))
    elif any(part.partition(";")[0] == ".." for part in unquote(unquote(name)).replace("\\", "/").split("/")):
        return False  # servers differ in which spellings of .. they follow
    return any(f"{name}/".startswith(root if root.endswith("/") else f"{root}/") for root in roots)


def check_within(name: str, roots: tuple[str, ...]) -> None:
    if not is_within(name, roots):
        raise OutsideError(
            f"{shorten(without_secrets(name), 300)} is outside --admin-paths, or leads outside it. "
            f"Use a place under {' or '.join(roots)}."
        )
