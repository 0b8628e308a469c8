"""Holds the check that runs on each node. Importing it imports neither Ray nor torch."""

import pickle
import sys
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

from shardline_core.errors import SetupError, first_line
from shardline_workers.checkpoints.sources.hub import Repository
from shardline_workers.checkpoints.sources.pinned import HubModel, Pinned

RANK_PACKAGES = ("shardline_cluster", "shardline_workers", "shardline_kernels", "shardline_core")
MODEL_FAULT = "it cannot read the model: "


class Release(NamedTuple):
    """Identifies a build of Shardline."""

    version: str
    code: str  # a digest, since two commits may have one version

    def __str__(self) -> str:
        return f"{self.version} (code {self.code})"


@cache
def this_release(packages: tuple[str, ...] = RANK_PACKAGES) -> Release:
    digest = sha256()
    for package in packages:
        spec = util.find_spec(package)
        assert spec and spec.origin
        for file in sorted(Path(spec.origin).parent.rglob("*.py")):
            digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return Release(metadata.version("shardline"), digest.hexdigest()[:8])


def new_probe() -> Callable[[str, str, bytes], str | None]:
    """Gives a function that says what is wrong with the node that it runs on, if anything.

    A nested function is pickled whole. This one takes only plain values, so it runs where there is no Shardline.
    """

    def probe(version: str, code: str, pickled: bytes) -> str | None:
        try:
            found = metadata.version("shardline")
        except metadata.PackageNotFoundError:
            return f"Shardline is not installed for {sys.executable}. Install {version} there"
        if found != version:
            return f"it has Shardline {found}, and the server has {version}. Install {version} for {sys.executable}"
        try:
            from shardline_cluster.checks import probe as own

            if (theirs := own.this_release().code) != code:
                return f"its Shardline {found} is another build ({theirs}) than the server's ({code}). Install that one"
        except Exception as error:
            return f"its Shardline cannot be imported by {sys.executable}: {error}. Install the server's again"
        fault = own.access_fault(pickle.loads(pickled))
        return fault and own.MODEL_FAULT + fault

    return probe


def access_fault(source: Pinned) -> str | None:
    """Says why this node cannot read the source, if it cannot. No weights are downloaded or read."""
    try:
        source.check_unchanged()
        if isinstance(source, HubModel):
            _check_hub(source.repository, source.weight_files())
    except Exception as error:  # the hub's and the network's too
        return first_line(error).rstrip(".")
    return None


def _check_hub(repository: Repository, files: list[str]) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    cached = partial(try_to_load_from_cache, repository.id, revision=repository.commit)
    if not (file := next((name for name in map(repository.path, files) if not isinstance(cached(name), str)), None)):
        return
    access, lacks = repository.access, f"its hub cache lacks {file} of {repository.id}"
    if access.offline or repository.cache_only:
        raise SetupError(f"{lacks}, and {'HF_HUB_OFFLINE is set' if access.offline else 'the hub is out of reach'}")
    try:
        url = hf_hub_url(repository.id, file, revision=repository.commit, endpoint=access.endpoint)
        get_hf_file_metadata(url, token=access.token)
    except Exception as error:
        raise SetupError(f"{lacks}, and {access.endpoint} does not give it: {first_line(error)}") from error
