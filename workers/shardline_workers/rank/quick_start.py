"""Shortens the time from a spare rank's first RPC to its first token."""

import contextlib
import ctypes
import importlib
from collections.abc import Iterator

PR_SET_THP_DISABLE, PR_GET_THP_DISABLE = 41, 42
# A rank otherwise imports these as it loads, since not every back end or source needs them.
LATE_IMPORTS = (
    "shardline_kernels.cpu.backend",
    "shardline_kernels.cpu.group",
    "shardline_workers.checkpoints.packed_cache",
    "huggingface_hub.file_download",
)


def import_ahead() -> None:
    for name in LATE_IMPORTS:
        with contextlib.suppress(ImportError):  # the load will report it, if it matters
            importlib.import_module(name)


@contextlib.contextmanager
def small_pages() -> Iterator[None]:
    """Gives small pages to the memory that the block first touches. The kernel merges them into huge ones later.

    A test step writes a few bytes for each KV head of each layer. On huge pages, that has the kernel clear about as
    much memory as a small model's weights take.
    """
    prctl = ctypes.CDLL(None).prctl
    before = prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0)
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(PR_SET_THP_DISABLE, int(before > 0), 0, 0, 0)
