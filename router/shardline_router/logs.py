"""Writes the log to stderr as text or JSON lines. A line names the request and the model that it is about."""

import contextlib
import json
import logging
import select
import sys
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from shardline_router.metrics.trace import REQUEST_LOGGER, current, followed_model

_REQUEST_LEVELS = {"all": logging.INFO, "failed": logging.WARNING, "none": logging.CRITICAL}
_STDERR = 2
_WRITE_SECONDS = 0.1


class TextLines(logging.Formatter):
    """Formats a record as its time, its request id, its model and its message."""

    shows_models = False  # only a server with several does

    def formatMessage(self, record: logging.LogRecord) -> str:
        tag = f"[{request_id}] " if (request_id := _request_id(record)) else ""
        tag += f"router {record.router}: " if hasattr(record, "router") else ""
        tag += f"{model}: " if self.shows_models and (model := _model(record)) else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {tag}{record.message}"


class JsonLines(logging.Formatter):
    """Formats a record as JSON, all in ASCII so that it is one line to any reader."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": _request_id(record),
            "model": _model(record),
            "router": getattr(record, "router", None),
            **getattr(record, "fields", {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else record.exc_text,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None}, default=str)


class CurrentStderr(logging.Handler):
    """Looks sys.stderr up for each line, as a progress bar replaces it while it shows.

    A pipe that is closed, or that nobody reads, must not stop the server. Lines are dropped until it has room.
    """

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError, ValueError):
            if not select.select([], [_STDERR], [], 0 if self._dropped else _WRITE_SECONDS)[1]:
                self._dropped += 1
                return
            if self._dropped:
                message, self._dropped = f"{self._dropped} line(s) were dropped while the log was not being read", 0
                self._write(logging.LogRecord("shardline", logging.WARNING, "", 0, message, None, None), request_id="")
            self._write(record)

    def _write(self, record: logging.LogRecord, **extra: str) -> None:
        record.__dict__.update(extra)
        sys.stderr.write(self.format(record) + "\n")
        sys.stderr.flush()


def configure_logs(form: str = "text", requests: str = "all", file: Path | None = None) -> None:
    """Sets up logging, or sets it up again. A detached router logs to `file` in place of stderr."""
    handler = (
        RotatingFileHandler(file, "a", 64 << 20, 3, "utf-8", errors="backslashreplace") if file else CurrentStderr()
    )
    handler.setFormatter(JsonLines() if form == "json" else TextLines())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(form == "json")
    for name in ("shardline", "shardline_router"):
        logging.getLogger(name).setLevel(logging.INFO)
    logging.getLogger(REQUEST_LOGGER).setLevel(_REQUEST_LEVELS[requests])


def log_last_error(message: str) -> None:
    """Writes the line that a command ends with when it fails."""
    if any(isinstance(handler.formatter, JsonLines) for handler in logging.getLogger().handlers):
        logging.getLogger("shardline").critical("%s", message)
    else:
        print(f"error: {message}", file=sys.stderr, flush=True)


def log_attributes(record: logging.LogRecord) -> dict[str, object]:
    """Returns what another process needs in order to log a record that has been formatted here."""
    kept = {name: getattr(record, name) for name in ("name", "levelno", "levelname", "created", "exc_text")}
    context = {"request_id": _request_id(record), "model": _model(record), "fields": getattr(record, "fields", {})}
    return kept | context | {"msg": record.message.encode(errors="backslashreplace").decode()}


def _request_id(record: logging.LogRecord) -> str | None:
    """Returns the request id that the record names, or else that of the task which logs."""
    trace = current.get()
    return getattr(record, "request_id", trace.id if trace else None) or None


def _model(record: logging.LogRecord) -> str | None:
    """Returns the model that the record names, or else that of the task which logs."""
    trace = current.get()
    return getattr(record, "model", trace.model if trace else followed_model.get()) or None
