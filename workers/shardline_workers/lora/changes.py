"""Works out what an adapter's tensors change in the whole model. Each one that bears on text is used, or refused."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_core.errors import SetupError
from shardline_workers.checkpoints.formats.names import is_unused, model_name
from shardline_workers.checkpoints.formats.views import CONVOLUTION, fused_parts
from shardline_workers.checkpoints.tower import TOWER
from shardline_workers.lora.adapter import MERGE
from shardline_workers.lora.files import VLLM_ADDED, AdapterContents
from shardline_workers.models.layers import HEAD, TABLE, Layers

MAX_ADDED_TOKENS = 1 << 16
# These match what follows a module's name. PEFT leaves the adapter's own name, such as `default`, in some files.
ROLES = {
    "down": r"lora_A(\.\w+)?\.weight|lora_embedding_A(\.\w+)?",
    "up": r"lora_B(\.\w+)?\.weight|lora_embedding_B(\.\w+)?",
    "trained": r"token_adapter\.trainable_tokens_delta(\.\w+)?",
    "original": r"original_module\.weight",
    "whole": r"(token_adapter\.)?(base_layer\.|modules_to_save(\.\w+)?\.)?weight",
}
TENSOR_NAME = re.compile(r"(.+?)\.(?:" + "|".join(f"(?P<{role}>{form})" for role, form in ROLES.items()) + ")")


class LoraPair(NamedTuple):
    """Holds LoRA's A and B. The matrix gains scale * up @ down, and the parts of a fused matrix share one `down`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


@dataclass
class VocabularyRows:
    """Holds the rows, each [rows, hidden], that replace those of the embedding or the LM head, in this order."""

    whole: Tensor | None = None
    added: Tensor | None = None  # these follow the model's last token
    trained: tuple[list[int], Tensor] | None = None  # token ids, and their rows

    def size(self, own: int) -> int:
        return len(self.whole) if self.whole is not None else own + (0 if self.added is None else len(self.added))


@dataclass
class Changes:
    """Holds all that an adapter changes in a model, before it is sharded."""

    vocab_size: int
    changes_tower: bool  # it also changes a vision tower, which is not applied
    pairs: dict[str, LoraPair] = field(default_factory=dict)  # by module. The embedding's is [tokens, hidden]
    rows: dict[str, VocabularyRows] = field(default_factory=lambda: {TABLE: VocabularyRows(), HEAD: VocabularyRows()})


def read_changes(contents: AdapterContents, layers: Layers) -> Changes:
    """Checks an adapter against a model, and returns what it changes. `layers` may be any rank's, and unloaded."""
    return _Reader(contents, layers).read()


class _Reader:
    """Sorts an adapter's tensors into `Changes`, and checks them against the model's shapes."""

    def __init__(self, contents: AdapterContents, layers: Layers) -> None:
        self._contents, self._config = contents, contents.config
        self._model, self._width = layers.shard.architecture, layers.vocabulary.table.inputs.size
        self._shapes = {
            name: (axis.size, linear.inputs.size)
            for linear in layers.linears
            if not (linear.routed or linear.lookup)
            for name, axis in linear.outputs.items()
        }
        self._absorbed = {each.source.name for each in layers.derived}
        self._changes = Changes(self._model.vocab_size, any(map(_changes_tower, contents.tensors.items())))

    def read(self) -> Changes:
        modules = self._by_module()
        for stored, tensors in modules.items():
            if (module := _module(stored)) in (TABLE, HEAD):
                self._take_rows(module, tensors)
            elif tensors.keys() - {"down", "up"}:
                raise self._error(f"it replaces the weights of {stored}, and only embeddings may be replaced. {MERGE}")
        self._settle_vocabulary()
        for stored, tensors in modules.items():
            if tensors.keys() & {"down", "up"}:
                self._take_pair(stored, tensors)
        return self._changes

    def _by_module(self) -> dict[str, dict[str, Tensor]]:
        """Groups the tensors by module, and then by their role in ROLES."""
        modules = defaultdict[str, dict[str, Tensor]](dict)
        if not (stored := self._contents.tensors):
            raise self._error("it has no tensors.")
        used = [name for name in stored if not is_unused(name.removeprefix("base_model.model."), self._model)]
        if not used:
            raise self._error("it changes only parts of the model that text does not pass through.")
        for name in used:
            tensor = stored[name]
            shown = ascii(name[:200])[1:-1]
            match = TENSOR_NAME.fullmatch(name.removeprefix("base_model.model.")) if name == shown else None
            if name in VLLM_ADDED:
                module, role = VLLM_ADDED[name], "added"
            elif match:
                module, role = match[1], next(role for role in ROLES if match[role])
            else:
                raise self._error(f"the tensor {shown} is not one of LoRA's. {MERGE}")
            if "lora_" not in shown and tensor.ndim == 1:
                raise self._error(f"it replaces {shown}, and only embeddings may be replaced. {MERGE}")
            if tensor.ndim != 2 or not tensor.is_floating_point() or not tensor.numel():
                raise self._error(f"the tensor {shown} is {tensor.dtype} {list(tensor.shape)}, not a matrix of floats.")
            if not tensor.isfinite().all():
                raise self._error(f"the tensor {shown} has values that are not finite.")
            first = tensor if role == "original" else modules[module].setdefault(role, tensor)
            if first is not tensor and not first.equal(tensor):  # PEFT does save some modules under two names
                raise self._error(f"the tensor {shown} is there twice. Save one adapter in a file.")
        return modules

    def _take_rows(self, module: str, tensors: dict[str, Tensor]) -> None:
        rows = self._changes.rows[module]
        for role in tensors.keys() & {"whole", "added", "trained"}:
            self._check(module, tensors[role], (len(tensors[role]), self._width))
        rows.whole, rows.added = tensors.get("whole", rows.whole), tensors.get("added", rows.added)
        if (trained := tensors.get("trained")) is not None:
            tokens = self._config.trained_tokens(module) or self._config.trained_tokens(TABLE) or []
            if len(tokens) != len(trained):
                raise self._error(f"{module} has {len(trained)} trained tokens, and the config lists {len(tokens)}.")
            rows.trained = tokens, trained

    def _settle_vocabulary(self) -> None:
        """Shares rows between a tied embedding and head, and checks that both end up with one valid size."""
        own, table, head = self._model.vocab_size, self._changes.rows[TABLE], self._changes.rows[HEAD]
        if self._model.tied_embeddings:
            # A module in modules_to_save is a copy, and the other one keeps the model's matrix.
            copied = [name for name in self._config.modules_to_save or () if TABLE.endswith(name) or name == HEAD]
            for to, other in ((head, table), (table, head)):
                if to.whole is None and (not copied or self._config.ensure_weight_tying or other.size(own) != own):
                    to.whole = other.whole
            head.added, head.trained = table.added if head.added is None else head.added, head.trained or table.trained
        if table.size(own) != head.size(own):
            raise self._error(
                f"its embedding has {table.size(own)} tokens and its output head {head.size(own)}. "
                "Save it with both in modules_to_save, or both in target_modules."
            )
        size = self._changes.vocab_size = table.size(own)
        if not own // 2 <= size <= own + MAX_ADDED_TOKENS:
            raise self._error(
                f"it has {size} tokens, and the model {own}. It may add {MAX_ADDED_TOKENS} at most. "
                "Is it for another model?"
            )
        for rows in (table, head):
            if rows.trained and max(rows.trained[0]) >= size:
                raise self._error(
                    f"it trains the token {max(rows.trained[0])}, and has embeddings for {size}. "
                    "Save it with save_embedding_layers=True."
                )

    def _take_pair(self, stored: str, tensors: dict[str, Tensor]) -> None:
        if not tensors.keys() >= {"down", "up"}:
            raise self._error(f"{stored} has only one of lora_A and lora_B.")
        module, down, up = _module(stored), tensors["down"], tensors["up"]
        if CONVOLUTION.fullmatch(f"{module}.weight"):
            raise self._error(f"it changes {stored}, and a convolution takes no adapter. {MERGE}")
        rank, scale = self._config.rank(stored), self._config.scale(stored)
        if (len(down), up.shape[1]) != (rank, rank):
            raise self._error(f"{stored} has the ranks {len(down)} and {up.shape[1]}, and the config says {rank}.")
        if not abs(scale) * float(up.abs().max()) < torch.finfo(torch.float16).max:
            raise self._error(f"the scale of {stored}, {scale:g}, makes its weights overflow.")
        if module == TABLE:
            down, up = up.T, down.T
        shapes = self._shapes
        if module in (TABLE, HEAD):  # the pair does not cover tokens that vLLM's file adds
            shapes = {module: (len(up) if len(up) == self._model.vocab_size else self._changes.vocab_size, self._width)}
        if fused := self._model.fused.get(module):
            self._check(stored, torch.empty(len(up), down.shape[1], device="meta"), (fused.size, self._width))
        for name, rows in fused_parts(module, self._model, len(up)).items():
            if name in self._absorbed:
                raise self._error(f"it changes {stored}, and latent attention takes no adapter there. {MERGE}")
            if name not in shapes:
                if ".experts" in name:
                    raise self._error(f"it changes {stored}, and the routed experts take no adapter. {MERGE}")
                raise self._error(f"the model has no matrix {stored}. Is it for another model?")
            self._check(stored, torch.empty(len(rows), down.shape[1], device="meta"), shapes[name])
            if name in self._changes.pairs:
                raise self._error(f"it changes {name} twice.")
            self._changes.pairs[name] = LoraPair(down, up[list(rows)], scale)

    def _check(self, module: str, tensor: Tensor, shape: tuple[int, int]) -> None:
        if tensor.shape != shape:
            raise self._error(
                f"it is for a {module} of the shape {list(tensor.shape)}, and the model's is {list(shape)}. "
                "Is it for another model?"
            )

    def _error(self, message: str) -> SetupError:
        return SetupError(f"{self._contents.what}: {message}")


def _changes_tower(named: tuple[str, Tensor]) -> bool:
    """Training on text alone leaves a tower's lora_B at zero, and that changes nothing."""
    name, tensor = named
    return bool(TOWER.match(name.removeprefix("base_model.model.")) and ".lora_A." not in name and tensor.any())


def _module(stored: str) -> str:
    """Returns the model's name for a module. An adapter that was trained with no LM head omits `model.`."""
    whole = f"model.{stored}" if stored.startswith(("layers.", "embed_tokens")) else stored
    return model_name(f"{whole}.").removesuffix(".")
