// Turns a matrix's planes into a float32 scale and shift for each group: weight = value * scale + shift.
//
// A tile expands them onto its stack a few groups ahead, so the matmul need not be compiled for each kind of plane.
// K-quants have small groups, for which that is too slow: only their units are widened ahead.
#pragma once

#include "simd.h"

namespace shardline {
namespace {

constexpr int UNIT_GROUPS = 256 / GROUP;  // in a block that shares a unit
constexpr int CHUNK_GROUPS = 8, CHUNK_PARTS = 2 * CHUNK_GROUPS;  // a part is a GROUP, or half of one

struct Factors {
  Floats scale[PER_PANEL], shift[PER_PANEL];
};

INLINE Halves load_signed_pairs(const uint8_t* from) {
#if defined(SHARDLINE_AVX512)
  return (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(SHARDLINE_AVX2)
  return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return __builtin_convertvector(load<Bytes>(from), Halves);
#endif
}

constexpr int bytes_of(Item item) { return item == Item::f32 ? 4 : item == Item::f16 || item == Item::bf16 ? 2 : 1; }

template <Item ITEM>
INLINE Floats load_numbers(const uint8_t* from) {
  if constexpr (ITEM == Item::i8) return to_floats(load_signed_bytes(from));
  if constexpr (ITEM == Item::f16) return widen(load<Halves>(from));
  if constexpr (ITEM == Item::bf16) return (Floats)(__builtin_convertvector(load<Halves>(from), Words) << 16);
  if constexpr (ITEM == Item::exponent) return (Floats)((Words)load_signed_bytes(from) << 23 & 0x7f800000);
  if constexpr (ITEM == Item::fp8) return widen(load_signed_pairs(from) << 7 & 0xbf80) * 256;
  return load(from);
}

// One panel of a plane.
template <Item ITEM>
struct Numbers {
  static constexpr int BYTES = bytes_of(ITEM);
  const uint8_t* data;
  int phase, shift;

  INLINE Numbers(const Plane& plane, size_t panel)
      : data(plane.data + panel * plane.count * PANEL * BYTES), phase(plane.phase), shift(plane.shift) {}
  INLINE const uint8_t* place(int part) const { return data + ((part + phase) >> shift) * PANEL * BYTES; }
  INLINE Floats operator()(int part, int n) const { return load_numbers<ITEM>(place(part) + n * LANES * BYTES); }
  // Prefetches what the chunk after the next one will read.
  INLINE void fetch(int first, int count) const {
    for (auto *at = place(first + 2 * count), *last = place(first + 3 * count - 1); at <= last; at += 64) __builtin_prefetch(at);
  }
};

template <class Body>
INLINE auto with_numbers(const Plane& plane, size_t panel, Body body) {
  switch (plane.item) {
    case Item::i8: return body(Numbers<Item::i8>(plane, panel));
    case Item::f16: return body(Numbers<Item::f16>(plane, panel));
    case Item::bf16: return body(Numbers<Item::bf16>(plane, panel));
    case Item::exponent: return body(Numbers<Item::exponent>(plane, panel));
    case Item::fp8: return body(Numbers<Item::fp8>(plane, panel));
    default: return body(Numbers<Item::f32>(plane, panel));
  }
}

// Fills `count` parts from `first` on. The shifts are left alone if the matrix has neither zeros nor minimums.
__attribute__((noinline, unused)) void expand(const Matrix& m, int bits, int panel, int first, int count, Factors* out) {
  auto each = [&](auto body, const auto&... planes) {
    (planes.fetch(first, count), ...);
    for (int i = 0; i < count; i++)
      UNROLL for (int n = 0; n < PER_PANEL; n++) body(out[i].scale[n], out[i].shift[n], planes(first + i, n)...);
  };
  Floats half = splat(float(1 << (bits - 1)));
  with_numbers(m.scales, panel, [&](auto scales) {
    if (m.minimums.data)
      each([&](Floats& scale, Floats& shift, Floats own, Floats low) { shift = fma(half, scale = own, low); }, scales,
           Numbers<Item::f16>(m.minimums, panel));
    else if (m.zeros.data)
      each([](Floats& scale, Floats& shift, Floats own, Floats zero) { shift = -zero * (scale = own); }, scales,
           Numbers<Item::i8>(m.zeros, panel));
    else
      each([](Floats& scale, Floats&, Floats own) { scale = own; }, scales);
  });
}

// Loads the units of the block that holds this part: the scales' into `scale`, and the minimums' into `shift`.
template <Item ITEM>
INLINE Factors units_of(const Matrix& m, int panel, int part, bool minimums) {
  Factors units;
  auto read = [&](const Plane& plane, Floats (&out)[PER_PANEL]) {
    Numbers<ITEM> numbers(plane, panel);
    __builtin_prefetch(numbers.place(part) + 128);
    UNROLL for (int n = 0; n < PER_PANEL; n++) out[n] = numbers(part, n);
  };
  read(m.scale_units, units.scale);
  if (minimums) read(m.minimum_units, units.shift);
  return units;
}

// One row's zero point, scale and minimum in one group. `weight` rounds as Quantized.dequantize rounds.
struct RowFactors {
  float zero, scale, minimum;

  RowFactors(const Matrix& m, int bits, int row, int part) {
    auto number = [&](const Plane& plane, float otherwise) {
      if (!plane.data) return otherwise;
      return with_numbers(plane, row / PANEL, [&](auto numbers) -> float { return numbers(part, row % PANEL / LANES)[row % LANES]; });
    };
    zero = m.minimums.data ? -(1 << (bits - 1)) : number(m.zeros, 0);
    scale = number(m.scales, 1) * number(m.scale_units, 1);
    minimum = number(m.minimums, -0.f) * number(m.minimum_units, 1);
  }
  float weight(float value) const { return (value - zero) * scale + minimum; }
};

}  // namespace
}  // namespace shardline
