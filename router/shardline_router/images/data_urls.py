"""Reads the file in a `data:` URL, without ever holding the GIL for long."""

import binascii
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from shardline_core.tokenizer.conversation import ChatImage
from shardline_router.limits import MAX_IMAGE_BYTES
from shardline_router.processing.prompt_images import bad_image

_SCHEME = re.compile(r"\s{0,16}data:", re.IGNORECASE)
_HEAD = re.compile(_SCHEME.pattern + r"[^,]{0,1024}?(?P<base64>; ?base64 ?)?,", re.IGNORECASE)
_RUN_CHARACTERS = 256 << 10
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SKIPPED = b" \t\r\n="  # `base64` and MIME wrap their lines, and some encoders leave out the padding


def is_data_url(url: str) -> bool:
    return bool(_SCHEME.match(url))


def read_data_url(image: ChatImage) -> bytes:
    """Returns the file, or raises ApiError. The media type is not read, since clients often give the wrong one."""
    if not (head := _HEAD.match(image.url)):
        raise bad_image(image, "has a data: URL with no comma. Write it as data:image/png;base64,DATA")
    runs, pieces, size = _unquoted(image.url, head.end()), [], 0
    try:
        for piece in _from_base64(runs) if head["base64"] else runs:
            pieces.append(piece)
            check_file_size(image, size := size + len(piece))
    except binascii.Error:
        raise bad_image(image, "is not valid base64") from None
    return b"".join(pieces)


def check_file_size(image: ChatImage, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise bad_image(image, f"has more than {MAX_IMAGE_BYTES} bytes, which is the limit")


def _unquoted(url: str, start: int) -> Iterator[bytes]:
    while start < len(url):
        end = start + _RUN_CHARACTERS
        if (escape := url.find("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(url[start:end])
        start = end


def _from_base64(runs: Iterator[bytes]) -> Iterator[bytes]:
    left = b""
    for run in runs:
        text = left + run.translate(_FROM_URL_SAFE, _SKIPPED)
        whole = len(text) - len(text) % 4
        yield binascii.a2b_base64(text[:whole], strict_mode=True)
        left = text[whole:]
    yield binascii.a2b_base64(left + b"=" * (-len(left) % 4), strict_mode=True)
