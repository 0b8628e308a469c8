"""Loads a model's tokenizer and chat template from its own files."""

import codecs
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from hashlib import file_digest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import tokenizers
from msgspec import Raw, Struct
from msgspec.structs import replace

from shardline_core.cache import StartCache
from shardline_core.errors import SetupError, first_line, quote
from shardline_core.tokenizer.conversation import Conversation
from shardline_core.tokenizer.probes import TOOLS, chat
from shardline_core.tokenizer.remote_code import TIKTOKEN_FILE, kimi_tokenizer, missing_template
from shardline_core.tokenizer.styles import END, style_of
from shardline_core.tokenizer.template import ChatTemplate, TemplateError
from shardline_core.tokenizer.vocabulary import Spelling, Vocabulary

VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", TIKTOKEN_FILE),
    *("vocab.txt", "sentencepiece.bpe.model"),  # BERT's and XLM-RoBERTa's
)
_TEXT_SUFFIXES = (".json", ".jinja", ".txt")
_TOKENIZER_SUFFIXES = frozenset((*_TEXT_SUFFIXES, ".model", ".tiktoken", ".spm", ".codes"))
_PROCESSORS = "chat_template.json"  # the file, and our name, of a processor's template. The tokenizer's may lack images


class TokenizerData(Struct, frozen=True):
    """Holds a loaded tokenizer as plain data. Loading its files imports torch; using this does not."""

    backend: str  # the `tokenizers` library's JSON
    split_special_tokens: bool  # which that JSON leaves out
    special_tokens: tuple[tuple[str, str], ...]  # by the names that chat templates know them by
    templates: tuple[tuple[str, str], ...]  # by name
    end_tokens: frozenset[int]
    response_template: bytes = b"null"  # in JSON
    token_types: bool = False  # its model is told which text of a pair each token belongs to
    truncates_left: bool = False


class SpecialTokens(Struct, frozen=True):
    """Holds the tokens that a tokenizer puts around a text, or around and between the two texts of a pair."""

    head: list[int]
    tail: list[int]
    middle: list[int] = []
    second: int | None = None  # how far after the first text the tokens of type 1 begin, if there are any

    def __len__(self) -> int:
        return len(self.head) + len(self.middle) + len(self.tail)


class Tokenizer:
    """Encodes text, from any thread. Its parts are built on first use, so it is cheap to pass on."""

    def __init__(self, data: TokenizerData) -> None:
        self._data, self.end_tokens, self.truncates_left = data, data.end_tokens, data.truncates_left
        self._templates: dict[tuple[str, str], ChatTemplate] = {}  # by name and image marker

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._data,)

    @classmethod
    def wrap(cls, pretrained: Any, end_tokens: Collection[int], chat_template: str | None = None) -> "Tokenizer":
        """Takes a tokenizer of transformers that is backed by the `tokenizers` library."""
        backend = pretrained.backend_tokenizer
        sources = (pretrained.chat_template if chat_template is None else chat_template) or {}
        named = sources if isinstance(sources, dict) else {"default": sources}
        ends = {*end_tokens, pretrained.eos_token_id}
        for style in filter(None, map(style_of, named.values())):
            ends |= set(map(backend.token_to_id, style.ends))
            if style.channels:  # some GGUF files say that a reply ends with its first message
                ends.discard(backend.token_to_id(END))
        special = tuple(pretrained.special_tokens_map.items())
        # A response template describes the replies to the checkpoint's own chat template.
        described = getattr(pretrained, "response_template", None) if chat_template is None else None
        data = TokenizerData(
            backend=backend.to_str(),
            split_special_tokens=backend.encode_special_tokens,
            special_tokens=special,
            templates=tuple(named.items()),
            end_tokens=frozenset(token for token in ends if token is not None),
            response_template=msgspec.json.encode(described),
            token_types="token_type_ids" in pretrained.model_input_names,
            truncates_left=pretrained.truncation_side == "left",
        )
        return cls(data)

    @classmethod
    def load(cls, folder: Path, end_tokens: Collection[int], chat_template: str | None = None) -> "Tokenizer":
        """Reads a local folder, running none of its code, and refuses a tokenizer or template that does not work.

        `end_tokens` are those of the model's config files. `chat_template` replaces the folder's, with none if empty.
        """
        # Given only a config.json, transformers would build a tokenizer with no vocabulary.
        if not any((folder / name).is_file() for name in VOCABULARY_FILES):
            raise SetupError(f"{folder} has no tokenizer.json. Pass --tokenizer with a hub id or folder that has one.")
        try:
            with _without_byte_order_marks(folder) as clean:
                data = cls.wrap(_pretrained(clean), end_tokens, chat_template)._data
                with suppress(OSError, ValueError, LookupError, TypeError):  # text is served without it
                    if chat_template is None:
                        data = replace(data, templates=(*data.templates, (_PROCESSORS, _processors_template(clean))))
                tokenizer = cls(replace(data, backend=_as_trained(data.backend, clean / "tokenizer.json")))
            tokenizer._check_round_trip()
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise SetupError(
                f"Cannot load the tokenizer in {folder}: {first_line(error).rstrip('.')}. "
                "Repair its files, or pass --tokenizer with another."
            ) from error
        for name in sorted(dict(data.templates).keys() & {"default", "tool_use"}):
            if fault := tokenizer._template(name).find_fault(with_tools=name == "tool_use"):
                raise SetupError(
                    f"--chat-template {fault}"
                    if chat_template
                    else f"The {name} chat template in {folder} {fault.rstrip('.')}. "
                    "Repair its files, or pass --chat-template with another."
                )
        return tokenizer

    @classmethod
    def load_cached(
        cls, cache: StartCache, folder: Path, end_tokens: Collection[int], chat_template: str | None = None
    ) -> "Tokenizer":
        """Does what `load` does, without importing transformers if it has loaded the same files before."""
        data = cache.remember(
            "tokenizer",
            TokenizerData,
            lambda: (_contents(folder), sorted(end_tokens), chat_template),
            lambda: cls.load(folder, end_tokens, chat_template)._data,
        )
        return cls(data)

    def _check_round_trip(self) -> None:
        """Refuses a tokenizer that loses spaces, as one does whose parts belong to different kinds."""
        if not (tokens := self.encode("a a", False)):
            raise ValueError("its vocabulary is empty")
        if (text := self.vocabulary.spell(tokens).text).count("a") == 2 and text.strip() != "a a":
            raise ValueError(f"it turns 'a a' into {quote(text)}")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._backend)

    @cached_property
    def _backend(self) -> Any:
        # The router shares its cores with the ranks, and only ever encodes one text at a time.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        backend = tokenizers.Tokenizer.from_str(self._data.backend)
        backend.encode_special_tokens = self._data.split_special_tokens
        # Some files keep the settings of a training run, which would silently cut or pad a prompt.
        backend.no_truncation()
        backend.no_padding()
        return backend

    def _template(self, name: str, marker: str = "") -> ChatTemplate:
        if (name, marker) not in self._templates:
            special, described = dict(self._data.special_tokens), msgspec.json.decode(self._data.response_template)
            self._templates[name, marker] = ChatTemplate(dict(self._data.templates)[name], special, described, marker)
        return self._templates[name, marker]

    def warm_up(self) -> None:
        """Builds every part now, so that no request waits for one."""
        _ = self.vocabulary
        for conversation in chat("user"), chat("user", TOOLS):
            with suppress(TemplateError):
                self.render(conversation)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch calls release the GIL.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """Encodes many texts in one call, with no special tokens."""
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def around_text(self) -> SpecialTokens:
        encoding = self._backend.encode("a")
        start = encoding.special_tokens_mask.index(0)
        return SpecialTokens(encoding.ids[:start], encoding.ids[start + len(self.encode("a", False)) :])

    @cached_property
    def around_pair(self) -> SpecialTokens:
        encoding, size = self._backend.encode("a", "a"), len(self.encode("a", False))
        tokens, added, types = encoding.ids, encoding.special_tokens_mask, encoding.type_ids
        first = added.index(0)
        second = added.index(0, first + size)
        typed = types.index(1) - first - size if self._data.token_types and 1 in types else None
        return SpecialTokens(tokens[:first], tokens[second + size :], tokens[first + size : second], typed)

    @cached_property
    def lowering(self) -> "Tokenizer":
        """Gives a tokenizer that first lowers every text, but for the special tokens in it."""
        stages = msgspec.json.decode(self._data.backend, type=dict[str, Raw])
        steps = [{"type": "Lowercase"}, *filter(None, [msgspec.json.decode(stages["normalizer"])])]
        backend = msgspec.json.encode(stages | {"normalizer": {"type": "Sequence", "normalizers": steps}})
        return Tokenizer(replace(self._data, backend=backend.decode()))

    def encode_with_offsets(self, text: str, add_special_tokens: bool = True) -> tuple[list[int], Spelling]:
        """Encodes a text, and also returns where each token starts in it."""
        encoding = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        offsets: list[int] = []
        covered = 0
        for start, end in encoding.offsets:
            # A span may leave out its leading spaces, share a character with the last, or be empty for an added token.
            offsets.append(min(start, covered) if end else covered)
            covered = max(covered, end)
        return encoding.ids, Spelling(text, offsets)

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """Returns a word's usual tokens within a text, with and without a space before it."""
        anchor, found = self.encode("\n", False), set()  # or SentencePiece would always add that space
        for text in (bare, " " + bare) if (bare := word.lstrip(" ")).strip() else (word,):
            tokens = self.encode("\n" + text, False)
            found.add(tuple(tokens[len(anchor) :] if tokens[: len(anchor)] == anchor else self.encode(text, False)))
        return found - {()}

    def render(self, conversation: Conversation, marker: str = "") -> str:
        """Writes a prompt, with a mark for each image. `marker` is what the template itself writes for one."""
        return self.template(conversation, marker).render(conversation)

    def render_turns(self, turns: dict[str, str]) -> str:
        """Writes texts, by their roles, for a model that embeds or reranks through its chat template."""
        return self.template(Conversation(())).render_turns(turns)

    def template(self, conversation: Conversation, marker: str = "") -> ChatTemplate:
        wanted = {_PROCESSORS: conversation.images, "tool_use": conversation.tools, "default": True}
        for name in filter(wanted.get, wanted):
            if name in dict(self._data.templates):
                return self._template(name, marker if conversation.images else "")
        raise TemplateError("The model has no chat template. Use /v1/completions, or serve it with --chat-template.")


_unpickled: WeakValueDictionary[TokenizerData, Tokenizer] = WeakValueDictionary()


def _unpickle(data: TokenizerData) -> Tokenizer:
    """Shares equal tokenizers, so that a router does not build one again each time that it is published."""
    return _unpickled.setdefault(data, Tokenizer(data))


def _pretrained(folder: Path) -> Any:
    """Returns transformers' tokenizer for a folder, with a chat template from wherever there is one."""
    from transformers import AutoTokenizer

    if [name for name in VOCABULARY_FILES if (folder / name).is_file()] == [TIKTOKEN_FILE]:
        pretrained = kimi_tokenizer(folder)
    else:
        pretrained = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    if not pretrained.chat_template:
        has_file = (folder / _PROCESSORS).is_file()
        pretrained.chat_template = _processors_template(folder) if has_file else missing_template(folder, pretrained)
    return pretrained


def _processors_template(folder: Path) -> str:
    return msgspec.convert(msgspec.json.decode((folder / _PROCESSORS).read_bytes())["chat_template"], str)


def _as_trained(backend: str, file: Path) -> str:
    """Restores how a byte-level tokenizer.json cuts text, since that is what its model was trained on.

    transformers builds these stages anew from the `tokenizer_class` label, which is often only roughly right: SmolLM2's
    digits are no longer split off, and under Llama's label every space may be dropped.
    """
    written = msgspec.json.decode(file.read_bytes(), type=dict[str, Raw]) if file.is_file() else {}
    if b'"ByteLevel"' not in bytes(written.get("decoder", b"")):
        return backend
    stages = {name: written.get(name) for name in ("normalizer", "pre_tokenizer", "model", "decoder")}
    return msgspec.json.encode(msgspec.json.decode(backend, type=dict[str, Raw]) | stages).decode()


def _files(folder: Path) -> list[Path]:
    return [path for path in (*folder.iterdir(), *folder.glob("additional_chat_templates/*")) if path.is_file()]


def _contents(folder: Path) -> list[tuple[str, bytes]]:
    """Hashes each file that a tokenizer could be built from."""
    found = []
    for path in sorted(_files(folder)):
        if not _TOKENIZER_SUFFIXES.isdisjoint(path.suffixes):
            with path.open("rb") as file:
                found.append((str(path.relative_to(folder)), file_digest(file, "sha256").digest()))
    return found


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """Yields the folder, or a copy without BOMs if some files have one, as transformers cannot read them."""
    files = _files(folder)
    marked = [path for path in files if path.suffix in _TEXT_SUFFIXES and path.read_bytes().startswith(codecs.BOM_UTF8)]
    if not marked:
        yield folder
        return
    with TemporaryDirectory(prefix="shardline-tokenizer-") as name:
        for path in files:
            (copy := name / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            if path in marked:
                copy.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                copy.symlink_to(path.absolute())
        yield Path(name)
