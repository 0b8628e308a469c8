"""Keeps calibrated weights as ordinary saves, each in a folder that is named for all that decides its values."""

import contextlib
import logging
import re
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec.structs import replace

from shardline_core.cache import cache_home, trim
from shardline_core.errors import SetupError
from shardline_core.storage.confinement import confined
from shardline_core.storage.keys import Key
from shardline_core.storage.location import Location
from shardline_core.storage.store import Store
from shardline_core.storage.stores import open_writable
from shardline_workers.checkpoints.formats.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    Manifest,
    VerifiedFile,
    check_sizes,
    decode,
)
from shardline_workers.checkpoints.saves.target import SaveRequest, begin_save
from shardline_workers.checkpoints.sources.pinned import Calibrated, Save, Tensorized
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.models.identity import identity

log = logging.getLogger("shardline")

RECIPE = 1  # goes up with any change to the values that calibration gives, so that no older result is taken for them
ENTRY = re.compile(r"calibrated-v\d+-[0-9a-f]{32}")


class CalibrationCache:
    """Names a folder or an S3 prefix. A folder drops its least recently used entries once it is past its limit."""

    def __init__(self, place: str | None, gigabytes: float) -> None:
        with confined(()):  # the server's own flag names it, and not an admin request
            self.location = Location.parse(place or f"{cache_home()}/calibrated")
        if self.location.is_http:
            raise SetupError("--calibration-cache cannot be written over HTTP. Name a folder or an s3:// URI.")
        self._limit = int(gigabytes * 1e9)

    def entry(self, weights: Weights, text: bytes) -> "CacheEntry":
        """Names the result for uncalibrated weights and a digest of their text. The TP size has no part in it."""
        source = weights.source
        key = source.key if isinstance(source, Save | Tensorized) else None
        secret = key.derive("calibration") if key else b""
        model = identity(weights.architecture), bool(weights.architecture.mtp_layers)
        decisive = (source.identity, model, weights.dtype, weights.scheme, text, secret)
        name = f"calibrated-v{RECIPE}-{sha256(msgspec.msgpack.encode(decisive)).hexdigest()[:32]}"
        folder = self.location.resolved()
        return CacheEntry(replace(folder, base=folder.describe(name)), weights, key)

    def trim(self, kept: "CacheEntry") -> None:
        """Marks an entry as just used, and removes the oldest others until the folder is within its limit."""
        if not self.location.is_local:
            return
        with contextlib.suppress(OSError):  # another server may be trimming it too, or it may be read-only
            (own := Path(kept.location.base)).touch()
            for entry in trim(own, ENTRY, self._limit):
                log.info("Removed %s, to stay within --calibration-cache-gb", entry)


class CacheEntry:
    """Locates one result. If the source is encrypted, so is this, with the same key."""

    def __init__(self, location: Location, weights: Weights, key: Key | None) -> None:
        self.location, self._weights, self._key = location, weights, key

    def find(self, verify: bool = True) -> Weights | None:
        """Returns the calibrated weights, or None if they are not there, or are damaged."""
        with open_writable(self.location) as store:
            if (data := store.read_if_there(MANIFEST, MAX_MANIFEST_BYTES)) is None:
                return None
            try:
                manifest, digest = decode(data, self._key, store.describe(MANIFEST))
                check_sizes(store, manifest.files)
                if verify and self.location.is_local:
                    _check_hashes(store, manifest, self._key)
            except SetupError as error:
                log.warning("The cached calibration is damaged, so it is made again: %s", error)
                store.delete(MANIFEST)
                return None
        assert not isinstance(self._weights.source, Calibrated)
        source = Calibrated(self.location, manifest.id, digest, self._key, self._weights.source)
        return replace(self._weights, source=source, scheme=manifest.scheme)

    def begin(self) -> SaveRequest:
        try:
            with confined(()):
                return replace(begin_save(self.location.base, "safetensors", None, False), key=self._key)
        except SetupError as error:
            raise SetupError(f"--calibration-cache cannot be used: {error}") from error


def _check_hashes(store: Store, manifest: Manifest, key: Key | None) -> None:
    for name, stored in manifest.files.items():
        file, offset = VerifiedFile(store, name, stored, key), 0
        for length, _ in stored.blocks:
            file.read(offset, length)
            offset += length
