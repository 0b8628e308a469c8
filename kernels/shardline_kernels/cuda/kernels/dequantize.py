"""Dequantizes layout.py's words. A weight is code * scale + shift, and a code is exact in every dtype.

A GPU converts integers to floats too slowly to keep up with its memory. So 16-bit values are made two at a time, by
masking each field into the mantissa of a power of two and subtracting that power. fp8 fields are moved into place
and scaled by the difference between the exponents' biases, which also serves sm_80. As in the quantizer, fp8's two
NaN codes are not used: a NaN is carried by its group's scale. FP4 is decoded as fp8 is. Any other table's levels are
picked from four constant words, which takes several more instructions for each weight.

FORMAT is a `QuantFormat` as a string. A loop may ask for the same word several times, and the compiler loads it once.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels import layout
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.precision import INTERPRETED, round_to
from shardline_kernels.quantized import BLOCK, FP4_LEVELS, PLANES

# A kernel can read only globals of this type.
PANEL, RUN, STRIP = tl.constexpr(layout.PANEL), tl.constexpr(layout.RUN), tl.constexpr(layout.STRIP)
CHUNK = tl.constexpr(layout.PANEL * layout.RUN)
SCALES, ZEROS, MINIMUMS, SCALE_UNITS, MINIMUM_UNITS = map(tl.constexpr, range(len(PLANES)))
UNIT_COLUMNS = tl.constexpr(BLOCK)


@cache
def format_string(format: layout.QuantFormat) -> str:
    """Encodes a format as a string, which a kernel can take as a constexpr and read with the functions below."""
    floating = format.floating or format.levels == layout.hex_levels(FP4_LEVELS)
    fields = [format.bits, int(floating), format.group, *(getattr(format, name) for name in PLANES)]
    return ",".join(map(str, fields + [format.levels] * bool(format.levels)))


@triton.constexpr_function
def bits_of(format: str) -> int:
    return int(format.split(",")[0])


@triton.constexpr_function
def low_bits_of(format: str) -> int:
    return {"8": 8, "2": 2, "3": 2}.get(format.split(",")[0], 4)


@triton.constexpr_function
def has_levels(format: str) -> bool:
    return len(format.split(",")) > 8


@triton.constexpr_function
def four_levels(format: str, word: int) -> int:
    return int.from_bytes(bytes.fromhex(format.split(",")[8])[4 * word : 4 * word + 4], "little", signed=True)


@triton.constexpr_function
def is_floating(format: str) -> bool:
    return format.split(",")[1] == "1"


@triton.constexpr_function
def group_of(format: str) -> int:
    return int(format.split(",")[2])


@triton.constexpr_function
def type_of(format: str, plane: int) -> str:
    return format.split(",")[3 + plane]


@triton.constexpr_function
def numbers_in_word(format: str, plane: int) -> int:
    return {"": 0, "float32": 1, "int8": 4, "uint8": 4, "float8_e4m3fn": 4}.get(format.split(",")[3 + plane], 2)


@triton.constexpr_function
def has_shifts(format: str) -> bool:
    return any(format.split(",")[4:6])


@triton.constexpr_function
def assembly(bits: int, floating: bool, field: int, bfloat: bool) -> str:
    """Returns PTX that turns two words in $1, and at 3, 5 or 6 bits their high bits in $2, into two values in $0.

    lop3's table 0xEA is a & b | c, and 0x6A is a & b ^ c.
    """

    # sm_80 has no other bfloat16 arithmetic than fma.
    fma = "fma.rn.bf16x2" if bfloat else "fma.rn.f16x2"
    twice = 0x10001
    one, minus_one = (0x3F80, 0xBF80) if bfloat else (0x3C00, 0xBC00)
    if floating:
        gap, factor = (4, 0x7B80) if bfloat else (1, 0x5C00)  # 2^120 or 2^8
        if bits == 4:
            gap, factor = (6, 0x7F00) if bfloat else (3, 0x7800)  # 2^127 or 2^15, since its levels are doubled
        magnitude = 0x8000 - (1 << 16 - bits)
        steps = [f"shl.b32 a, $1, {16 - bits - bits * field}", f"shr.u32 b, a, {gap}"]
        steps += [f"and.b32 a, a, {0x8000 * twice}", f"lop3.b32 a, b, {(magnitude >> gap) * twice}, a, 0xEA"]
        steps += [f"mov.b32 b, {factor * twice}", f"mov.b32 c, {0x8000 * twice}"]
    elif bits < 8:
        power, low = 0x4300 if bfloat else 0x6400, 4 if bits >= 4 else 2  # 128 or 1024
        steps = [f"shr.u32 a, $1, {low * field}", f"lop3.b32 a, a, {((1 << low) - 1) * twice}, {power * twice}, 0xEA"]
        if bits > low:
            move = low - (bits - low) * field
            steps += [f"shl.b32 b, $2, {move}" if move > 0 else f"shr.u32 b, $2, {-move}"]
            steps += [f"lop3.b32 a, b, {((1 << bits) - (1 << low)) * twice}, a, 0xEA"]
        steps += [f"mov.b32 b, {one * twice}", f"mov.b32 c, {(0x8000 + power + (1 << bits - 1)) * twice}"]
    elif bfloat:  # seven bits fit: (128 + those) - (256 if the sign is set, else 128)
        steps = [f"shr.u32 a, $1, {8 * field}", f"lop3.b32 c, a, {0x7F * twice}, {0x4300 * twice}, 0xEA"]
        steps += [f"lop3.b32 a, a, {0x80 * twice}, {0x4300 * twice}, 0xEA", f"mov.b32 b, {minus_one * twice}"]
    else:  # (1024 + 128 + value) - 1152
        steps = [f"shr.u32 a, $1, {8 * field}", f"lop3.b32 a, a, {0xFF * twice}, {0x6480 * twice}, 0x6A"]
        steps += [f"mov.b32 b, {one * twice}", f"mov.b32 c, {0xE480 * twice}"]
    return "{ .reg .b32 a, b, c; " + "; ".join(steps) + f"; {fma} $0, a, b, c; }}"


@triton.jit
def panel_sizes(strips: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns how many elements of `words`, and how many of `scales`, a panel has."""
    BITS: tl.constexpr = bits_of(FORMAT)
    LOW: tl.constexpr = low_bits_of(FORMAT)
    chunks = (strips * BITS + 3) // 4 if BITS != 3 else (strips * LOW + 3) // 4 + (strips + 3) // 4
    return chunks * CHUNK, _plane_start(strips, FORMAT, MINIMUM_UNITS + 1)


@triton.jit
def load_codes(
    words: tl.tensor, strips: tl.tensor, strip: tl.tensor, run: tl.tensor, FORMAT: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Loads a run's codes. `words` points into a panel's first chunk. In float32, `strip` and `run` may be tensors."""
    BITS: tl.constexpr = bits_of(FORMAT)
    LOW: tl.constexpr = low_bits_of(FORMAT)
    FIELDS: tl.constexpr = 2 if BITS == 8 else 4
    if LOW == 2:
        low = _shared_fields(words, strip, LOW)
    else:
        low = tl.load(words + (strip * (4 // FIELDS) + run // FIELDS) * CHUNK)
    high = low
    if BITS > LOW:
        high = _shared_fields(words + (strips if LOW == 4 else (strips + 1) // 2) * CHUNK, strip, BITS - LOW)
    if INTERPRETED or dtype == tl.float32 or (has_levels(FORMAT) and not is_floating(FORMAT)):  # no PTX for these
        code = low.to(tl.int32) >> run % FIELDS * LOW
        if has_levels(FORMAT):
            first = tl.where(code & 4 == 0, four_levels(FORMAT, 0), four_levels(FORMAT, 1))
            last = tl.where(code & 4 == 0, four_levels(FORMAT, 2), four_levels(FORMAT, 3))
            wide = _signed_byte(tl.where(code & 8 == 0, first, last) >> (code & 3) * 8)
        elif BITS < 8:
            above = high.to(tl.int32) >> run * (BITS - LOW) & (1 << BITS - LOW) - 1
            wide = ((code & (1 << LOW) - 1 | above << LOW) - (1 << BITS - 1)).to(tl.float32)
        elif is_floating(FORMAT):
            wide = _fp8_byte(code)
        else:
            wide = code.to(tl.int8).to(tl.float32)
        codes = round_to(wide, dtype)
    else:
        ptx: tl.constexpr = assembly(BITS, is_floating(FORMAT), run % FIELDS, dtype == tl.bfloat16)
        codes = tl.inline_asm_elementwise(ptx, "=r,r,r", [low, high], dtype.value, is_pure=True, pack=2)
    return codes


@triton.jit
def _shared_fields(words: tl.tensor, strip: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads the words in which several strips have fields of one or two bits, with this strip's at the low end."""
    SHARING: tl.constexpr = 4 // WIDTH
    return tl.load(words + strip // SHARING * CHUNK) >> tl.cast(strip % SHARING * (16 // SHARING), tl.int16)


@triton.jit
def _signed_byte(word: tl.tensor) -> tl.tensor:
    """Converts the low byte to float32, by way of the mantissa of 2^23."""
    return (word & 0xFF ^ 0x4B000080).to(tl.float32, bitcast=True) - (8388608.0 + 128)


@triton.jit
def _fp8_byte(word: tl.tensor) -> tl.tensor:
    half = ((word & 0x80) << 8 | (word & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 256.0


@triton.jit
def load_factors(
    scales: tl.tensor, strips: tl.tensor, strip: tl.tensor, column: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the float32 scale and shift of a column of a strip. `scales` points at a panel's first words."""
    scale = _number(scales, strips, strip, column, FORMAT, SCALES)
    if numbers_in_word(FORMAT, SCALE_UNITS):
        scale *= _number(scales, strips, strip, column, FORMAT, SCALE_UNITS)
    if numbers_in_word(FORMAT, ZEROS):
        shift = -scale * _number(scales, strips, strip, column, FORMAT, ZEROS)
    elif numbers_in_word(FORMAT, MINIMUMS):
        shift = _number(scales, strips, strip, column, FORMAT, MINIMUMS)
        if numbers_in_word(FORMAT, MINIMUM_UNITS):
            shift *= _number(scales, strips, strip, column, FORMAT, MINIMUM_UNITS)
        shift += scale * (1 << bits_of(FORMAT) - 1)
    else:
        shift = tl.full(scale.shape, 0.0, tl.float32)
    return scale, shift


@triton.jit
def load_weights(
    words: tl.tensor, scales: tl.tensor, strips: tl.tensor, strip: tl.tensor, run: tl.tensor, lanes: tl.tensor,
    FORMAT: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads some of a run's weights as float32, by way of codes in `dtype`. `lanes` are their places in the run."""
    scale, shift = load_factors(scales, strips, strip, run * RUN, FORMAT)
    if group_of(FORMAT) < RUN:
        next_scale, next_shift = load_factors(scales, strips, strip, run * RUN + RUN // 2, FORMAT)
        scale, shift = tl.where(lanes < RUN // 2, scale, next_scale), tl.where(lanes < RUN // 2, shift, next_shift)
    weights = load_codes(words, strips, strip, run, FORMAT, dtype).to(tl.float32) * scale
    if has_shifts(FORMAT):
        weights += shift
    return weights


@triton.jit
def _number(
    scales: tl.tensor, strips: tl.tensor, strip: tl.tensor, column: tl.tensor, FORMAT: tl.constexpr, PLANE: tl.constexpr
) -> tl.tensor:
    """Loads one plane's number for a column, as float32."""
    WIDTH: tl.constexpr = UNIT_COLUMNS if PLANE >= SCALE_UNITS else group_of(FORMAT)
    EACH: tl.constexpr = numbers_in_word(FORMAT, PLANE)
    SPAN: tl.constexpr = WIDTH * EACH  # a word's columns
    if SPAN <= STRIP:
        index, within = strip * (STRIP // SPAN) + column // SPAN, column % SPAN
    else:
        index, within = strip // (SPAN // STRIP), strip % (SPAN // STRIP) * STRIP + column
    word = tl.load(scales + (_plane_start(strips, FORMAT, PLANE) + index * PANEL)) >> within // WIDTH * (32 // EACH)
    if type_of(FORMAT, PLANE) == "float16":
        number = word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif type_of(FORMAT, PLANE) == "int8":
        number = _signed_byte(word)
    elif type_of(FORMAT, PLANE) == "uint8":
        number = ((word & 0xFF) << 23).to(tl.float32, bitcast=True)
    elif type_of(FORMAT, PLANE) == "float8_e4m3fn":
        number = _fp8_byte(word)
    else:
        number = (word << 32 - 32 // EACH).to(tl.float32, bitcast=True)
    return number


@triton.jit
def _plane_start(strips: tl.tensor, FORMAT: tl.constexpr, PLANE: tl.constexpr) -> tl.tensor:
    words = strips * 0
    for plane in tl.static_range(PLANE):
        if numbers_in_word(FORMAT, plane):
            span = (UNIT_COLUMNS if plane >= SCALE_UNITS else group_of(FORMAT)) * numbers_in_word(FORMAT, plane)
            words += (strips * STRIP + span - 1) // span
    return words * PANEL


def dequantize(part: layout.Part, first_panel: int, slab: Tensor) -> None:
    """Fills `slab` [whole panels of outputs, inputs] with the part's weights, from `first_panel` on."""
    _dequantize[part.strips, len(slab) // layout.PANEL](
        slab, part.data, part.scales, first_panel, part.inputs, part.offset, format_string(part.format)
    )


@Kernel
@triton.jit(do_not_specialize=["first_panel"])
def _dequantize(
    slab: tl.tensor, words: tl.tensor, scales: tl.tensor, first_panel: tl.tensor, inputs: tl.tensor,
    offset: tl.tensor, FORMAT: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one strip of one panel."""
    strips, strip, panel = tl.num_programs(0), tl.program_id(0), tl.program_id(1).to(tl.int64)
    panel_words, panel_scales = panel_sizes(strips, FORMAT)
    lanes, columns = tl.arange(0, PANEL)[:, None], tl.arange(0, RUN)[None, :]
    words += (first_panel + panel) * panel_words + lanes * RUN + columns
    scales += (first_panel + panel) * panel_scales + lanes
    slab += (panel * PANEL + lanes) * inputs
    dtype: tl.constexpr = slab.dtype.element_ty
    runs = ()
    for run in tl.static_range(STRIP // RUN):  # before any store, after which a word would be loaded again
        runs += (load_weights(words, scales, strips, strip, run, columns, FORMAT, dtype),)  # type: ignore[assignment]
    for run in tl.static_range(STRIP // RUN):
        column = strip * STRIP + run * RUN - offset + columns
        tl.store(slab + column, round_to(runs[run], slab.dtype.element_ty), (column >= 0) & (column < inputs))
