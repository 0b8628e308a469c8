// Rounds vectors for an int8 KV cache. shardline_kernels/kv8.py defines the codes, the scales and the rotation.
#pragma once

#include "simd.h"

namespace shardline {
namespace {

template <class T>
constexpr bool SCALED = sizeof(T) == 1;

// Calls `body` with a null pointer to a cache's element type.
template <class Body>
INLINE void with_item(int item_bytes, Body body) {
  if (item_bytes == 1) return body(static_cast<int8_t*>(nullptr));
  if (item_bytes == 2) return body(static_cast<uint16_t*>(nullptr));
  body(static_cast<float*>(nullptr));
}

// Applies the orthonormal Walsh-Hadamard transform in place, to runs of the largest power of two that divides `dim`.
void hadamard(float* x, int dim) {
  int size = dim & -dim;
  float factor = 1 / __builtin_sqrt(size);
  for (int i = 0; i < dim; i += LANES) {
    Floats own = load_some(x + i, dim - i) * factor;
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
      Floats other = __builtin_shuffle(own, lane_numbers() ^ distance);
      if (distance < size) own = (lane_numbers() & distance) != 0 ? other - own : own + other;
    }
    store_some(x + i, own, dim - i);
  }
  for (int distance = LANES; distance < size; distance *= 2) {
    for (int i = 0; i < dim; i += LANES) {
      if (i & distance) continue;
      Floats low = load(x + i), high = load(x + i + distance);
      store(x + i, low + high), store(x + i + distance, low - high);
    }
  }
}

// Writes the codes of `count` numbers, and zeros up to the next multiple of LANES. Returns their scale.
INLINE float round_to_codes(const float* x, int count, int8_t* codes) {
  Ints peak{};  // compared as integers, so that a NaN wins and reaches the scale
  for (int i = 0; i < count; i += LANES) {
    Ints size = (Ints)magnitude(load_some(x + i, count - i));
    peak = size > peak ? size : peak;
  }
  float scale = __builtin_bit_cast(float, lane_max(peak)) / 127;
  for (int i = 0; i < count; i += LANES) {
    Floats code = clamp(load_some(x + i, count - i) / scale, -127, 127);
    store(codes + i, low_bytes(__builtin_convertvector(code == code ? nearest(code) : Floats{}, Ints)));
  }
  return scale;
}

}  // namespace
}  // namespace shardline
