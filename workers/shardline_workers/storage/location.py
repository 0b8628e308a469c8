"""Names a folder: on disk, on an HTTP server, or under a prefix in S3."""

import os
import re
from base64 import b64encode
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from shardline_workers.errors import SetupError
from shardline_workers.storage.access import Patience, S3Access

RANK_FIELD = re.compile(r"%(0\d)?d")  # where a file's name has its rank
PADDED_RANK_FIELD = re.compile(r"(%0\dd)")  # in a URL, where any other % begins an escape
ONE_SLASH = re.compile(r"(s3|https?|file):/(?!/)", re.IGNORECASE)  # what pathlib and its like make of a URI
BUCKET = re.compile(r"[\w.-]{1,255}")
MAX_URI_LENGTH = 8192


class Location(Struct, frozen=True):
    base: str  # an absolute path, or a URI with neither user nor query
    query: str = ""  # of a signed URL
    authorization: str = ""  # the HTTP header
    s3: S3Access | None = None
    patience: Patience = Patience()
    readers: int = 4

    def __repr__(self) -> str:
        return f"Location({self.base})"

    @classmethod
    def parse(cls, text: str, readers: int = 4) -> "Location":
        if len(text) > MAX_URI_LENGTH or not text.isprintable():
            raise SetupError(f"A path or URI must be at most {MAX_URI_LENGTH} printable characters.")
        if mistyped := ONE_SLASH.match(text):
            raise SetupError(f"A URI must begin with {mistyped[0]}/, and this one has a single slash.")
        scheme, separator, rest = text.partition("://")
        if not separator or scheme.lower() == "file":
            path = _file_path(rest) if separator else os.path.expanduser(text)  # noqa: PTH111 (pathlib's may raise)
            return cls(os.path.abspath(path), readers=readers)  # noqa: PTH100 (a link keeps its own name and folder)
        if scheme.lower() == "s3":
            if not BUCKET.fullmatch(rest.partition("/")[0]) or "?" in rest:
                raise SetupError("An S3 URI must have the form s3://BUCKET/PREFIX, with no user or query.")
            base = f"s3://{rest.rstrip('/')}"
            return cls(base, s3=S3Access.from_environment(), patience=Patience.from_environment(), readers=readers)
        if scheme.lower() in ("http", "https"):
            return replace(_parse_url(text), readers=readers)
        raise SetupError(f"{scheme[:20]}:// is not supported. Use a path, or an http://, https:// or s3:// URI.")

    @property
    def is_local(self) -> bool:
        return self.base.startswith("/")

    @property
    def is_http(self) -> bool:
        return self.base.startswith("http")

    def describe(self, name: str = "") -> str:
        """The folder, or a file in it. Safe to log."""
        return f"{self.base.rstrip('/')}/{name}" if name else self.base

    def url(self, name: str) -> str:
        return f"{self.base}/{quote(name)}{'?' if self.query else ''}{self.query}"

    def resolved(self) -> "Location":
        """With links followed, so that moving one later does not move what was pinned."""
        return replace(self, base=os.path.realpath(self.base)) if self.is_local else self

    def split(self) -> tuple["Location", str]:
        """Takes this for a file's name, and gives its folder and its name there. A root has no name."""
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
    return Location(base, parts.query, authorization, patience=Patience.from_environment())
