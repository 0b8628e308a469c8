"""Reads and writes KServe's tensors, whose raw form is little-endian numbers or length-prefixed strings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from shardline_core.errors import ApiError, invalid, quote, shorten

MAX_TENSORS = 64  # in one request
MAX_ELEMENTS = 1 << 16  # in one tensor
_MAX_TOTAL_ELEMENTS = 5 * MAX_ELEMENTS  # in all of a request's
_MAX_DIMENSIONS = 8
_NUMBERS = {
    "BOOL": "?",
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}


class Tensor(Struct, frozen=True):
    """Represents one named input or output."""

    name: str
    datatype: str
    shape: list[int]
    data: list[Any]  # flat, in row-major order

    def raw(self) -> bytes:
        if self.datatype != "BYTES":
            return np.array(self.data, _NUMBERS[self.datatype]).tobytes()
        return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, self.data))


def read_tensor(name: str, datatype: str, shape: Sequence[int], contents: bytes | Sequence[Any]) -> Tensor:
    """Builds a tensor from raw bytes or from values. A dimension of -1 is whatever the contents need."""
    name = shorten(name)
    if datatype != "BYTES" and datatype not in _NUMBERS:
        raise bad_input(name, f"has the datatype {quote(datatype)}; use one of BYTES, {', '.join(_NUMBERS)}")
    if len(shape) > _MAX_DIMENSIONS:
        raise bad_input(name, f"has {len(shape)} dimensions; the limit is {_MAX_DIMENSIONS}")
    if isinstance(contents, bytes):
        contents = _split_strings(name, contents) if datatype == "BYTES" else _split_numbers(name, datatype, contents)
    if (count := len(contents)) > MAX_ELEMENTS:
        raise bad_input(name, f"has more elements than the limit of {MAX_ELEMENTS}")
    fixed = math.prod(size for size in shape if size != -1)
    if min(shape, default=0) < -1 or (count % fixed if fixed and -1 in shape else count != fixed):
        raise bad_input(name, f"has the shape {quote(list(shape))}, but {count} element(s)")
    return Tensor(name, datatype, list(shape), [_plain(name, value) for value in contents])


def check_elements(tensors: list[Tensor]) -> None:
    """Refuses a request whose inputs so far are too large together, before any more are read."""
    if (count := sum(len(tensor.data) for tensor in tensors)) > _MAX_TOTAL_ELEMENTS:
        raise invalid("inputs", f"The inputs have at least {count} elements; the limit is {_MAX_TOTAL_ELEMENTS}.")


def as_written(value: Any) -> Any:
    """Returns the shortest number that is the same in FP32, such as 0.7 for 0.699999988. It takes microseconds."""
    return float(str(np.float32(value))) if isinstance(value, float) and abs(value) < 1e38 else value


def bad_input(name: str, problem: str) -> ApiError:
    return invalid(shorten(name), f"The input {quote(name)} {problem}.")


def _split_strings(name: str, raw: bytes) -> list[bytes]:
    strings: list[bytes] = []
    end = 0
    while end < len(raw) and len(strings) <= MAX_ELEMENTS:
        start = end + 4
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise bad_input(name, "is cut short. In raw contents, each string follows its 4-byte little-endian length")
        strings.append(raw[start:end])
    return strings


def _split_numbers(name: str, datatype: str, raw: bytes) -> list[Any]:
    kind = np.dtype(_NUMBERS[datatype])
    if len(raw) % kind.itemsize:
        raise bad_input(name, f"has {len(raw)} bytes, and each {datatype} takes {kind.itemsize}")
    return list(np.frombuffer(raw, kind)[: MAX_ELEMENTS + 1].tolist())


def _plain(name: str, value: Any) -> Any:
    """Returns the value as JSON would have it, so that a request means the same over HTTP and gRPC."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            raise bad_input(name, f"is not valid UTF-8 at byte {error.start}") from None
    return value
