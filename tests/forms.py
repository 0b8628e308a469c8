"""Random weights in each form that a quantized checkpoint can have."""

import torch

from shardline_kernels.quantized import BLOCK, FP4_LEVELS, FP8, IQ4_LEVELS, Quantized, Stack

F16, BF16, F32, I8 = torch.float16, torch.bfloat16, torch.float32, torch.int8
K_QUANT = {"scales": I8, "minimums": I8, "scale_units": F16, "minimum_units": F16}

# Bits, group, and each plane's type.
FORMS = {
    "gptq4": (4, 128, {"scales": F16, "zeros": I8}),
    "gptq4-16": (4, 16, {"scales": F16, "zeros": I8}),
    "gptq8": (8, 64, {"scales": F32, "zeros": I8}),
    "gptq4-act-order": (4, 64, {"scales": F16, "zeros": I8}),
    "w4a16": (4, 128, {"scales": BF16}),
    "w8a16": (8, 128, {"scales": BF16}),
    "fp8": (8, 128, {"scales": F32}),
    "q8_0": (8, 32, {"scales": F16}),
    "q4_1": (4, 32, {"scales": F16, "minimums": F16}),
    "q5_0": (5, 32, {"scales": F16}),
    "q5_1": (5, 32, {"scales": F16, "minimums": F16}),
    "q4_k": (4, 32, K_QUANT),
    "q5_k": (5, 32, K_QUANT),
    "q6_k": (6, 16, {"scales": I8, "scale_units": F16}),
    "q6_k-reordered": (6, 16, {"scales": F16}),
    "q2_k-reordered": (4, 16, {"scales": F16, "minimums": F16}),
    "q2_k": (2, 16, K_QUANT),
    "q3_k": (3, 16, {"scales": I8, "scale_units": F16}),
    "iq4_nl": (4, 32, {"scales": F16}),
    "iq4_xs": (4, 32, {"scales": I8, "scale_units": F16}),
    "mxfp4": (4, 32, {"scales": torch.uint8}),
    "nvfp4": (4, 16, {"scales": FP8, "scale_units": F32}),
    "exl2-6-act-order": (6, 32, {"scales": F32}),
}
LEVELS = {"iq4_nl": IQ4_LEVELS, "iq4_xs": IQ4_LEVELS, "mxfp4": FP4_LEVELS, "nvfp4": FP4_LEVELS}


def random_quantized(form, outputs, inputs):
    """It uses every value, and its weights are about 1 in size."""
    bits, group, types = FORMS[form]
    generator, half = torch.Generator().manual_seed(outputs * 1009 + inputs), 1 << bits - 1

    def plane(name, dtype):
        shape = (outputs, -(-inputs // (BLOCK if "units" in name else group)))
        if dtype == I8:
            low, high = (-half, half) if name == "zeros" else (-128, 128) if bits == 6 else (0, 64)
            return torch.randint(low, high, shape, generator=generator, dtype=I8)
        if dtype == torch.uint8:
            return torch.randint(121, 126, shape, generator=generator, dtype=dtype)
        if dtype == FP8:  # the subnormal ones too
            return torch.randint(0x70, shape, generator=generator, dtype=I8).view(FP8)
        size = (1 if "minimum" in name else 1 / max(LEVELS.get(form, [half]))) / (64 if "units" in name else 1)
        return (torch.randn(shape, generator=generator) * size).to(dtype)

    values = torch.randint(-half, half, (outputs, inputs), generator=generator, dtype=I8)
    if form == "fp8":
        values = values.masked_fill(values & 0x7F == 0x7F, 0).view(FP8)
    index = (torch.randperm(inputs, generator=generator) // group).int() if "act-order" in form else None
    planes = {name: plane(name, dtype) for name, dtype in types.items()}
    return Quantized(values, bits=bits, group=group, index=index, levels=LEVELS.get(form, ()), **planes)


def random_stack(inputs, dtype=F32):
    plain = torch.randn(5, inputs, generator=torch.Generator().manual_seed(inputs)).to(dtype)
    forms = {"q4_k": 70, "q6_k": 24, "gptq4-act-order": 131}
    return Stack((*(random_quantized(form, outputs, inputs) for form, outputs in forms.items()), plain))


def same(one, other):
    """Whether two weights are alike in form and in every bit."""
    if isinstance(one, Stack):
        return len(one.parts) == len(other.parts) and all(map(same, one.parts, other.parts))
    if isinstance(one, Quantized):
        return all(same(value, getattr(other, name)) for name, value in vars(one).items())
    if isinstance(one, torch.Tensor):
        return one.dtype == other.dtype and torch.equal(one.float(), other.float())
    return one == other
