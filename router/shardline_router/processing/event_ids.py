"""Defines the id of a stream's event, which holds all that any router needs to go on after that event.

An id is HEAD.SENT.CHOICE.PART.MARKS.CHECK. No router keeps anything of a stream: the same request with the same seed
gives the same tokens, so the id only has to say how far each choice had come, and to prove that it came the same way.
"""

import re
import secrets
import struct
import time
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress

from msgspec import Struct, field
from msgspec.structs import astuple

from shardline_core.errors import ApiError, invalid, quote
from shardline_router.limits import MAX_SEQUENCES

HEADER = "Last-Event-ID"
FORMAT = 1  # a router refuses the ids of any other
DIGEST_BYTES, NONCE_BYTES = 4, 12
_HEAD = struct.Struct(f"<B{NONCE_BYTES}sIQ{DIGEST_BYTES}s{DIGEST_BYTES}s")
_ID = re.compile(r"([\w-]{44})\.(\d{1,12})\.((\d{1,4})\.(\d{1,12})\.([\w,=-]+))\.([0-9a-f]{1,8})", re.ASCII)
_PLAIN_MARKS = 16  # more are compressed, since every event repeats them
_PACKED = "z"
_MULTIPLIER, _MASK = 0x01000193, 0xFFFFFFFF


class StreamHead(Struct, frozen=True):
    """Holds what is the same in all of a stream's ids."""

    nonce: bytes = field(default_factory=lambda: secrets.token_bytes(NONCE_BYTES))  # the reply's own ids come from it
    created: int = field(default_factory=lambda: int(time.time()))
    seed: int = 0  # of its first prompt
    request: bytes = b""  # these two are digests
    weights: bytes = b""

    def encode(self) -> bytes:
        return urlsafe_b64encode(_HEAD.pack(FORMAT, *astuple(self)))


class Position:
    """Says how far each choice has come, and keeps a checksum of its tokens that no order of the choices changes.

    A choice's mark is twice its number of tokens, plus one once it has finished.
    """

    def __init__(self, choices: int) -> None:
        self.marks, self._hashes, self._total = [0] * choices, [0] * choices, 0

    def advance(self, choice: int, tokens: list[int], finished: bool) -> None:
        before = value = self._hashes[choice]
        for token in tokens:
            value = ((value ^ token) + choice + 1) * _MULTIPLIER & _MASK
        self._hashes[choice] = value
        self._total ^= before ^ value
        self.marks[choice] += 2 * len(tokens) + finished

    def encode(self, choice: int, part: int) -> bytes:
        """Returns the end of the id of the `part`th event since the latest advance, which was that choice's."""
        if len(marks := self.marks) == 1:
            place = b"%d.%d.%d" % (choice, part, marks[0])
        else:
            place = b"%d.%d.%b" % (choice, part, _encode_marks(marks))
        return b"%b.%x" % (place, zlib.crc32(place, self._total))

    def reached(self, event: "EventId") -> bool:
        return self.marks == event.marks and zlib.crc32(event.place, self._total) == event.check


class EventId(Struct, frozen=True):
    """Names the last event that a client has."""

    head: StreamHead
    sent: int  # how many events it has, with pings
    choice: int
    part: int
    marks: list[int]
    place: bytes  # the last three as they were written, which `check` covers together with the tokens
    check: int

    @classmethod
    def parse(cls, text: str) -> "EventId":
        if match := _ID.fullmatch(text):
            head, sent, place, choice, part, marks, check = match.groups()
            with suppress(ValueError, struct.error, zlib.error):
                (version, *fields), counts = _HEAD.unpack(urlsafe_b64decode(head)), _decode_marks(marks)
                if version == FORMAT and int(choice) < len(counts):
                    stream = StreamHead(*fields)
                    return cls(stream, int(sent), int(choice), int(part), counts, place.encode(), int(check, 16))
        raise bad_id(f"{HEADER} must be the id of an event that this server streamed; got {quote(text)}.")


class Stream(Struct, frozen=True):
    """Asks for a reply whose events have ids, and says where to begin."""

    api: str  # an id is of no use in another, whose events differ
    after: EventId | None = None
    tokens: tuple[list[int], ...] = ()  # by choice, any that the client kept, and that need not be generated again


def bad_id(message: str) -> ApiError:
    return invalid(HEADER, message, "invalid_event_id")


def _encode_marks(marks: list[int]) -> bytes:
    if len(marks) <= _PLAIN_MARKS:
        return ",".join(map(str, marks)).encode()
    return _PACKED.encode() + urlsafe_b64encode(zlib.compress(struct.pack(f"<{len(marks)}I", *marks), 1))


def _decode_marks(text: str) -> list[int]:
    if not text.startswith(_PACKED):
        return [abs(int(each)) for each in text.split(",")]
    data = zlib.decompressobj().decompress(urlsafe_b64decode(text.removeprefix(_PACKED)), 4 * MAX_SEQUENCES)
    return [mark for (mark,) in struct.iter_unpack("<I", data)]
