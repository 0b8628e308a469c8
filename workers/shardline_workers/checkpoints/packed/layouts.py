"""Reads each library's quantized layout into the kernels' form. Integers are unsigned, from a word's low bits up.

GPTQ        qweight [inputs / n, outputs], qzeros [groups, outputs / n], scales [groups, outputs], g_idx [inputs]
AWQ         qweight [inputs, outputs / 8], and qzeros and scales as in GPTQ. A word has outputs 0, 2, 4, 6, 1, 3, 5, 7
compressed  weight_packed [outputs, inputs / n], or weight in int8 or fp8; weight_scale [outputs, groups], or fewer
            rows; weight_zero_point [outputs / n, groups]; weight_g_idx [inputs]

GPTQ and AWQ store a matrix by columns, so each rank reads the whole of a matrix that is sharded by rows. fp4.py and
exl2.py read the other layouts.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_core.errors import SetupError
from shardline_kernels.quantized import FP8, Quantized
from shardline_workers.checkpoints.formats.checkpoint import (
    FLOAT_TYPES,
    Checkpoint,
    LazyTensor,
    QuantizedReader,
    checked_index,
    fill_form,
)
from shardline_workers.checkpoints.packed import exl2
from shardline_workers.checkpoints.packed.fp4 import fp4_matrix
from shardline_workers.checkpoints.packed.module import ModuleTensors
from shardline_workers.checkpoints.packed.packing import WHOLE_ROW, Packing, held_group

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the position in a word of each of its eight outputs
# A module with one of these is quantized.
MARKS = ("qweight", "q_weight", "weight_packed", "weight_scale", "weight_scale_inv")
# The scales and offsets for a quantized KV cache. Ours finds each token's own, and so needs none.
KV_SCALE = re.compile(r".*\.(self_attn|mixer)\.(\w+\.)?((q|k|v|kv|prob_output)_scale|[kv]_(bias|zero_point))")


class QuantizedModule(ModuleTensors, ABC):
    """Reads a module of integers or fp8. The constructor only checks their shapes."""

    SUFFIXES: tuple[str, ...]
    INDEX: str
    outputs: int
    group: int
    scales_name = "scales"
    step: int  # the rows that are best read at once
    floating = False

    def __init__(self, tensors: Checkpoint, inputs: int, packing: Packing) -> None:
        super().__init__(tensors, inputs, packing)
        self.read_shapes()
        if self.has(self.INDEX):
            self.expect(self.INDEX, ("int32", "int64"), (inputs,))

    @abstractmethod
    def read_shapes(self) -> None:
        """Works out `outputs`, `bits`, `group` and `step` from the tensors' shapes."""

    @abstractmethod
    def values(self, rows: range, columns: range) -> Tensor:
        """Reads a rectangle of the values, as signed integers or fp8."""

    @abstractmethod
    def cost(self, rows: range, columns: range) -> int:
        """Returns the bytes that reading a rectangle of the values takes."""

    @abstractmethod
    def scales(self, rows: range) -> Tensor:
        """Reads the scales of some rows, as [rows, groups]."""

    @abstractmethod
    def zeros(self) -> Tensor | None:
        """Reads the zero points as [outputs, groups], signed as the values are."""

    @property
    def groups(self) -> int:
        return -(-self.inputs // self.group)

    def group_sizes(self) -> list[int]:
        return [group or self.inputs for group in self.packing.groups]

    def words(self, count: int, bits: int | None = None) -> int:
        return -(-count * (bits or self.bits) // 32)


class Gptq(QuantizedModule):
    """Reads GPTQ's layout, in which a word packs consecutive inputs."""

    SUFFIXES = ("qweight", "qzeros", "scales", "g_idx")
    INDEX = "g_idx"

    def read_shapes(self) -> None:
        self.outputs = self.step = (0, *self.shape("scales"))[-1]
        bits, sizes = self.packing.bits, self.group_sizes()
        self.bits = bits[self.expect("qweight", ("int32",), *map(self.weight_shape, bits))]
        shapes = [(-(-self.inputs // size), self.outputs) for size in sizes]
        self.group = sizes[self.expect("scales", FLOAT_TYPES, *shapes)]
        self.expect("qzeros", ("int32",), (self.groups, self.words(self.outputs)))

    def weight_shape(self, bits: int) -> tuple[int, int]:
        return self.words(self.inputs, bits), self.outputs

    def values(self, rows: range, columns: range) -> Tensor:
        words = self.tensors.read("qweight", span := self._words_of(columns), rows)
        return self.signed(self.fields(words.T)[:, columns.start - span.start * 32 // self.bits :][:, : len(columns)])

    def cost(self, rows: range, columns: range) -> int:
        return self.tensors.cost("qweight", self._words_of(columns), rows)

    def scales(self, rows: range) -> Tensor:
        return self.whole("scales").T[rows.start : rows.stop]

    def zeros(self) -> Tensor:
        words, mask = self.whole("qzeros"), np.uint8((1 << self.bits) - 1)
        fields, stored = self.fields(words)[:, : self.outputs], self.packing.zeros
        if self.packing.symmetric and (fields == 1 << self.bits - 1).all():  # some are published under the wrong label
            stored = "exact"
        if stored == "words less one":
            fields = self.fields(words + (0x11111111 if self.bits == 4 else 0x01010101))[:, : self.outputs]
        return self.signed(((fields + np.uint8(1)) & mask if stored == "less one" else fields).T)

    def _words_of(self, columns: range) -> range:
        return range(columns.start * self.bits // 32, self.words(columns.stop))


class Awq(Gptq):
    """Reads AWQ's GEMM layout, in which a word packs eight outputs."""

    def weight_shape(self, bits: int) -> tuple[int, int]:
        return self.inputs, self.words(self.outputs, bits)

    def values(self, rows: range, columns: range) -> Tensor:
        words = self.tensors.read("qweight", columns, range(rows.start // 8, self.words(rows.stop)))
        return self._transposed(words)[rows.start % 8 :][: len(rows)]

    def cost(self, rows: range, columns: range) -> int:
        return self.tensors.cost("qweight", columns, range(1))

    def zeros(self) -> Tensor:
        return self._transposed(self.whole("qzeros"))[: self.outputs]

    def _transposed(self, words: Tensor) -> Tensor:
        across = words.T.contiguous().numpy()
        fields = np.empty((len(across), 8, across.shape[1]), np.uint8)
        for output, position in enumerate(AWQ_ORDER):
            fields[:, output] = across >> 4 * position & 15
        return self.signed(fields.reshape(-1, across.shape[1]))


class Compressed(QuantizedModule):
    """Reads the layouts of compressed-tensors, ModelOpt and fp8 checkpoints, which store a matrix by rows."""

    SUFFIXES = (
        *("weight_packed", "weight", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx"),
        *("weight_scale_2", "weight_global_scale"),  # NVFP4's
        # These are accepted and ignored.
        *("weight_shape", "input_scale", "input_zero_point", "input_global_scale", "activation_scale"),
    )
    INDEX = "weight_g_idx"

    def read_shapes(self) -> None:
        self._name = "weight_packed" if self.has("weight_packed") else "weight"
        self.scales_name = "weight_scale_inv" if self.has("weight_scale_inv") else "weight_scale"  # both multiply
        self.outputs = (*self.shape(self._name), 0)[0]
        if self._name == "weight":
            self.bits = 8
            self.expect("weight", ("float8_e4m3fn", "int8"), (self.outputs, self.inputs))
            self.floating = self.tensors.tensors["weight"].dtype != "int8"
        else:
            shapes = [(self.outputs, self.words(self.inputs, bits)) for bits in self.packing.bits]
            self.bits = self.packing.bits[self.expect(self._name, ("int32",), *shapes)]
        self.step = self.tensors.tensors[self._name].tiles[0].step
        heights = (1, *self.packing.block_rows, self.outputs)
        blocks = [(height, size) for height in heights for size in self.group_sizes()]
        shapes = [(-(-self.outputs // height), -(-self.inputs // size)) for height, size in blocks]
        spaced = [(rows, 1, groups, 1) for rows, groups in shapes]  # as ModelOpt has its blocks' scales
        found = self.expect(self.scales_name, FLOAT_TYPES, *shapes, *spaced, (self.outputs,), (), (1,))
        self._height, self.group = [*blocks, *blocks, (1, self.inputs), *[(self.outputs, self.inputs)] * 2][found]
        if nvfp4 := [name for name in ("weight_scale_2", "weight_global_scale") if self.has(name)]:
            raise SetupError(f"{self.tensors.what}.{nvfp4[0]} is for 4-bit floats, and {self._name} holds none.")
        self._shifted = not self.packing.symmetric and not self.floating and self.has("weight_zero_point")
        if self._shifted and self.tensors.tensors["weight_zero_point"].dtype == "int32":
            self.expect("weight_zero_point", ("int32",), (self.words(-(-self.outputs // self._height)), self.groups))
        elif self._shifted:
            self.expect("weight_zero_point", ("int8",), self.shape(self.scales_name))

    def values(self, rows: range, columns: range) -> Tensor:
        if self._name == "weight_packed":
            return self.signed(self.fields(self.tensors.read(self._name, rows))[:, columns.start : columns.stop])
        values = self.tensors.read("weight", rows, columns)
        if self.floating and (values.view(torch.uint8).numpy() & 0x7F).max() == 0x7F:
            raise SetupError(f"{self.tensors.what}.weight has values that are not numbers. Copy it again.")
        return values

    def cost(self, rows: range, columns: range) -> int:
        return self.tensors.cost(self._name, rows, range(1))

    def scales(self, rows: range) -> Tensor:
        if self._height == 1 and len(self.shape(self.scales_name)) == 2:
            return self.tensors.read(self.scales_name, rows)
        return self._spread(self.whole(self.scales_name), rows)

    def zeros(self) -> Tensor | None:
        if not self._shifted:
            return None
        zeros = self.whole("weight_zero_point")
        if zeros.dtype == torch.int32:
            zeros = self.signed(self.fields(zeros.T).T)
        return self._spread(zeros, range(self.outputs))

    def _spread(self, plane: Tensor, rows: range) -> Tensor:
        return plane.reshape(-1, self.groups)[torch.arange(rows.start, rows.stop) // self._height]


class Described(NamedTuple):
    """Gives what the config says of a module. For a fused one, `outputs` are its first part's."""

    outputs: int
    inputs: int
    biased: bool


LAYOUTS: dict[str, type[QuantizedModule]] = {"gptq": Gptq, "awq": Awq, "compressed": Compressed}


def join_modules(checkpoint: Checkpoint, packing: Packing, describe: Callable[[str], Described | None]) -> None:
    """Replaces each quantized module's tensors with one matrix, which is read in the kernels' form.

    A module that `describe` does not know is left as it is.
    """
    tensors = checkpoint.tensors
    suffixes = exl2.SUFFIXES if packing.layout == "exl2" else LAYOUTS[packing.layout].SUFFIXES
    split = (name.rpartition(".") for name in tensors)
    names = dict.fromkeys(module for module, _, last in split if last in MARKS and last in suffixes)
    if not names:
        raise SetupError(
            f"The config of {checkpoint.what} says that it is {packing.name}, and none of its tensors is. If they are "
            "plain weights, pass --hf-overrides '{\"quantization_config\": null}'."
        )
    for name in names:
        if not (described := describe(name)):
            continue
        bias = f"{name}.bias"
        own = {last: tensors.pop(f"{name}.{last}") for last in suffixes if f"{name}.{last}" in tensors}
        matrix = _any_matrix(Checkpoint(f"{checkpoint.what}: the tensor {name}", own), described, packing)
        if tensors.setdefault(f"{name}.weight", matrix) is not matrix:
            raise SetupError(f"{checkpoint.what} has the tensor {name}.weight twice: also quantized.")
        spare = not described.biased and bias in tensors and tensors[bias].shape == matrix.shape[:1]
        if spare and not checkpoint.read(bias, range(matrix.shape[0])).any():  # AutoGPTQ gave every matrix one
            del tensors[bias]
    for name in list(filter(KV_SCALE.fullmatch, tensors)) if packing.layout == "compressed" else ():
        del tensors[name]


def _any_matrix(own: Checkpoint, described: Described, packing: Packing) -> LazyTensor:
    module = ModuleTensors(own, described.inputs, packing)
    if packing.layout == "exl2":
        return exl2.exl2_matrix(module, described.outputs)
    values = "weight_packed" if module.has("weight_packed") else "weight"
    if module.has(values) and own.tensors[values].dtype == "uint8":
        return fp4_matrix(module, values)
    return _matrix(LAYOUTS[packing.layout](own, described.inputs, packing))


def _matrix(module: QuantizedModule) -> LazyTensor:
    inputs, what = module.inputs, module.tensors.what
    group = held_group(module.group if module.groups > 1 else WHOLE_ROW)
    if group < (16 if module.bits == 4 else 32):
        raise SetupError(f"{what} has {module.bits} bits in groups of {module.group}, which is not supported.")
    repeats = torch.arange(-(-inputs // group)) * group // module.group  # the stored group of each that is held

    @cache
    def form() -> Quantized:
        """Returns the matrix's form, without zero points that are all symmetric or an index that is in order."""
        index = module.whole(module.INDEX) if module.has(module.INDEX) else None
        if index is not None and (index.eq(torch.arange(inputs) // module.group).all() or index.eq(-1).all()):
            index = None
        count, zeros = len(repeats) if index is None else module.groups, module.zeros()
        return Quantized(
            torch.empty(0, inputs, dtype=FP8 if module.floating else torch.int8),
            torch.empty(0, count, dtype=getattr(torch, module.tensors.tensors[module.scales_name].dtype)),
            module.bits,
            group,
            zeros=torch.empty(0, count, dtype=torch.int8) if zeros is not None and zeros.any() else None,
            index=None if index is None else checked_index(index, count, f"{what}.{module.INDEX}"),
        )

    def read(rows: range, columns: range) -> Quantized:
        def plane(name: str, span: range) -> Tensor:
            zeros = module.zeros() if name == "zeros" else None
            stored = module.scales(rows) if zeros is None else zeros[rows.start : rows.stop]
            return stored[:, repeats[span.start : span.stop]] if form().index is None else stored

        return fill_form(form(), columns, module.values(rows, columns), plane)

    return QuantizedReader(form, read, module.cost).as_tensor((module.outputs, inputs), module.step)
