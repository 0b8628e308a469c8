"""Describes a LoRA adapter: where its files are, their hashes, and PEFT's config. It does not import torch."""

import math
import re
from hashlib import sha256
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from shardline_core.errors import SetupError
from shardline_core.storage.keys import Key
from shardline_core.storage.location import Location
from shardline_core.storage.stamps import Stamps
from shardline_workers.checkpoints.sources.hub import Repository
from shardline_workers.checkpoints.sources.pinned import Files, parse_json

CONFIG = "adapter_config.json"
MAX_ADAPTERS = 256
MAX_ADAPTER_BYTES = 8 << 30
MAX_RANK = 1024
Rank = Annotated[int, Meta(ge=1, le=MAX_RANK)]
Tokens = list[Annotated[int, Meta(ge=0)]]

MERGE = "Merge it into the model with PEFT's merge_and_unload, and serve that."
# These are refused if they are set, like any other key that starts with use_ or ends in _config.
UNSUPPORTED = ("lora_bias", "alora_invocation_tokens", "layer_replication", "target_parameters", "fan_in_fan_out")
HARMLESS = ("use_rslora", "eva_config", "runtime_config", "corda_config", "loftq_config", "lora_ga_config")
# Other initializations, such as PiSSA, subtract the adapter's initial value from the base model's weights.
PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica")


class Origin(Struct, frozen=True):
    """Says where an adapter's files are, and holds the key to them."""

    location: Location
    repository: Repository | None  # then `location` is its folder in the server's cache
    key: Key | None

    def describe(self) -> str:
        return self.repository.describe() if self.repository else self.location.describe()


class Adapter(Struct, frozen=True):
    """Pins an adapter to the hashes of its files. Only the router knows the name that it is served under."""

    origin: Origin
    hashes: dict[str, str]  # the SHA-256 of each file: the config first, then those with tensors
    vocab_size: int  # the model's, unless it has added tokens or dropped padding
    stamps: Stamps | None = None  # unless it is on the hub; they show a change without reading the files through
    changes_tower: bool = False  # those changes are not applied, so it can serve text and no images

    @property
    def source(self) -> Files | None:
        return Files(self.origin.location, self.stamps) if self.stamps else None

    @property
    def id(self) -> str:
        """A hash of the adapter's content, which is part of its prefix cache keys."""
        return sha256(msgspec.msgpack.encode(list(self.hashes.values()))).hexdigest()[:32]


class LoraConfig(Struct, frozen=True):
    """Holds the options of PEFT's adapter_config.json that affect the mathematics."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool | None = None
    trainable_token_indices: Tokens | dict[str, Tokens] | None = None

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def trained_tokens(self, module: str) -> list[int] | None:
        """Returns the tokens whose rows of a module were trained. A plain list refers to the embedding."""
        indices = self.trainable_token_indices
        if isinstance(indices, dict):
            return next((tokens for name, tokens in indices.items() if module.endswith(name)), None)
        return indices


def read_lora_config(data: bytes, what: str) -> LoraConfig:
    """Parses adapter_config.json. An option that would change the mathematics is either followed or refused."""
    fields = parse_json(data, what)
    if str(kind := fields.get("peft_type", "LORA")).upper() != "LORA":
        raise SetupError(f"{what}: peft_type is {_show(kind)}, and only LORA is supported. {MERGE}")
    if (task := fields.get("task_type")) and str(task).upper() != "CAUSAL_LM":
        raise SetupError(f"{what}: task_type is {_show(task)}, and only CAUSAL_LM is supported.")
    for name, value in fields.items():
        if not _supported(name, value):
            raise SetupError(f"{what}: {_show(name)[1:-1]} is {_show(value)}, which is not supported. {MERGE}")
    try:
        config = msgspec.convert(fields, LoraConfig)
        for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            _matches(pattern, "")
    except (msgspec.ValidationError, re.error) as error:
        raise SetupError(f"{what} is not a valid LoRA config: {error}.") from None
    return config


def _supported(name: str, value: Any) -> bool:
    if name == "bias":
        return value in (None, "none")
    if name == "init_lora_weights":
        return (value.lower() if isinstance(value, str) else value) in PLAIN_INITS
    suspect = name in UNSUPPORTED or name.startswith("use_") or name.endswith("_config")
    return not value or not suspect or name in HARMLESS


def _by_pattern(values: dict[str, Any] | None, module: str, default: float) -> float:
    return next((value for pattern, value in (values or {}).items() if _matches(pattern, module)), default)


def _matches(pattern: str, module: str) -> bool:
    return bool(re.fullmatch(rf"(.*\.)?({pattern})", module))


def _show(value: object) -> str:
    return ascii(value)[:100]
