"""Records one request's id and outcome. It imports nothing heavy, because the command line imports it."""

import logging
import re
import secrets
import time
from contextvars import ContextVar
from urllib.parse import quote

from msgspec import Struct, field

REQUEST_LOGGER = "shardline_router.requests"
REQUEST_ID_HEADER = "X-Request-Id"
BACKGROUND_HEADER = "X-Shardline-Background"
IGNORED_HEADER = "X-Shardline-Ignored"
DEFAULT_KEY = "default"  # the name of --api-key
CANCELLED = 499  # nginx's status for a client that went away

_SANE_ID = re.compile(r"[A-Za-z0-9._:;/+=@-]{1,128}")
_MAX_IGNORED_NAME = 64  # characters
_MAX_IGNORED_BYTES = 1024  # of the header, since nginx takes only 4 KiB of headers by default
_MAX_IGNORED_LOGGED = 256  # distinct names in a process's life
_MORE = "..."
_logged_ignored: set[str] = set()

logger = logging.getLogger(REQUEST_LOGGER)
current: ContextVar["Trace | None"] = ContextVar("trace", default=None)
followed_model = ContextVar("model", default="")  # the one that the current task follows, if it serves no request


class Trace(Struct, eq=False):
    """Gathers what a request's log line and metrics will say."""

    id: str
    route: str  # a pattern of ours, and never a client's text
    began: float
    status: int = 200  # that of its error, even if a stream had begun with 200
    code: str | None = None
    model: str = ""  # the main name of its model, once that is known, and never a client's text
    replica: str | None = None  # the last that it was sent to
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token_seconds: float | None = None
    failovers: int = 0
    key: str = ""  # the name of the API key that it came with, and never the key
    background: bool = False  # it takes only the capacity that interactive requests leave
    body_bytes: int = 0  # once decompressed
    ignored: list[str] = field(default_factory=list)  # its fields and schema keywords that had no effect

    @classmethod
    def begin(cls, route: str, given_id: object = None) -> "Trace":
        """Starts a trace. The client's id is kept if it is safe to repeat in a header and a log."""
        kept = isinstance(given_id, str) and _SANE_ID.fullmatch(given_id)
        return cls(kept[0] if kept else f"req-{secrets.token_hex(8)}", route, time.monotonic())

    @property
    def tag(self) -> dict[str, str]:
        """Gives the `extra` for a log line about this request that is written outside its own task."""
        return {"request_id": self.id, "model": self.model}

    @property
    def headers(self) -> dict[str, str]:
        """Gives the headers that every reply to this request has."""
        return {REQUEST_ID_HEADER: self.id} | ({IGNORED_HEADER: ", ".join(self.ignored)} if self.ignored else {})

    def abandon(self) -> None:
        if self.status == 200:
            self.status, self.code = CANCELLED, "cancelled"

    def log(self, seconds: float) -> None:
        """Writes the request's last log line. An error's message is left out, since it may quote the request."""
        failed = self.status >= 400 and self.status != CANCELLED
        level = logging.ERROR if self.status == 500 else logging.WARNING if failed else logging.INFO
        if not logger.isEnabledFor(level):
            return
        fields = {"route": self.route, "status": self.status, "code": self.code, "seconds": round(seconds, 4)}
        line = " ".join(filter(None, [self.route, str(self.status), self.code, f"in {seconds:.3f} s"]))
        if self.key:
            fields["key"] = self.key
        if self.replica:
            counts = f"{self.prompt_tokens} tokens in ({self.cached_tokens} cached), {self.completion_tokens} out"
            line += f" on {self.replica}: {counts if self.prompt_tokens else 'it had not started'}"
            fields |= {name: getattr(self, name) for name in _GENERATION_FIELDS}
        if self.first_token_seconds is not None:
            line += f", the first after {self.first_token_seconds:.3f} s"
            fields["first_token_seconds"] = round(self.first_token_seconds, 4)
        if self.failovers:
            line += f", {self.failovers} failover(s)"
        if self.key not in ("", DEFAULT_KEY):
            line += f", for the key {self.key}"
        logger.log(level, "%s", line, extra={**self.tag, "fields": fields})


def current_key() -> str:
    """Returns the name of the current request's API key, which is empty if it came with none."""
    return trace.key if (trace := current.get()) else ""


def in_background() -> bool:
    return bool((trace := current.get()) and trace.background)


def ignore(name: str) -> None:
    """Records that a field or a schema keyword of the current request has no effect, for the reply's header.

    The name is a client's text, so it is shortened and percent-encoded. A list that grows too long ends with "...".
    """
    if (trace := current.get()) is None or trace.ignored[-1:] == [_MORE]:
        return
    name = quote(name[:_MAX_IGNORED_NAME], safe="[]$/:*", errors="replace") or '""'
    if name in trace.ignored or name == _MORE:
        return
    fits = len(", ".join([*trace.ignored, name, _MORE])) <= _MAX_IGNORED_BYTES
    trace.ignored.append(name if fits else _MORE)
    if name not in _logged_ignored and len(_logged_ignored) < _MAX_IGNORED_LOGGED:
        _logged_ignored.add(name)
        logging.getLogger(__name__).warning("A request has %s, which has no effect. This is logged only once", name)


_GENERATION_FIELDS = ("replica", "prompt_tokens", "cached_tokens", "completion_tokens", "failovers")
