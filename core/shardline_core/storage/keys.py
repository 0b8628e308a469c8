"""Reads and writes the key files of encrypted checkpoints."""

import hmac
import json
import os
import re
import secrets
from base64 import b64decode
from pathlib import Path

from msgspec import Struct

from shardline_core.errors import SetupError
from shardline_core.storage.confinement import OutsideError
from shardline_core.storage.location import Location
from shardline_core.storage.store import MissingError
from shardline_core.storage.stores import open_store

KEY_BYTES = 32
MAX_FILE_BYTES = 4096
KEY_TEXT = re.compile(r"[0-9a-fA-F]{64}|[\w+/-]{43}=", re.ASCII)


class KeyNeededError(SetupError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is encrypted, and no key was given. Name its key file with --key-file.")


class WrongKeyError(SetupError):
    """Reports that the checkpoint was encrypted with another key."""


class Key(Struct, frozen=True):
    secret: bytes

    def __repr__(self) -> str:
        return "Key(...)"

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self.secret, f"shardline {purpose}".encode(), "sha256")


def read_key(key_file: str) -> Key:
    """Reads a key from a path or URI. The file holds 32 bytes in hexadecimal, in base64, or raw as vLLM writes them."""
    if not key_file.strip():
        raise SetupError("The key file's name is empty. Name a file, or leave it out.")
    folder, name = Location.parse(key_file).split()
    try:
        with open_store(folder) as store:
            data = store.read(name, MAX_FILE_BYTES)
    except (MissingError, OutsideError) as error:
        if KEY_TEXT.fullmatch(key_file):  # it is a secret, so the error must not quote it
            raise SetupError("A key was given in place of a key file. Put it in a file, and name that.") from None
        raise SetupError(f"The key file {error}") from None
    if len(data) == KEY_BYTES:
        return Key(data)
    text = "".join(data.decode(json.detect_encoding(data), "replace").split())
    if KEY_TEXT.fullmatch(text):
        return Key(b64decode(text, b"-_") if text.endswith("=") else bytes.fromhex(text))
    if data[KEY_BYTES:] in (b"\n", b"\r\n"):
        return Key(data[:KEY_BYTES])
    raise SetupError(
        f"The key file {folder.describe(name)} holds no key: that is {KEY_BYTES} bytes, raw, in hexadecimal or in "
        "base64. Make one with 'shardline admin keygen'."
    )


def new_key_text() -> str:
    return secrets.token_hex(KEY_BYTES) + "\n"


def write_new_key(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise SetupError(f"{path} exists, and a key is never overwritten. Name another file.") from None
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}.") from error
    try:
        with os.fdopen(descriptor, "w") as file:
            file.write(new_key_text())
            file.flush()
            os.fsync(descriptor)
    except OSError as error:
        path.unlink()
        raise SetupError(f"{path} cannot be written: {error.strerror}.") from error
