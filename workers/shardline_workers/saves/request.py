"""What passes between the server and the ranks during a save."""

from msgspec import Struct

from shardline_workers.saves.manifest import Format, StoredFile, StoredTensor
from shardline_workers.storage.keys import Key
from shardline_workers.storage.location import Location


class SaveRequest(Struct, frozen=True, kw_only=True):
    id: str
    location: Location
    format: Format
    key: Key | None
    overwrite: bool
    stale: tuple[str, ...]  # files of earlier saves, finished or not, to delete once this one is whole
    made_folder: bool


class ShardRecord(Struct, frozen=True, kw_only=True):
    """What one rank wrote. Its tensors have their whole shapes, and only this rank's pieces."""

    rank: int
    files: dict[str, StoredFile]
    tensors: dict[str, StoredTensor]
    shared_heads: dict[str, str]  # each output head that this rank holds as its embedding, and that embedding

    def __repr__(self) -> str:
        return f"ShardRecord(rank={self.rank}, files={list(self.files)})"

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files.values())


class Saved(Struct, frozen=True, kw_only=True):
    target: str  # safe to log
    bytes: int
    format: Format
    encrypted: bool
    files: int
