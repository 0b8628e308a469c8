"""Names a folder: on disk, on an HTTP server, or under a prefix in S3."""

import os
import re
from base64 import b64encode
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from shardline_core.errors import SetupError
from shardline_core.storage.access import RetryPolicy, S3Access
from shardline_core.storage.confinement import HUB_SCHEME, ROOTS, check_within

RANK_FIELD = re.compile(r"%(0\d)?d")  # where a file's name has its rank
PADDED_RANK_FIELD = re.compile(r"(%0\dd)")  # in a URL, where any other % begins an escape
ONE_SLASH = re.compile(r"(s3|https?|file):/(?!/)", re.IGNORECASE)  # pathlib collapses a URI's two slashes
BUCKET = re.compile(r"[\w.-]{1,255}")
MAX_URI_LENGTH = 8192


class Location(Struct, frozen=True):
    """Names a folder, with the credentials and retry policy that any node needs to read it."""

    base: str  # an absolute path, or a URI with neither user nor query
    query: str = ""  # of a signed URL
    authorization: str = ""  # the HTTP header
    s3: S3Access | None = None
    retry: RetryPolicy = RetryPolicy()
    readers: int = 4
    roots: tuple[str, ...] = ()  # what its files, links and redirects must stay under; empty allows everything
    hold: str = ""  # the name under which a node may hold a local folder's files, which are then read in their place

    def __repr__(self) -> str:
        return f"Location({self.base})"

    @classmethod
    def parse(cls, text: str, readers: int = 4) -> "Location":
        return replace(cls._parse(text), readers=readers, roots=ROOTS.get())

    @classmethod
    def _parse(cls, text: str) -> "Location":
        if len(text) > MAX_URI_LENGTH or not text.isprintable():
            raise SetupError(f"A path or URI must be at most {MAX_URI_LENGTH} printable characters.")
        if mistyped := ONE_SLASH.match(text):
            raise SetupError(f"A URI must begin with {mistyped[0]}/, and this one has a single slash.")
        scheme, separator, rest = text.partition("://")
        if not separator or scheme.lower() == "file":
            path = _file_path(rest) if separator else os.path.expanduser(text)  # noqa: PTH111 (pathlib's may raise)
            return cls(os.path.abspath(path))  # noqa: PTH100 (a link keeps its own name and folder)
        if scheme.lower() == "s3":
            if not BUCKET.fullmatch(rest.partition("/")[0]) or "?" in rest:
                raise SetupError("An S3 URI must have the form s3://BUCKET/PREFIX, with no user or query.")
            base = f"s3://{rest.rstrip('/')}"
            return cls(base, s3=S3Access.from_environment(), retry=RetryPolicy.from_environment())
        if scheme.lower() in ("http", "https"):
            return _parse_url(text)
        raise SetupError(f"{scheme[:20]}:// is not supported. Use a path, or an http://, https:// or s3:// URI.")

    @property
    def is_local(self) -> bool:
        return self.base.startswith("/")

    @property
    def is_http(self) -> bool:
        return self.base.startswith("http")

    def describe(self, name: str = "") -> str:
        """Returns the name of the folder, or of a file in it, without secrets, so that it is safe to log."""
        return f"{self.base.rstrip('/')}/{name}" if name else self.base

    def check_allowed(self, name: str = "") -> None:
        """Raises OutsideError unless the folder, or a file in it, is under one of the roots."""
        check_within(self.describe(name), self.roots)

    def url(self, name: str) -> str:
        return f"{self.base}/{quote(name)}{'?' if self.query else ''}{self.query}"

    def resolved(self) -> "Location":
        """Follows symbolic links, so that repointing one later does not change a pinned source."""
        return replace(self, base=os.path.realpath(self.base)) if self.is_local else self

    def split(self) -> tuple["Location", str]:
        """Treats this location as a file, and returns its folder and its name. A root's name is empty."""
        if self.is_local:
            return replace(self, base=str(Path(self.base).parent)), Path(self.base).name
        if self.base.count("/") == 2:
            return self, ""
        folder, _, name = self.base.rpartition("/")
        if self.is_http:
            parts = PADDED_RANK_FIELD.split(name)
            parts[::2] = map(unquote, parts[::2])
            name = "".join(parts)
        return replace(self, base=folder), name


def parse_roots(text: str | None) -> tuple[str, ...]:
    """Parses --admin-paths."""
    names = [name.strip() for name in (text or "").split(",") if name.strip()]
    if text is not None and not names:
        raise SetupError("--admin-paths is empty. Name folders or URIs, or leave it out to allow any.")
    try:
        return tuple(name if name.startswith(HUB_SCHEME) else Location.parse(name).base for name in names)
    except SetupError as error:
        raise SetupError(f"--admin-paths is not valid. {error}") from None


def _file_path(rest: str) -> str:
    host, slash, path = rest.partition("/")
    if host not in ("", "localhost") or not slash or not unquote(path).isprintable():
        raise SetupError("A file URI must have the form file:///ABSOLUTE/PATH. A plain path will do too.")
    return unquote(slash + path)


def _parse_url(text: str) -> Location:
    try:
        parts = urlsplit(text)
        valid = bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise SetupError("An HTTP URL must have the form http(s)://HOST[:PORT]/PATH.")
    user, _, host = parts.netloc.rpartition("@")
    authorization = f"Basic {b64encode(unquote(user).encode()).decode()}" if user else ""
    base = f"{parts.scheme}://{host}{parts.path.rstrip('/')}"
    return Location(base, parts.query, authorization, retry=RetryPolicy.from_environment())
