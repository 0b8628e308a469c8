"""A model's tokenizer and chat template, read from its own files."""

import codecs
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shardline_router.errors import shorten
from shardline_router.request import Conversation
from shardline_router.text.vocabulary import Spelling, Vocabulary
from shardline_workers.errors import SetupError, first_line

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


class TemplateError(Exception):
    """A conversation cannot be turned into a prompt. The message is for the client."""


class Tokenizer:
    """Safe to use from several threads at once."""

    def __init__(self, pretrained: Any, end_tokens: Collection[int]) -> None:
        """Wraps a tokenizer of transformers that is backed by the `tokenizers` library."""
        self._pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        # Some files keep the settings of a training run, which would silently cut or pad a prompt.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._knows_developer = "developer" in str(pretrained.chat_template)
        self.vocabulary = Vocabulary(self._backend)
        self.end_tokens = frozenset(token for token in (*end_tokens, pretrained.eos_token_id) if token is not None)

    @classmethod
    def load(cls, folder: Path, end_tokens: Collection[int]) -> "Tokenizer":
        """Reads a local folder, running none of its code. `end_tokens` are those of the model's config files."""
        # Given only a config.json, transformers would build a tokenizer with no vocabulary.
        if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
            raise SetupError(f"{folder} has no tokenizer.json. Pass --tokenizer with a hub id or folder that has one.")
        # The router shares its cores with the ranks, and only ever encodes one text at a time.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        from transformers import AutoTokenizer

        try:
            with _without_byte_order_marks(folder) as clean:
                pretrained = AutoTokenizer.from_pretrained(clean, local_files_only=True, trust_remote_code=False)
            tokenizer = cls(pretrained, end_tokens)
            if not tokenizer.encode("a", False):
                raise ValueError("its vocabulary is empty")
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise SetupError(
                f"Cannot load the tokenizer in {folder}: {first_line(error).rstrip('.')}. "
                "Repair its files, or pass --tokenizer with another."
            ) from error
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch calls release the GIL.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens

    def encode_with_offsets(self, text: str) -> tuple[list[int], Spelling]:
        """Like `encode` with special tokens, and says where each token starts in the text as it was written."""
        encoding = self._backend.encode_batch([text])[0]
        offsets: list[int] = []
        covered = 0
        for start, end in encoding.offsets:
            # A span may leave out its leading spaces, share a character with the last, or be empty for an added token.
            offsets.append(min(start, covered) if end else covered)
            covered = max(covered, end)
        return encoding.ids, Spelling(text, offsets)

    def render(self, conversation: Conversation) -> str:
        if not self._pretrained.chat_template:
            raise TemplateError(
                "The model has no chat template. Use /v1/completions, or serve it with a --tokenizer that has one."
            )
        messages = []
        for message in conversation.messages:
            role = "system" if message.role == "developer" and not self._knows_developer else message.role
            messages.append(
                {"role": role, "content": message.content} | ({"name": message.name} if message.name else {})
            )
        try:
            text: str = self._pretrained.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=conversation.add_generation_prompt
            )
        except Exception as error:  # a template is a program, and may raise anything
            reason = shorten(first_line(error), 300)
            raise TemplateError(f"The model's chat template refused the messages: {reason}") from error
        return text


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in if an editor has marked some of its files, which transformers cannot read."""
    marked = [path for path in folder.iterdir() if path.suffix in _TEXT_SUFFIXES and _has_mark(path)]
    if not marked:
        yield folder
        return
    with TemporaryDirectory(prefix="shardline-tokenizer-") as name:
        for path in folder.iterdir():
            if path in marked:
                Path(name, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(name, path.name).symlink_to(path.absolute())
        yield Path(name)


def _has_mark(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
