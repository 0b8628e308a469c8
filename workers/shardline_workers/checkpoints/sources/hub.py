"""Lists and downloads the files of a Hugging Face hub repository at one commit."""

import contextlib
import io
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from shardline_core.errors import SetupError, first_line
from shardline_core.storage.location import Location
from shardline_workers.checkpoints.refusals import PICKLED

OnBytes = Callable[[int, int], None]  # bytes so far, and in all
PARALLEL_DOWNLOADS = 4
LISTING_SECONDS = 20


class HubAccess(Struct, frozen=True):
    """Holds the server's hub settings. They are sent to the ranks, whose environments may differ."""

    endpoint: str
    token: str | None
    offline: bool

    def __repr__(self) -> str:
        return f"HubAccess({self.endpoint})"

    @classmethod
    def from_environment(cls) -> "HubAccess":
        from huggingface_hub import constants, get_token

        return cls(constants.ENDPOINT, get_token(), constants.HF_HUB_OFFLINE)

    def list_files(self, repo_id: str, revision: str, folder: str = "") -> tuple[str | None, tuple[str, ...]]:
        """Returns a revision's commit and the names of its files, or of those in a subfolder."""
        from huggingface_hub import HfApi

        info = HfApi(self.endpoint, self.token).model_info(repo_id, revision=revision, timeout=LISTING_SECONDS)
        names, prefix = (entry.rfilename for entry in info.siblings or ()), f"{folder}/".lstrip("/")
        return info.sha, tuple(name.removeprefix(prefix) for name in names if name.startswith(prefix))


class Repository(Struct, frozen=True):
    """Names a hub repository at one commit, and fetches its files through this node's cache."""

    id: str
    commit: str
    access: HubAccess
    files: tuple[str, ...] | None = None  # None if the hub did not list them
    cache_only: bool = False  # if the hub was out of reach
    folder: str = ""  # the subfolder that the files' names are relative to

    @property
    def name(self) -> str:
        return f"{self.id}/{self.folder}".rstrip("/")

    def describe(self) -> str:
        return f"{self.id}@{self.commit[:12]}/{self.folder}".rstrip("/")

    def path(self, file: str) -> str:
        """Returns a file's name within the whole repository."""
        return f"{self.folder}/{file}".lstrip("/")

    @classmethod
    def pin(
        cls, name: str, revision: str | None, access: HubAccess, file: str, instead: str
    ) -> tuple["Repository", Path]:
        """Pins a revision by downloading `file`, or else `instead`. The path returned is in the commit's folder."""
        from huggingface_hub import errors

        repo_id, folder = _split(name)
        unpinned = cls(repo_id, revision or "main", access, folder=folder)
        try:
            path = replace(unpinned, files=(file,)).require(file)
        except SetupError:  # a mirror does not say whether it lacks the file or the model
            if not (other := unpinned.download(instead)):
                raise
            path = other
        pinned, files = replace(unpinned, commit=path.parents[len(Path(folder).parts)].name), None
        if not access.offline:
            try:
                _, files = access.list_files(repo_id, pinned.commit, folder)
            except errors.HfHubHTTPError:
                pass  # the hub is there, so each file is asked for
            except Exception:  # a network error; a cached model still serves while the hub is down
                return replace(pinned, cache_only=True), path
        return replace(pinned, files=files), path

    @classmethod
    def listed(cls, name: str, revision: str | None, access: HubAccess, file: str = "") -> "Repository | None":
        """Pins a revision from its listing, with no download. If a mirror cannot list, `file` gives the commit."""
        from huggingface_hub import errors, get_hf_file_metadata

        (repo_id, folder), revision = _split(name), revision or "main"
        reference = _cache_of(repo_id) / "refs" / revision
        try:
            if access.offline:
                raise ConnectionError
            try:
                commit, files = access.list_files(repo_id, revision, folder)
            except errors.HfHubHTTPError:
                url = f"{access.endpoint}/{quote(repo_id)}/resolve/{quote(revision, safe='')}/{quote(file)}"
                commit, files = get_hf_file_metadata(url, token=access.token).commit_hash if file else None, None
        except errors.HfHubHTTPError:
            return None
        except Exception:  # a network error; a cached model still serves while the hub is down
            commit = reference.read_text().strip() if reference.is_file() else revision
            cached = cls(repo_id, commit, access, cache_only=True, folder=folder)
            return cached if cached.names() else None
        if not commit or not commit.isalnum():
            return None
        if commit != revision and ".." not in revision:
            with contextlib.suppress(OSError):  # as the library does, so that the cache can answer for the revision
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(commit)
        return cls(repo_id, commit, access, files, folder=folder)

    def names(self) -> list[str]:
        """Returns the repository's file names, from the hub's listing or else from the cache."""
        if self.files is not None:
            return list(self.files)
        return [str(path.relative_to(self._snapshot)) for path in self._snapshot.rglob("*") if path.is_file()]

    def has(self, file: str) -> bool:
        """Says whether the repository has a file, without downloading it."""
        if file in self.names():
            return True
        if self.files is not None or self.access.offline or self.cache_only:
            return False
        with contextlib.suppress(SetupError):  # a mirror that lists no files
            return not self.cached_folder([file])
        return False

    def cached_folder(self, files: Iterable[str]) -> Path | None:
        """Returns this node's cache folder if it has all the files, or None if they can be read from the hub."""
        from huggingface_hub import errors, get_hf_file_metadata

        if not (missing := [file for file in files if not (self._snapshot / file).is_file()]):
            return self._snapshot
        if self.access.offline or self.cache_only:
            self.require(missing[0])
        try:
            get_hf_file_metadata(self.location(1).url(missing[0]), token=self.access.token)
        except Exception as error:  # hub and network errors share no base class
            status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
            raise self._explain(missing[0], error, status) from error
        return None

    def location(self, readers: int) -> Location:
        """Returns the HTTP location at which its files can be read by ranges."""
        location = Location.parse(
            f"{self.access.endpoint}/{quote(self.id)}/resolve/{self.commit}/{self.folder}", readers
        )
        # --admin-paths allows a repository by its id, and the hub may redirect anywhere.
        return replace(location, authorization=f"Bearer {self.access.token}" if self.access.token else "", roots=())

    @property
    def _snapshot(self) -> Path:
        return _cache_of(self.id) / "snapshots" / self.commit / self.folder

    def download_all(self, files: list[str], on_bytes: OnBytes) -> list[Path]:
        """Downloads files in parallel. The hub library reports progress only to tqdm bars, so it is read from those."""
        from tqdm import tqdm

        bars: list[Any] = []

        class Reporter(tqdm):  # type: ignore[misc]
            """Passes on the progress of all the downloads, and draws nothing."""

            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": False, "file": io.StringIO()})
                bars.append(self)

            def display(self, *_: Any, **__: Any) -> None:
                on_bytes(sum(int(bar.n) for bar in bars), sum(int(bar.total or 0) for bar in bars))

        pool = ThreadPoolExecutor(PARALLEL_DOWNLOADS)
        try:
            return list(pool.map(lambda file: self.require(file, Reporter), files))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # an error or Ctrl-C does not wait for the other files

    def require(self, file: str, bar: type | None = None) -> Path:
        """Downloads a file, or raises an error that says why it cannot be had."""
        if path := self.download(file, bar):
            return path
        if self.access.offline:
            raise SetupError(f"{file} of {self.id} is not in this node's hub cache, and HF_HUB_OFFLINE is set.")
        if self.cache_only or file in (self.files or ()):
            raise SetupError(f"{file} of {self.id} is not cached, and {self.access.endpoint} cannot be reached.")
        hint = f" {PICKLED}" if file.endswith(".safetensors") else ""
        raise SetupError(f"{self.name} has no {file}.{hint}")

    def download(self, file: str, bar: Any = None) -> Path | None:
        """Downloads a file. Returns None if the repository lacks it, or if it is uncached and the hub is down."""
        if self.files is not None and file not in self.files:
            return None
        with contextlib.suppress(OSError):  # the library would look here first too, and is slow to import
            if self.files is not None and (cached := self._snapshot / file).is_file():
                return cached
        from huggingface_hub import errors, hf_hub_download

        try:
            path = hf_hub_download(
                self.id,
                self.path(file),
                revision=self.commit,
                endpoint=self.access.endpoint,
                token=self.access.token,
                local_files_only=self.access.offline or self.cache_only,
                tqdm_class=bar,
            )
        except Exception as error:  # hub, network and disk errors share no base class
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
            if (cause is not error and status is None) or (status == 404 and self.files is None):
                return None
            raise self._explain(file, cause or error, status) from error
        return Path(path)

    def _explain(self, file: str, error: BaseException, status: int | None) -> SetupError:
        from huggingface_hub import errors

        hub = self.access.endpoint
        if isinstance(error, errors.GatedRepoError):
            return SetupError(
                f"{self.id} is gated. Request access at {hub}/{self.id}, then set HF_TOKEN to your token."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return SetupError(f"{self.id} has no revision {self.commit!r}.")
        if isinstance(error, errors.EntryNotFoundError):
            return SetupError(f"{self.name} has no {file}.")
        if status in (401, 403, 404):
            return SetupError(
                f"{self.id} is not a folder, and {hub} has no such model at revision {self.commit} (HTTP {status}). "
                "If it is private or gated, request access on its page and set HF_TOKEN."
            )
        return SetupError(f"{file} of {self.id} could not be downloaded: {first_line(error)}")


def _split(name: str) -> tuple[str, str]:
    """Splits OWNER/NAME/SUBFOLDER into the repository's id and the subfolder, which may be empty."""
    parts = name.split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def _cache_of(repo_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}")
