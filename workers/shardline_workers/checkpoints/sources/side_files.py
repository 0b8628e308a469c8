"""Reads a model's side files, which are its config and its tokenizer."""

import tempfile
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

from shardline_core.errors import SetupError
from shardline_core.storage.disk import writing
from shardline_core.storage.holds import sweep_on_exit
from shardline_core.storage.store import Store
from shardline_workers.checkpoints.formats.manifest import MAX_SIDE_FILE_BYTES

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # they say how images are prepared
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"  # no request can choose another template of that folder
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "merges.txt",
    "tekken.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",  # a multimodal model's processor may hold the only template
    TOOL_TEMPLATE,
)


def read_side_files(store: Store, names: Iterable[str]) -> dict[str, bytes]:
    """Reads those of the named files that exist."""
    files = {name: data for name in names if (data := store.read_if_there(name, MAX_SIDE_FILE_BYTES)) is not None}
    if sum(map(len, files.values())) > MAX_SIDE_FILE_BYTES:
        raise SetupError(f"The config and tokenizer in {store.describe()} have over {MAX_SIDE_FILE_BYTES:,} bytes.")
    return files


class SideFolder:
    """Keeps side files in a folder for as long as this object lives, since transformers reads only folders."""

    def __init__(self, files: dict[str, bytes], original: Path | None) -> None:
        self._files = files
        self._original = original
        self._copy: Path | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return SideFolder, (self._files, self._original)

    @property
    def path(self) -> Path:
        """The original folder while its files are unchanged, and otherwise a private copy."""
        with self._lock:
            if self._copy is None:
                if self._original and self._holds_them(self._original):
                    return self._original
                self._copy = self._make_copy()
            return self._copy

    def _holds_them(self, folder: Path) -> bool:
        try:
            return folder.is_dir() and all((folder / name).read_bytes() == data for name, data in self._files.items())
        except OSError:
            return False

    def _make_copy(self) -> Path:
        with writing(f"A copy of the tokenizer in {tempfile.gettempdir()}", "Make room, or set TMPDIR"):
            folder = Path(tempfile.mkdtemp(prefix="shardline-tokenizer-"))
            weakref.finalize(self, sweep_on_exit(folder).communicate, b"\n")  # the files may have been encrypted
            for name, data in self._files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(data)
        return folder
