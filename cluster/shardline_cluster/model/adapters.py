"""Turns an adapter's source into a pinned adapter over one model, with the tokenizer that its requests take."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardline_cluster.model.resolve import Model
from shardline_core.errors import SetupError
from shardline_core.storage.stamps import Stamps
from shardline_core.storage.stores import open_store
from shardline_core.tokenizer.tokenizer import VOCABULARY_FILES, Tokenizer
from shardline_workers.checkpoints.sources.pinned import parse_json
from shardline_workers.checkpoints.sources.side_files import CONFIG, TOKENIZER_FILES, TOOL_TEMPLATE, SideFolder
from shardline_workers.lora.adapter import Adapter, Origin

if TYPE_CHECKING:
    from shardline_workers.lora.files import AdapterContents

ADDED_TOKENS, TOKENIZER_CONFIG, TEMPLATE = "added_tokens.json", "tokenizer_config.json", "chat_template.jinja"

Json = dict[str, Any]
LoadTokenizer = Callable[[Path, tuple[int, ...]], Tokenizer]


@dataclass(frozen=True)
class ServedAdapter:
    """Pairs a pinned LoRA adapter with the tokenizer that its requests use."""

    adapter: Adapter
    tokenizer: Tokenizer
    files: dict[str, bytes] = field(repr=False)  # the tokenizer files that came with the adapter


@dataclass(frozen=True)
class AdapterFitter:
    """Checks LoRA adapters against one base model and pins them. Its methods block, and raise SetupError."""

    model: Model
    tokenizer: Tokenizer
    load_tokenizer: LoadTokenizer

    def add(
        self, source: str, revision: str | None, key_file: str | None, others: Iterable[ServedAdapter]
    ) -> ServedAdapter:
        from shardline_workers.lora.files import find_adapter, read_contents

        found = find_adapter(source, revision, key_file)
        origin, stamps = found.origin, None
        if not origin.repository:
            with open_store(origin.location) as store:
                stamps = Stamps.take(store, found.names)
        return self._fit(origin, stamps, read_contents(origin, found.names), found.tokenizer, others)

    def carry(self, adapters: dict[str, ServedAdapter], same_model: bool) -> dict[str, ServedAdapter]:
        """Checks that each adapter is still readable and fits this model, since staging reads them all again."""
        if not adapters:  # the import takes seconds, as it needs torch
            return {}
        from shardline_workers.lora.files import read_pinned

        carried: dict[str, ServedAdapter] = {}
        for name, each in adapters.items():
            try:
                origin, stamps, contents = each.adapter.origin, each.adapter.stamps, read_pinned(each.adapter)
                carried[name] = (
                    each if same_model else self._fit(origin, stamps, contents, each.files, carried.values())
                )
            except SetupError as error:
                raise SetupError(f"The adapter {name!r} cannot be kept, so remove it first. {error}") from error
        return carried

    def _fit(
        self,
        origin: Origin,
        stamps: Stamps | None,
        contents: "AdapterContents",
        files: dict[str, bytes],
        others: Iterable[ServedAdapter],
    ) -> ServedAdapter:
        from shardline_workers.lora.changes import read_changes
        from shardline_workers.models.decoder import build_model
        from shardline_workers.models.sharding import Shard

        self.model.weights.architecture.require_native("take LoRA adapters")
        if self.model.weights.architecture.encoder:
            raise SetupError("An encoder takes no LoRA adapters. Merge the adapter into its model, and serve that.")
        layers = build_model(Shard(self.model.weights.architecture)).layers
        changes = read_changes(contents, layers)
        adapter = Adapter(origin, contents.hashes, changes.vocab_size, stamps, changes.changes_tower)
        shared = next((other.tokenizer for other in others if other.files == files), None)
        return ServedAdapter(adapter, shared or self._tokenizer(origin, files), files)

    def _tokenizer(self, origin: Origin, files: dict[str, bytes]) -> Tokenizer:
        own = {name: data for name, data in self.model.files.items() if name in (CONFIG, *TOKENIZER_FILES)}
        if files.items() <= own.items():
            return self.tokenizer
        added = _json(files, ADDED_TOKENS, origin)
        folder = SideFolder(_overlaid(own, files, added, origin), None)
        remedy = "Repair its files, or take them out to use the model's."
        try:
            tokenizer = self.load_tokenizer(folder.path, self.model.end_tokens)
        except SetupError as error:
            message = str(error).replace(str(folder.path), origin.describe()).partition(" Repair its files")[0]
            raise SetupError(f"{message} {remedy}") from error
        for text, token in added.items():
            if (found := tokenizer.vocabulary.added.get(text)) != token:
                raise SetupError(
                    f"{ADDED_TOKENS} of {origin.describe()} gives {text!a:.60} the id {token!a:.20}, and in the "
                    f"tokenizer it has {found}. {remedy}"
                )
        return tokenizer


def _overlaid(own: dict[str, bytes], files: dict[str, bytes], added: Json, origin: Origin) -> dict[str, bytes]:
    """Returns the adapter's tokenizer files, with the model's vocabulary, settings or template where it has none."""
    replaced = () if files.keys().isdisjoint(VOCABULARY_FILES) else (*VOCABULARY_FILES, ADDED_TOKENS)
    merged = {name: data for name, data in own.items() if name not in replaced} | files
    config = _json(merged, TOKENIZER_CONFIG, origin)
    if TEMPLATE in files or (TOKENIZER_CONFIG in files and config.get("chat_template")):
        for name in {TEMPLATE, TOOL_TEMPLATE} - files.keys():
            merged.pop(name, None)
    config["chat_template"] = config.get("chat_template") or _json(own, TOKENIZER_CONFIG, origin).get("chat_template")
    # transformers passes over added_tokens.json when the config lists added tokens of its own.
    if isinstance(listed := config.get("added_tokens_decoder"), dict):
        config["added_tokens_decoder"] = {str(token): {"content": text} for text, token in added.items()} | listed
    return merged | {TOKENIZER_CONFIG: json.dumps(config).encode()}


def _json(files: dict[str, bytes], name: str, origin: Origin) -> Json:
    return parse_json(files.get(name, b"{}"), f"{name} of {origin.describe()}")
