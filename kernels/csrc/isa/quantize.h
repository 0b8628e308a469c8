// Rounds one row of weights to integers with a float16 scale for each group of columns.
//
// Each lane works on a group of its own, in column order and with no fused operation, so every instruction set gives
// the same values.
#pragma once

#include "simd.h"

namespace shardline {
namespace {

constexpr int MAX_GROUP = 128;

INLINE Floats reciprocal(Floats x) { return x != 0 ? 1 / x : Floats{}; }

// Tries several steps around the one that sends the largest weight to -8. Each gives a rounding, whose best scale
// by least squares is known; keeps the one with the least error.
INLINE Floats search_int4_scale(const Floats* weights, int group, Floats peak) {
  Floats best_scale = peak / -8, best_gain{};
  for (int trial = -4; trial <= 6; trial++) {
    Floats factor = reciprocal(peak) * -(8 + trial * .25f), cross{}, norm{};
    for (int k = 0; k < group; k++) {
      Floats q = clamp(nearest(weights[k] * factor), -8, 7);
      cross += q * weights[k];
      norm += q * q;
    }
    Floats scale = cross * reciprocal(norm), gain = scale * cross;
    best_scale = gain > best_gain ? scale : best_scale;
    best_gain = gain > best_gain ? gain : best_gain;
  }
  return best_scale;
}

void quantize(const float* row, int columns, int bits, int group, int8_t* values, uint16_t* scales) {
  for (int first = 0; first < columns; first += LANES * group) {
    Floats weights[MAX_GROUP], peak{};
    for (int lane = 0; lane < LANES; lane++)
      for (int k = 0, column = first + lane * group; k < group; k++, column++)
        weights[k][lane] = column < columns ? row[column] : 0;
    for (int k = 0; k < group; k++)  // a NaN wins and stays, so that it reaches the scale
      peak = (Ints)magnitude(weights[k]) > (Ints)magnitude(peak) ? weights[k] : peak;

    Halves scale = narrow(bits == 8 ? magnitude(peak) / 127 : search_int4_scale(weights, group, peak));
    Floats factor = reciprocal(widen(scale));
    Ints rounded[MAX_GROUP];
    for (int k = 0; k < group; k++) {
      Floats q = clamp(weights[k] * factor, bits == 8 ? -127 : -8, bits == 8 ? 127 : 7);
      rounded[k] = __builtin_convertvector(q == q ? nearest(q) : Floats{}, Ints);
    }
    for (int lane = 0, start = first; lane < LANES && start < columns; lane++, start += group) {
      scales[start / group] = scale[lane];
      for (int k = 0; k < smaller(group, columns - start); k++) values[start + k] = rounded[k][lane];
    }
  }
}

}  // namespace
}  // namespace shardline
