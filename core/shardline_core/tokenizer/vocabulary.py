"""Keeps the bytes of every token, so that decoding one costs the same however long the reply is."""

import codecs
import re
from collections.abc import Iterable
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct

from shardline_core.messages import Lexicon

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ANCHOR = "a"  # decoded ahead of a token, so that a decoder does not treat it as the start of a text


class Spelling(Struct, frozen=True):
    """Holds a text, and the index of the character at which each of its tokens starts."""

    text: str
    offsets: list[int]


class Utf8Stream:
    """Decodes bytes as they come, holding back a character until its last byte. Broken ones become U+FFFD."""

    def __init__(self) -> None:
        self._pending = b""
        self._length = 0

    def feed(self, data: bytes) -> tuple[int, str]:
        """Returns the offset of the character that `data` starts in, and the characters that it completes."""
        broken = self.flush() if self._pending and data and not 0x80 <= data[0] < 0xC0 else ""
        offset = self._length
        data = self._pending + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        self._length += len(text)
        return offset, broken + text

    def flush(self) -> str:
        text, self._pending = self._pending.decode(errors="replace"), b""
        self._length += len(text)
        return text


class Vocabulary:
    """Maps token ids to their bytes."""

    def __init__(self, backend: Any) -> None:
        """Reads a `tokenizers.Tokenizer`. Its kind is told by what its decoder does, since decoders nest."""
        decode = backend.decoder.decode if backend.decoder else " ".join
        byte_level = _byte_level_alphabet() if decode([_ANCHOR, "\u0120"]) == _ANCHOR + " " else None
        byte_fallback = decode([_ANCHOR, "<0x41>"]) == _ANCHOR + "A"

        def to_bytes(piece: str) -> bytes:
            if byte_level:
                try:
                    return piece.translate(byte_level).encode("latin-1")
                except UnicodeEncodeError:
                    pass
            if byte_fallback and (match := _BYTE_TOKEN.fullmatch(piece)):
                return bytes.fromhex(match[1])
            return str(decode([_ANCHOR, piece])).removeprefix(_ANCHOR).encode()

        self._bytes = {token: to_bytes(piece) for piece, token in backend.get_vocab(with_added_tokens=False).items()}
        added = backend.get_added_tokens_decoder()
        for token, entry in added.items():
            self._bytes[token] = entry.content.encode() if byte_level or entry.special else to_bytes(entry.content)
        self._special = frozenset(token for token, entry in added.items() if entry.special)
        self._lexicons: dict[int, Lexicon] = {}
        self.added = {entry.content: token for token, entry in added.items()}
        word_pieces = decode([_ANCHOR, "##" + _ANCHOR]) == 2 * _ANCHOR
        self._drops_first_space = word_pieces or decode(["\u2581" + _ANCHOR]) == _ANCHOR

    def bytes_of(self, token: int) -> bytes:
        """Returns a token's bytes, which are empty for an id that only pads the model's vocabulary."""
        return self._bytes.get(token, b"")

    def reply_bytes(self, token: int) -> bytes:
        """Returns what a token adds to a reply, where special tokens are not shown."""
        return b"" if token in self._special else self._bytes.get(token, b"")

    def is_special(self, token: int) -> bool:
        return token in self._special

    def lexicon(self, size: int) -> Lexicon:
        """Returns the lexicon for a model with that many token ids."""
        if size not in self._lexicons:
            tokens = msgspec.msgpack.encode([self._bytes.get(token, b"") for token in range(size)])
            special = tuple(sorted(token for token in self._special if token < size))
            self._lexicons[size] = Lexicon(sha256(tokens + repr(special).encode()).digest(), tokens, special)
        return self._lexicons[size]

    def label(self, token: int) -> str:
        """Returns a token's name in logprobs. Parts of characters are written as OpenAI does, to stay distinct."""
        data = self.bytes_of(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def spell(self, tokens: Iterable[int]) -> Spelling:
        """Decodes a whole text, with its special tokens and without SentencePiece's leading space."""
        stream = Utf8Stream()
        parts: list[str] = []
        offsets: list[int] = []
        for token in tokens:
            data = self.bytes_of(token)
            offset, text = stream.feed(data.removeprefix(b" ") if self._drops_first_space and not offsets else data)
            offsets.append(offset)
            parts.append(text)
        return Spelling("".join(parts) + stream.flush(), offsets)


def _byte_level_alphabet() -> dict[int, int]:
    """Translates only GPT-2's characters to Latin-1. Printable bytes are themselves, and the rest start at U+0100."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: byte for byte in printable} | dict.fromkeys(others, 0xFFFD) | dict(enumerate(others, 0x100))
