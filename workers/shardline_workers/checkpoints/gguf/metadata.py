"""Reads the metadata keys of a GGUF file's architecture, and tracks those that nothing has read."""

import re
from typing import Any

import numpy as np

from shardline_core.errors import SetupError
from shardline_workers.checkpoints.gguf.header import Header


class MetadataKeys:
    """Holds the keys without their architecture's prefix. Reading one takes it out of `unread`."""

    def __init__(self, header: Header, kind: str) -> None:
        self.what, self.kind, self.tensors = header.what, kind, header.tensors
        prefix = f"{kind}."
        self.unread = {key.removeprefix(prefix): v for key, v in header.metadata.items() if key.startswith(prefix)}
        self.blocks = self.count("block_count", len(self.tensors))
        self.draft_layers = self.count("nextn_predict_layers", self.blocks, 0)  # the last blocks, which are not served
        self.layers = self.blocks - self.draft_layers

    def take(self, key: str, default: Any = ...) -> Any:
        """Reads a key, which must be a string if the default is one, and otherwise a number."""
        value = self.unread.pop(key, default)
        if value is ...:
            raise SetupError(f"{self.what} lacks the key {self.kind}.{key}.")
        if isinstance(value, list) and value and value.count(value[0]) == len(value):  # one for each layer
            value = value[0]
        if value is not default and not isinstance(value, str if isinstance(default, str) else int | float):
            raise self.refusal(key, value)
        return float(str(np.float32(value))) if isinstance(value, float) and abs(value) < 1e38 else value

    def count(self, key: str, most: int, default: Any = ...) -> int:
        """Reads a whole number from 0 to `most`."""
        if type(value := self.take(key, default)) is not int or not 0 <= value <= most:
            raise self.refusal(key, value)
        return value

    def require(self, key: str, only: Any) -> None:
        """Reads a key that may have only one value, if it is there."""
        if (value := self.take(key, only)) != only:
            raise self.refusal(key, value)

    def first_layer(self, key: str, default: int) -> Any:
        """Reads the first layer's value of a key. If the others' differ, the key stays unread, for `each_layer`."""
        values = self.unread.get(key)
        if isinstance(values, list) and values and type(values[0]) is int and len(set(values)) > 1:
            return values[0]
        return self.take(key, default)

    def each_layer(self, key: str, default: list[int]) -> list[int]:
        """Reads a list of one whole number for each layer."""
        if (values := self.unread.pop(key, None)) is None:
            return default
        counts = self.layers, self.blocks  # a list may leave out the blocks for multi-token prediction
        if not isinstance(values, list) or len(values) not in counts or not all(isinstance(v, int) for v in values):
            raise self.refusal(key, values)
        return list(map(int, values[: self.layers]))

    def drop(self, *patterns: str) -> None:
        """Reads keys that have no effect, or that say what the tensors' names and shapes say too."""
        self.unread = {key: value for key, value in self.unread.items() if not re.fullmatch("|".join(patterns), key)}

    def refusal(self, key: str, value: object) -> SetupError:
        return SetupError(
            f"{self.what} has {ascii(f'{self.kind}.{key}')[1:-1]:.100} = {value!a:.60}, which is not supported. "
            "Serve the model's safetensors, or a file that was converted without it."
        )

    def has(self, pattern: str) -> bool:
        return any(re.fullmatch(rf"blk\.\d+\.{pattern}", name) for name in self.tensors)

    def layers_with(self, module: str) -> list[bool]:
        return [f"blk.{index}.{module}.weight" in self.tensors for index in range(self.layers)]

    def width(self, module: str, default: int) -> int:
        """Returns the input width of a module in the first layer that has it."""
        return next((e.shape[-1] for name, e in self.tensors.items() if name.endswith(f".{module}.weight")), default)
