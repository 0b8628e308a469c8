"""Turns the --kv-store flags into all that a replica on any node needs to open the store."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from shardline_core.cache import build_digest
from shardline_core.errors import SetupError
from shardline_core.settings import DeploymentSettings
from shardline_core.storage.confinement import confined
from shardline_core.storage.keys import Key, read_key
from shardline_core.storage.location import Location

SUBFOLDER = "shardline-kv"  # holds the blocks, so that the folder that the user names may hold other things too
READERS = 8
ATTEMPTS = 2  # a block is worth no more, since it can be recomputed


class KvStoreSpec(Struct, frozen=True):
    location: Location
    limit: int  # in bytes
    key: Key | None = None
    build: bytes = b""  # names the server's code. Another build may compute other bits, so its blocks are misses

    @classmethod
    def of(cls, settings: DeploymentSettings) -> "KvStoreSpec | None":
        """Reads the flags, the key and S3's variables, or returns None if there is to be no store."""
        place = (settings.kv_store or "").strip()
        if place.lower() in ("", "off") or not settings.kv_store_gb:
            return None
        try:
            location = Location.parse(place, READERS)
        except SetupError as error:
            raise SetupError(f"--kv-store is not valid. {error}") from None
        if location.is_http:
            raise SetupError(f"--kv-store {location.describe()} cannot be written. Name a folder or an s3:// URI.")
        if location.is_local and Path(location.base).is_file():
            raise SetupError(f"--kv-store {location.describe()} is a file. Name a folder or an s3:// URI.")
        retry = replace(location.retry, attempts=min(location.retry.attempts, ATTEMPTS))
        key_file = settings.key_file if settings.kv_key_file is None else settings.kv_key_file
        with confined(()):  # `added_model` checks the places that /admin names; the server's own may be anywhere
            key = None if key_file is None else read_key(key_file)
        location = replace(location, base=location.describe(SUBFOLDER), retry=retry, roots=())
        return cls(location, int(settings.kv_store_gb * 1e9), key, build_digest())
