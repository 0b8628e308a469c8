"""The error that a person can fix by changing a flag, a file or a machine."""

import re

# A URL's password and its query, which is where a signed one keeps its signature.
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?\S*=[^\s\"']*")


class SetupError(Exception):
    """Its message is the whole report: what was wrong, with the value, and what to do."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0] if lines else type(error).__name__


def without_secrets(text: str) -> str:
    return _URL_SECRETS.sub("", text) if "://" in text else text
