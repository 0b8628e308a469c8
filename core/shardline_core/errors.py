"""Defines the errors that operators and clients see."""

import re
import reprlib

# A URL's password and its query, which is where a signed one keeps its signature.
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?\S*=[^\s\"']*")


class SetupError(Exception):
    """Reports a fault in a flag, a file or a machine: what was wrong, with the value, and what to do."""

    def __reduce__(self) -> tuple[object, ...]:
        return SetupError, (str(self),)  # a subclass's constructor would word the message a second time


class ApiError(Exception):
    """Reports a refused or failed request. `param` names the input at fault; `code` is for programs to match."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param

    def __reduce__(self) -> tuple[object, ...]:
        return ApiError, (self.status, self.code, self.message, self.param)


def invalid(param: str | None, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, message, param)


def missing(param: str) -> ApiError:
    return invalid(param, f"{param} is required.", "missing_required_parameter")


def overloaded(reason: str) -> ApiError:
    return ApiError(429, "overloaded", f"The server is full: {reason}. Try again shortly.")


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The server is shutting down.")


def quote(value: object) -> str:
    """Returns a client's value, short and printable enough to repeat in a message."""
    return reprlib.repr(value) if not isinstance(value, str) else repr(shorten(value))


def shorten(text: str, length: int = 80) -> str:
    return text if len(text) <= length else text[:length] + "..."


def first_line(error: BaseException) -> str:
    """Cuts a library's error down to one line, to fit in one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0] if lines else type(error).__name__


def without_secrets(text: str) -> str:
    return _URL_SECRETS.sub("", text) if "://" in text else text
