// Loops that do nothing but read memory, or nothing but multiply, to measure the machine's peaks.
#pragma once

#include "simd.h"

namespace shardline {
namespace {

// Reads `bytes` as that many interleaved runs; a core keeps more requests in flight with several.
inline int32_t read_memory(const uint8_t* data, size_t bytes, int streams, bool prefetch) {
  size_t run = bytes / streams;
  Ints seen{};
  for (size_t at = 0; at + 64 <= run; at += 64) {
    for (int s = 0; s < streams; s++) {
      const uint8_t* from = data + s * run + at;
      if (prefetch) __builtin_prefetch(from + 512);
      UNROLL for (int i = 0; i < 64; i += sizeof seen) seen ^= load<Ints>(from + i);
    }
  }
  return lane_max(seen);
}

// Applies `step` to independent accumulators. Returns the operations done, at `products` multiply-adds for each lane.
template <class Vector, class Step>
INLINE double repeat(int rounds, int products, Step step) {
  constexpr int SUMS = 12;
  Vector sums[SUMS] = {}, a{}, b = opaque(Vector{});
  for (int round = 0; round < rounds; round++)
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = opaque(step(sums[i], a = opaque(a), b));
  return 2. * products * LANES * SUMS * rounds;
}

// Repeats the multiply-add instruction of a format's matmul, with no loads.
inline double multiply_only(Format format, int rounds) {
#if defined(SHARDLINE_VNNI)
  if (format == Format::int8 || format == Format::int4)
    return repeat<Ints>(rounds, 4, [](Ints sum, Ints a, Ints b) { return (Ints)_mm512_dpbusd_epi32((Raw)sum, (Raw)a, (Raw)b); });
#endif
#if defined(SHARDLINE_DOTPROD)
  if (format == Format::int8 || format == Format::int4)
    return repeat<Ints>(rounds, 4, [](Ints sum, Ints a, Ints b) { return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b); });
#endif
#if defined(SHARDLINE_BF16)
  if (format == Format::bf16)
    return repeat<Floats>(rounds, 2, [](Floats sum, Floats a, Floats b) -> Floats {
      return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
    });
#endif
#if defined(X86)
  if (format == Format::int8)
    return repeat<Ints>(rounds, 4, [](Ints sum, Ints a, Ints b) { return sum + dot_shorts((Ints)dot_bytes(a, b), b); });
#endif
  if (format == Format::int8) return repeat<Ints>(rounds, 2, [](Ints sum, Ints a, Ints b) { return sum + dot_shorts(a, b); });
  if (format == Format::int4)
    return repeat<Ints>(rounds, 4, [](Ints sum, Ints a, Ints b) { return (Ints)((UShorts)sum + dot_bytes(a, b)); });
  return repeat<Floats>(rounds, 1, [](Floats sum, Floats a, Floats b) { return fma(a, b, sum); });
}

}  // namespace
}  // namespace shardline
