// Vectors of the build's native width, and the few operations that differ between instruction sets.
// Everything is compiled with -ffp-contract=off, so the only fused operations are the calls to `fma`.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../kernels.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace shardline {
namespace {

#if defined(SHARDLINE_AVX512)
constexpr int LANES = 16, REGISTERS = 32;
#define X86(op) _mm512_##op
using Raw = __m512i;
#elif defined(SHARDLINE_AVX2)
constexpr int LANES = 8, REGISTERS = 16;
#define X86(op) _mm256_##op
using Raw = __m256i;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using UShorts = uint16_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
using Octets = uint8_t __attribute__((vector_size(4 * LANES)));
using Bytes = int8_t __attribute__((vector_size(LANES)));

constexpr int PER_PANEL = PANEL / LANES;
constexpr float INF = __builtin_inff();

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<n>()) for 1 <= n <= MOST, which turns a row count into a template argument.
template <int MOST, class Body>
INLINE void with_count(int n, Body body) {
  if (n == MOST) return body(Count<MOST>());
  if constexpr (MOST > 1) with_count<MOST - 1>(n, body);
}

template <class T>
constexpr T smaller(T a, T b) { return a < b ? a : b; }
template <class T>
constexpr T larger(T a, T b) { return a > b ? a : b; }

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// Narrows each lane to a byte. The values must fit.
INLINE Bytes low_bytes(Ints x) {
#if defined(SHARDLINE_AVX2)  // GCC would convert lane by lane
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((Raw)x), _mm256_extracti128_si256((Raw)x, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

// Loads min(count, LANES) floats; the other lanes hold `fill`.
INLINE Floats load_some(const float* from, int count, float fill = 0) {
  if (count >= LANES) return load(from);
  Floats value = splat(fill);
  for (int i = 0; i < count; i++) value[i] = from[i];
  return value;
}

INLINE void store_some(float* to, Floats value, int count) {
  if (count >= LANES) return store(to, value);
  for (int i = 0; i < count; i++) to[i] = value[i];
}

INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(X86)
  return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// Combines the lanes as a balanced tree.
template <class Vector, class Combine>
INLINE auto fold(Vector x, Combine combine) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2)
    x = combine(x, __builtin_shuffle(x, lane_numbers() ^ distance));
  return x[0];
}

template <class Vector>
INLINE auto lane_sum(Vector x) { return fold(x, [](Vector a, Vector b) { return a + b; }); }
template <class Vector>
INLINE auto lane_max(Vector x) { return fold(x, [](Vector a, Vector b) { return a > b ? a : b; }); }

// Transposes a square of vectors. Two rounds of zips transpose each 4 by 4 block, and the blocks then change places.
INLINE void transpose(Floats (&square)[LANES]) {
  Ints lane = lane_numbers(), zip = (lane & ~3) + (lane >> 1 & 1) + (lane & 1) * LANES;
  UNROLL for (int distance = 2; distance; distance /= 2) {
    UNROLL for (int i = 0; i < LANES; i++) {
      if (i & distance) continue;
      Floats a = square[i], b = square[i | distance];
      square[i] = __builtin_shuffle(a, b, zip), square[i | distance] = __builtin_shuffle(a, b, zip + 2);
    }
  }
  UNROLL for (int distance = 4; distance < LANES; distance *= 2) {
    Ints low = (lane & distance) != 0 ? lane - distance + LANES : lane;
    UNROLL for (int i = 0; i < LANES; i++) {
      if (i & distance) continue;
      Floats a = square[i], b = square[i | distance];
      square[i] = __builtin_shuffle(a, b, low), square[i | distance] = __builtin_shuffle(a, b, low + distance);
    }
  }
}

template <class Mask>
INLINE bool any(Mask mask) {
#if defined(SHARDLINE_AVX512)
  return _mm512_test_epi32_mask((Raw)mask, (Raw)mask);
#elif defined(SHARDLINE_AVX2)
  return _mm256_movemask_epi8((Raw)mask);
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// Rounds to the nearest whole number, ties to even, for |x| < 2^22.
INLINE Floats nearest(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

INLINE Floats clamp(Floats x, float low, float high) {  // keeps NaN
  x = x < low ? splat(low) : x;
  return x > high ? splat(high) : x;
}

// e^x for x <= 88. Zero below -80, which keeps slow subnormal numbers out of later sums. Keeps NaN.
INLINE Floats exp(Floats x) {
  Floats shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
  Floats r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), x));  // x - n ln 2, in two exact parts
  Floats series = splat(1.f / 720);
  series = fma(series, r, splat(1.f / 120));
  series = fma(series, r, splat(1.f / 24));
  series = fma(series, r, splat(1.f / 6));
  series = fma(series, r, splat(.5f));
  series = fma(series, r, splat(1.f));
  series = fma(series, r, splat(1.f));
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -80.f ? Floats{} : series * power;
}

INLINE Floats widen(Halves x) {
#if defined(SHARDLINE_AVX512)
  return _mm512_cvtph_ps((__m256i)x);
#elif defined(SHARDLINE_AVX2)
  return _mm256_cvtph_ps((__m128i)x);
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16((float16x4_t)x);
#else
  Words bits = __builtin_convertvector(x, Words), rest = (bits & 0x7fff) << 13;
  Words value = rest >= 0x0f800000 ? rest | 0x7f800000 : (Words)((Floats)rest * 0x1p112f);
  return (Floats)(value | (bits & 0x8000) << 16);
#endif
}

// Converts to float16, rounding to nearest and saturating at the largest finite value. Keeps NaN.
INLINE Halves narrow(Floats x) {
  x = clamp(x, -65504.f, 65504.f);
#if defined(X86)
  return (Halves)X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT);
#else
  Floats size = magnitude(x);
  Words bits = (Words)size, normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  Words subnormal = (Words)(size + .5f) - 0x3f000000;  // the sum's last bit is worth 2^-24
  Words value = size != size ? Words{} + 0x7e00 : size < 0x1p-14f ? subnormal : normal;
  return __builtin_convertvector(value | ((Words)x >> 16 & 0x8000), Halves);
#endif
}

INLINE Ints load_signed_bytes(const void* from) {
#if defined(__AVX512F__)  // GCC would convert in pieces
  return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from));
#elif defined(SHARDLINE_AVX2)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif defined(__aarch64__)
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from))))));
#elif defined(__x86_64__) && !defined(SHARDLINE_AVX512)
  __m128i bytes = _mm_cvtsi32_si128(load<int32_t>(from)), pairs = _mm_unpacklo_epi8(bytes, bytes);
  return (Ints)_mm_unpacklo_epi16(pairs, pairs) >> 24;
#else
  return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

// The element types of the KV cache. int8 codes are loaded without their scale.
INLINE Floats load_floats(const int8_t* from) { return to_floats(load_signed_bytes(from)); }
INLINE Floats load_floats(const float* from) { return load(from); }
INLINE Floats load_floats(const uint16_t* from) { return widen(load<Halves>(from)); }
INLINE void store_floats(float* to, Floats x) { store(to, x); }
INLINE void store_floats(uint16_t* to, Floats x) { store(to, narrow(x)); }

// In each 32-bit lane, the sum of the two products of signed 16-bit halves.
INLINE Ints dot_shorts(Ints a, Ints b) {
#if defined(X86)
  return (Ints)X86(madd_epi16)((Raw)a, (Raw)b);
#elif defined(__x86_64__)
  return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return ((Ints)((Words)a << 16) >> 16) * ((Ints)((Words)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

// In each 16-bit lane, the sum of the two products of unsigned with signed bytes. The sum must fit.
INLINE UShorts dot_bytes(Ints unsigned_bytes, Ints signed_bytes) {
#if defined(X86)
  return (UShorts)X86(maddubs_epi16)((Raw)unsigned_bytes, (Raw)signed_bytes);
#else
  UShorts u = (UShorts)unsigned_bytes, s = (UShorts)signed_bytes;
  return (u & 255) * (UShorts)((Shorts)(s << 8) >> 8) + (u >> 8) * (UShorts)((Shorts)s >> 8);
#endif
}

// Replaces each byte, which is under 16, with that byte of a table. The table fills every 16 bytes of its vector.
INLINE Words look_up(Words table, Words codes) {
#if defined(X86)
  return (Words)X86(shuffle_epi8)((Raw)table, (Raw)codes);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
  return (Words)__builtin_shuffle((Octets)table, (Octets)codes);
#endif
}

// Hides a vector's value from the optimizer, at no cost. This holds a tile's steps in the order written. Otherwise GCC
// regroups them, in ways that need more registers than there are.
template <class Vector>
INLINE Vector opaque(Vector x) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(x));
#elif defined(__x86_64__) && (defined(__AVX512F__) || !defined(SHARDLINE_AVX512))
  asm volatile("" : "+v"(x));
#else
  asm volatile("" : "+m"(x));
#endif
  return x;
}

// sums[r][n] = combine(sums[r][n], row(r), column(n)), holding the shorter side in registers.
template <int ROWS, int WIDTH, class Sum, class Row, class Column, class Combine>
INLINE void outer(Sum (&sums)[ROWS][WIDTH], Row row, Column column, Combine combine) {
  if constexpr (ROWS < WIDTH) {
    decltype(row(0)) rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) rows[r] = row(r);
    UNROLL for (int n = 0; n < WIDTH; n++) {
      auto value = column(n);
      UNROLL for (int r = 0; r < ROWS; r++) sums[r][n] = opaque(combine(sums[r][n], rows[r], value));
    }
  } else {
    decltype(column(0)) columns[WIDTH];
    UNROLL for (int n = 0; n < WIDTH; n++) columns[n] = column(n);
    UNROLL for (int r = 0; r < ROWS; r++) {
      auto value = row(r);
      UNROLL for (int n = 0; n < WIDTH; n++) sums[r][n] = opaque(combine(sums[r][n], value, columns[n]));
    }
  }
}

template <int ROWS, int WIDTH, class Row, class Column>
INLINE void outer_fma(Floats (&sums)[ROWS][WIDTH], Row row, Column column) {
  outer(sums, [&](int r) { return splat(row(r)); }, column, [](Floats s, Floats a, Floats b) { return fma(a, b, s); });
}

// Returns how many panels (1, 2 or 4) a tile of `rows` can span with at most `sums` accumulators.
constexpr int panels_for(int rows, int sums) {
  return rows * 4 * PER_PANEL <= sums ? 4 : rows * 2 * PER_PANEL <= sums ? 2 : 1;
}

constexpr int FLOAT_SUMS = REGISTERS * 3 / 4;
constexpr int FLOAT_ROWS = smaller(6, FLOAT_SUMS / PER_PANEL);

}  // namespace
}  // namespace shardline
