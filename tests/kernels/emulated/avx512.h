// The AVX-512 intrinsics that the kernels use, lane by lane, from their descriptions in Intel's manual.
// With this header, the AVX-512 builds of the kernels compile for AVX2.
#pragma once

#include <immintrin.h>
#include <stdint.h>

namespace {

union Lanes {
  __m512i raw;
  __m512 floats;
  __m256 halves[2];
  float f32[16];
  int32_t i32[16];
  uint32_t u32[16];
  int16_t i16[32];
  uint16_t u16[32];
  int8_t i8[64];
  uint8_t u8[64];
};

#define EMULATED __attribute__((noinline, unused, optimize("O3")))

EMULATED __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

EMULATED __m512 cvtph_ps(__m256i x) {
  return Lanes{.halves = {_mm256_cvtph_ps(_mm256_extracti128_si256(x, 0)), _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))}}.floats;
}

EMULATED __m256i cvtps_ph(__m512 x, int) {
  Lanes in{.floats = x};
  return _mm256_set_m128i(_mm256_cvtps_ph(in.halves[1], 0), _mm256_cvtps_ph(in.halves[0], 0));
}

EMULATED int test_epi32_mask(__m512i a, __m512i b) {
  Lanes both{a & b};
  int mask = 0;
  for (int i = 0; i < 16; i++) mask |= (both.i32[i] != 0) << i;
  return mask;
}

EMULATED __m512i madd_epi16(__m512i x, __m512i y) {
  Lanes a{x}, b{y}, out;
  for (int i = 0; i < 16; i++) out.i32[i] = int64_t(a.i16[2 * i]) * b.i16[2 * i] + a.i16[2 * i + 1] * b.i16[2 * i + 1];
  return out.raw;
}

EMULATED __m512i maddubs_epi16(__m512i x, __m512i y) {
  Lanes a{x}, b{y}, out;
  for (int i = 0; i < 32; i++) {
    int sum = a.u8[2 * i] * b.i8[2 * i] + a.u8[2 * i + 1] * b.i8[2 * i + 1];
    out.i16[i] = sum > INT16_MAX ? INT16_MAX : sum < INT16_MIN ? INT16_MIN : sum;
  }
  return out.raw;
}

EMULATED __m512i shuffle_epi8(__m512i x, __m512i y) {
  Lanes table{x}, codes{y}, out;
  for (int i = 0; i < 64; i++) out.u8[i] = codes.i8[i] < 0 ? 0 : table.u8[i / 16 * 16 + codes.u8[i] % 16];
  return out.raw;
}

EMULATED __m512i dpbusd_epi32(__m512i sum, __m512i x, __m512i y) {
  Lanes a{x}, b{y}, out{sum};
  for (int i = 0; i < 64; i++) out.u32[i / 4] += a.u8[i] * b.i8[i];
  return out.raw;
}

// The odd element of each pair goes first.
EMULATED __m512 dpbf16_ps(__m512 sum, __m512bh x, __m512bh y) {
  Lanes a{(__m512i)x}, b{(__m512i)y};
  auto widen = [](uint32_t bits) { return __builtin_bit_cast(float, bits << 16); };
  for (int i = 31; i >= 0; i--) sum[i / 2] = __builtin_fmaf(widen(a.u16[i]), widen(b.u16[i]), sum[i / 2]);
  return sum;
}

}  // namespace

#undef _mm512_cvtps_ph
#define _mm512_fmadd_ps ::fmadd_ps
#define _mm512_cvtph_ps ::cvtph_ps
#define _mm512_cvtps_ph ::cvtps_ph
#define _mm512_test_epi32_mask ::test_epi32_mask
#define _mm512_madd_epi16 ::madd_epi16
#define _mm512_maddubs_epi16 ::maddubs_epi16
#define _mm512_shuffle_epi8 ::shuffle_epi8
#define _mm512_dpbusd_epi32 ::dpbusd_epi32
#define _mm512_dpbf16_ps ::dpbf16_ps
