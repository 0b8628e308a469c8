"""Reads 4-bit floats (e2m1). Every maker stores them by rows, two to a byte, with the even column in the low nibble.

MXFP4  weight or weight_packed; weight_scale, a byte of exponent for each 32 columns
NVFP4  the same values; weight_scale in fp8 for each 16 columns; and one float for the matrix, which multiplies as
       ModelOpt's weight_scale_2 and divides as compressed-tensors' weight_global_scale
"""

from functools import cache

import torch
from torch import Tensor

from shardline_core.errors import SetupError
from shardline_kernels.quantized import BLOCK, FP4_LEVELS, FP8, Quantized, mx_scales
from shardline_workers.checkpoints.formats.checkpoint import FLOAT_TYPES, LazyTensor, QuantizedReader, fill_form
from shardline_workers.checkpoints.packed.module import ModuleTensors


def fp4_matrix(module: ModuleTensors, values: str) -> LazyTensor:
    """`values` is the suffix of the tensor that holds them."""
    tensors, inputs, outputs = module.tensors, module.inputs, (*module.shape(values), 0)[0]
    overall = "weight_global_scale" if values == "weight_packed" else "weight_scale_2"
    nvfp4 = module.has(overall) or (module.has("weight_scale") and tensors.tensors["weight_scale"].dtype != "uint8")
    group = 16 if nvfp4 else 32
    module.expect(values, ("uint8",), (outputs, -(-inputs // 2)))
    module.expect("weight_scale", ("float8_e4m3fn" if nvfp4 else "uint8",), (outputs, -(-inputs // group)))
    if nvfp4:
        module.expect(overall, FLOAT_TYPES, (), (1,))
    form = Quantized(
        torch.empty(0, inputs, dtype=torch.int8),
        torch.empty(0, -(-inputs // group), dtype=FP8 if nvfp4 else torch.uint8),
        4,
        group,
        scale_units=torch.empty(0, -(-inputs // BLOCK)) if nvfp4 else None,
        levels=FP4_LEVELS,
    )

    @cache
    def unit() -> float:
        stored = module.whole(overall).float()
        if not (half := (0.5 / stored if overall == "weight_global_scale" else stored / 2)).isfinite():
            raise SetupError(f"{tensors.what}.{overall} is {stored.item()}, which scales no weights. Copy it again.")
        return half.item()

    def read(rows: range, columns: range) -> Quantized:
        def plane(name: str, span: range) -> Tensor:
            if name == "scale_units":
                return torch.full((len(rows), len(span)), unit(), dtype=torch.float32)
            scales = tensors.read("weight_scale", rows, span)
            if (scales.view(torch.uint8).numpy() | (0x80 if nvfp4 else 0)).max() == 0xFF:
                raise SetupError(f"{tensors.what}.weight_scale has values that are not numbers. Copy it again.")
            return scales if nvfp4 else mx_scales(scales)

        pairs = tensors.read(values, rows, range(columns.start // 2, -(-columns.stop // 2)))
        codes = module.signed(module.fields(pairs)[:, columns.start % 2 :][:, : len(columns)])
        return fill_form(form, columns, codes, plane)

    def cost(rows: range, _: range) -> int:
        return sum(tensors.cost(name, rows, range(1)) for name in (values, "weight_scale"))

    return QuantizedReader(lambda: form, read, cost).as_tensor((outputs, inputs), tensors.tensors[values].tiles[0].step)
