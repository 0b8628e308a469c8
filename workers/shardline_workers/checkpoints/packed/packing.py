"""Reads how a checkpoint was quantized from its config, and refuses what cannot be served. It imports no torch."""

import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from shardline_core.errors import SetupError
from shardline_workers.checkpoints.packed.patterns import in_model_names, matched_share, read_patterns
from shardline_workers.checkpoints.refusals import unsupported
from shardline_workers.checkpoints.schemes import Precision, Scheme
from shardline_workers.models.architecture import Architecture

Settings = dict[str, Any]
Layout = Literal["gptq", "awq", "compressed", "exl2"]
Zeros = Literal["exact", "less one", "words less one"]  # how zero points are stored

# Older tools wrote these beside config.json.
OLD_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
FP8_BYTES = 1 + 4 / 128  # that a weight is held in
WHOLE_ROW = 0  # as a group's size
FIELDWISE_GPTQMODEL = (7, 8)  # earlier releases take one from a whole word of zero points, so a zero borrows
OTHER_METHODS = {
    "exl3": "EXL3",
    "bitsandbytes_4bit": "bitsandbytes",
    "bitsandbytes_8bit": "bitsandbytes",
}
# These options of GPTQ, AWQ and AutoRound change what the tensors mean, unless they have one of the values listed.
# Their other options describe the calibration or choose a kernel.
PLAIN_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("is_marlin_format", "rotation", "rotation_config", "hadamard_config", "adapter"), ()),
    **dict.fromkeys(("super_bits", "static_kv_dtype", "static_attention_dtype"), ()),
    "pack_dtype": ("int32", "torch.int32"),
    "data_type": ("int", "int_sym", "int_asym", "float", "fp"),
    "act_bits": (16, 32),
}
COMPRESSED_FORMATS = (
    *("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized"),
)
FP4 = {32: ("mxfp4", 4.25 / 8), 16: ("nvfp4", 4.625 / 8)}  # by group: the name, and the bytes that a weight is held in
MODELOPT_FP8 = ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo")
MODELOPT_FP4 = ("nvfp4", "w4a16_nvfp4")
COMPRESSED_KEYS = ("quant_method", "config_groups", "format", "quantization_status", "ignore", "version")
GROUP_KEYS = ("targets", "weights", "input_activations", "format")
WEIGHT_KEYS = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder")
CALIBRATION_KEYS = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype", "global_compression_ratio")


class Packing(Struct, frozen=True):
    """Holds what a quantized checkpoint's shapes do not say. Its matrices may each use any of these sizes."""

    name: str
    layout: Layout
    bits: tuple[int, ...]  # the usual one first
    groups: tuple[int, ...]  # columns that share a scale
    floating: bool = False
    zeros: Zeros = "exact"
    block_rows: tuple[int, ...] = ()  # rows that share a scale, besides one and all
    symmetric: bool = False  # a zero point can only be in the middle
    average: float = 0  # bytes per weight, if the fields above do not give them
    skipped: tuple[str, ...] = ()  # shell patterns for the modules that are not quantized
    also_skipped: tuple[str, ...] = ()  # those of the methods that came to be read later
    in_fp8: tuple[str, ...] = ()  # those in fp8, among others in FP4

    def scheme(self, model: Architecture) -> Scheme:
        # Memory is planned from the config, as if every quantized matrix had the default bit width.
        bits, group = self.bits[0], held_group(self.groups[0])
        extra = 4 if self.floating else 2 if self.symmetric else 3  # bytes for each group
        quantized = self.average or bits / 8 + extra / group
        skipped, in_fp8 = self.skipped, tuple[str, ...]()
        # The weights version hashes this estimate, so models of plain attention keep the one that was released.
        if len(model.attentions) < len(model.layer_specs):
            skipped, in_fp8 = in_model_names(skipped + self.also_skipped), in_model_names(self.in_fp8)
        plain, fp8 = matched_share(model, skipped), matched_share(model, in_fp8)
        average = quantized + (2 - quantized) * plain + (FP8_BYTES - quantized) * fp8
        precision = Precision(bits, group, self.floating, average, quantized if plain or fp8 else None)
        return Scheme(self.name, precision, imported=True)


def held_group(group: int) -> int:
    """Returns the group size that the kernels use. It is at most 128, so a wider group's scale is repeated."""
    return math.gcd(group, 128)


def read_packing(config: Settings, old_files: dict[str, Settings], what: str) -> Packing | None:
    """Reads a config's quantization settings, or returns None. `old_files` holds the OLD_FILES that exist."""
    settings = config.get("quantization_config") or config.get("compression_config")
    if "quantization_config" not in config and isinstance(text := config.get("text_config"), dict):
        settings = settings or text.get("quantization_config")
    if settings is not None and not isinstance(settings, dict):
        raise SetupError(f"The quantization_config of {what} must be a JSON object.")
    method = settings and (settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else None))
    for file, old in old_files.items():
        if not settings or str(method).lower() == OLD_FILES[file]:  # some writers leave half of it out of config.json
            settings = {"quant_method": OLD_FILES[file]} | old | (settings or {})
            method = settings["quant_method"] or method
    if isinstance(config.get("quantization"), dict) and not method:
        raise unsupported(what, "MLX")
    if not settings:
        return None
    if not method and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        method = "bitsandbytes"
    if not (reader := READERS.get(name := str(method).lower().replace("_", "-"))):
        raise unsupported(what, OTHER_METHODS.get(str(method).lower(), str(method)[:40]) if method else "an unnamed")
    try:
        packing = reader(settings)
        listed = (settings.get(key) for key in ("ignore", "modules_to_not_convert", "ignored_layers"))
        skipped = read_patterns(next((each for each in listed if each and isinstance(each, list)), None))
        return packing if packing.skipped else replace(packing, also_skipped=skipped)
    except Refusal as error:
        raise SetupError(f"{what} cannot be served: its {name} setting {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SetupError(f"The quantization_config of {what} is not valid for {name}: {error!r:.200}.") from None


class Refusal(Exception):
    """Names a quantization setting that is not supported."""

    def __init__(self, name: str, value: object, supported: Iterable[object] = ()) -> None:
        shown = ", ".join(map(str, supported))
        remedy = f"Supported: {shown}." if shown else "Use a checkpoint that was made without it."
        super().__init__(f"{name!s:.60} is {json.dumps(value):.120}, which is not supported. {remedy}")


def _choice(name: str, value: Any, *supported: Any) -> Any:
    value = value.lower() if isinstance(value, str) else value
    if value not in supported or type(value) not in map(type, supported):
        raise Refusal(name, value, supported)
    return value


def _group(value: Any, bits: Iterable[int]) -> int:
    least = 16 if set(bits) == {4} else 32
    if type(value) is not int or not (value == -1 or (0 < value < 2**31 and value % least == 0)):
        raise Refusal("group_size", value, (-1, f"multiples of {least}"))
    return max(value, WHOLE_ROW)


def _sizes(settings: Settings, supported_bits: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the bit widths and the group sizes in use, including those of matrices with settings of their own."""
    usual = {"bits": settings.get("w_bit", 4), "group_size": settings.get("q_group_size", 128)} | settings
    exceptions = [each for key in ("dynamic", "extra_config") for each in (settings.get(key) or {}).values()]
    bits, groups = [], []
    for own in [usual, *(usual | each for each in exceptions if each and each.get("bits") not in (16, 32))]:
        for name, plain in PLAIN_OPTIONS.items():
            if own.get(name) and own[name] not in plain:
                raise Refusal(name, own[name], plain[:1])
        bits.append(_choice("bits", own["bits"], *supported_bits))
        groups.append(_group(own["group_size"], bits[-1:]))
    return tuple(dict.fromkeys(bits)), tuple(dict.fromkeys(groups))


def _name(method: str, bits: tuple[int, ...], groups: tuple[int, ...]) -> str:
    return f"{method}-int{bits[0]}{f'-{groups[0]}' if groups[0] else ''}"


def _gptq(settings: Settings) -> Packing:
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version = _choice(key, settings.get(key) or "gptq", "gptq", "gptq_v2")
    bits, groups = _sizes(settings, (4, 8))
    writer = re.search(r"gptqmodel:(\d+)\.(\d+)", str((settings.get("meta") or {}).get("quantizer")))
    borrows = writer and (int(writer[1]), int(writer[2])) < FIELDWISE_GPTQMODEL
    zeros: Zeros = "exact" if version == "gptq_v2" else "words less one" if borrows else "less one"
    symmetric = settings.get("sym") is True
    return Packing(_name(version, bits, groups), "gptq", bits, groups, zeros=zeros, symmetric=symmetric)


def _awq(settings: Settings) -> Packing:
    for key in ("version", "format", "checkpoint_format"):
        _choice(key, settings.get(key) or "gemm", "gemm")
    if str(settings.get("backend")).lower() == "llm-awq":
        raise Refusal("backend", settings["backend"], ["autoawq"])
    bits, groups = _sizes(settings, (4,))
    return Packing(_name("awq", bits, groups), "awq", bits, groups)


def _auto_round(settings: Settings) -> Packing:
    """Reads AutoRound's settings. Its checkpoints use GPTQ's or AWQ's layout."""
    formats = ("auto_round:auto_gptq", "auto_round:auto_awq", "auto_round:gptqmodel", "auto_round")
    kind = _choice("packing_format", settings.get("packing_format"), *formats)
    own = {key: value for key, value in settings.items() if key not in ("format", "version", "backend")}
    if kind.endswith("awq"):
        return _awq(own)
    return _gptq(own | {"checkpoint_format": "gptq" if kind.endswith("auto_gptq") else "gptq_v2"})


def _only(settings: Settings, *known: str) -> None:
    for name, value in settings.items():
        if value and name not in (*known, *CALIBRATION_KEYS):
            raise Refusal(name, value)


def _compressed(settings: Settings) -> Packing:
    if (sparsity := settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Refusal("sparsity_config", sparsity["format"], ["dense"])
    _only(settings, *COMPRESSED_KEYS, "sparsity_config", "kv_cache_scheme")  # --kv-dtype decides the cache's type
    _choice("format", settings.get("format"), *COMPRESSED_FORMATS)
    bits, groups, block_rows, floating, symmetric = [], [], [], [], True
    for group in settings["config_groups"].values():
        _only(group, *GROUP_KEYS)
        _choice("format", group.get("format") or settings["format"], *COMPRESSED_FORMATS)
        _only(weights := group["weights"], *WEIGHT_KEYS)
        floating.append(_choice("type", weights.get("type", "int"), "int", "float") == "float")
        bits.append(_choice("num_bits", weights.get("num_bits", 8), 4, 8))
        # Activations in fp8 or FP4 are left wider than the checkpoint asks, as on any GPU that has neither.
        if (inputs := group.get("input_activations")) and not (floating[-1] and inputs.get("type") == "float"):
            kind = f"{inputs.get('type', 'int')}{inputs.get('num_bits', 8)}"
            raise Refusal("input_activations", kind, ("W4A16", "W8A16", "FP8", "MXFP4", "NVFP4"))
        strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
        _choice("strategy", strategy, "tensor", "channel", "group", "block", "tensor_group")
        width = weights["group_size"] if strategy.endswith("group") else -1
        if floating[-1] and bits[-1] == 4:
            _choice("group_size", width, *FP4)
        if strategy == "block":
            height, width = weights["block_structure"]
            block_rows.append(_height(height))
        groups.append(_group(width, bits[-1:]))
        symmetric &= bool(weights.get("symmetric", True))
        if floating[-1] and not weights.get("symmetric", True):
            raise Refusal("symmetric", False, ["true, for floats"])
    if floating[0] and bits[0] == 4:
        return replace(
            _fp4("compressed-", groups[0]),
            bits=tuple(bits),
            groups=(32, *groups),
            block_rows=tuple(block_rows),
            symmetric=symmetric,
            skipped=read_patterns(settings.get("ignore")),
        )
    name = "compressed-fp8" if floating[0] else f"compressed-w{bits[0]}a16{f'-{groups[0]}' if groups[0] else ''}"
    return Packing(name, "compressed", tuple(bits), tuple(groups), floating[0], "exact", tuple(block_rows), symmetric)


def _fp8(settings: Settings) -> Packing:
    """Reads the settings of an fp8 checkpoint, as Qwen and DeepSeek publish it and as AutoFP8 writes it."""
    _choice("fmt", settings.get("fmt") or "e4m3", "e4m3", "float8_e4m3fn")
    _choice("scale_fmt", settings.get("scale_fmt") or "float", "float", "ue8m0")  # those are floats too: powers of two
    height, width = settings.get("weight_block_size") or (1, -1)
    return Packing("fp8-checkpoint", "compressed", (8,), (_group(width, [8]),), True, "exact", (_height(height),), True)


def _fbgemm(settings: Settings) -> Packing:
    return replace(_fp8(settings), skipped=read_patterns(settings.get("modules_to_not_convert")))


def _fp4(maker: str, group: int) -> Packing:
    """A matrix's tensors show which kind of FP4 it has. The sizes given here are for any that is in fp8 instead."""
    name, average = FP4[group]
    return Packing(maker + name, "compressed", (4,), (32, WHOLE_ROW, 128), block_rows=(128,), average=average)


def _mxfp4(settings: Settings) -> Packing:
    """Reads gpt-oss's settings. Only its experts are quantized."""
    return replace(_fp4("", 32), skipped=("*.self_attn",))


def _modelopt(settings: Settings) -> Packing:
    """Reads ModelOpt's settings, from the config or hf_quant_config.json. Those for activations and KV do not apply."""
    settings = (settings.get("quantization") or {}) | settings
    layers = {"*": settings}
    if str(settings.get("quant_algo")).lower() == "mixed_precision":
        layers = settings["quantized_layers"]
    kinds = [_choice("quant_algo", each.get("quant_algo"), *MODELOPT_FP8, *MODELOPT_FP4) for each in layers.values()]
    skipped = read_patterns(settings.get("ignore") or settings.get("exclude_modules"))
    if set(kinds).isdisjoint(MODELOPT_FP4):
        return Packing("modelopt-fp8", "compressed", (8,), (WHOLE_ROW, 128), True, block_rows=(128,), skipped=skipped)
    for each, kind in zip(layers.values(), kinds, strict=True):
        if kind in MODELOPT_FP4:
            _choice("group_size", each.get("group_size") or 16, 16)
    in_fp8 = read_patterns(name for name, kind in zip(layers, kinds, strict=True) if kind in MODELOPT_FP8)
    return replace(_fp4("modelopt-", 16), skipped=skipped, in_fp8=in_fp8)


def _exl2(settings: Settings) -> Packing:
    """A matrix is held at its widest group's bits, which are often one more than the average, and a bit of scales."""
    if not 1 <= (bits := settings.get("bits", 4)) <= 9:
        raise Refusal("bits", bits, ["2 to 8"])
    held = next(width for width in (4, 5, 6, 8) if width >= min(bits + 1, 8))
    return Packing("exl2", "exl2", (4 if held < 8 else 8,), (32,), average=(held + 1) / 8)


def _height(value: Any) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise ValueError(f"a block has {value} rows")
    return value


READERS: dict[str, Callable[[Settings], Packing]] = {
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "intel/auto-round": _auto_round,
    "compressed-tensors": _compressed,
    "fp8": _fp8,
    "fbgemm-fp8": _fbgemm,
    "mxfp4": _mxfp4,
    **dict.fromkeys(("modelopt", "modelopt-fp4", "modelopt-fp8", "modelopt-mixed"), _modelopt),
    "exl2": _exl2,
}
