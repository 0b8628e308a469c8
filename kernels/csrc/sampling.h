// Chooses a token from one row of logits, as `Draw` in ops.py defines it.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels.h"

namespace shardline {

struct Draw {
  float temperature;
  int top_k;
  double top_p;
  float min_p;
  uint64_t key;
};

// The smallest weight that the filters keep, where the likeliest token weighs 1.
inline float cutoff(const std::vector<float>& weights, const Draw& draw) {
  int width = weights.size();
  bool limited = draw.top_k > 0 && draw.top_k < width;
  if (!limited && draw.top_p >= 1) return draw.min_p;

  thread_local std::vector<float> kept;
  float least = draw.min_p;
  if (limited) {
    kept.resize(draw.top_k);
    std::partial_sort_copy(weights.begin(), weights.end(), kept.begin(), kept.end(), std::greater());
    least = std::max(least, kept.back());
  }
  if (draw.top_p >= 1) return least;

  double total = 0;
  for (float weight : weights) total += weight >= least ? weight : 0;
  // Tokens lighter than this hold less than 1 - top_p between them, so they need no sorting.
  float floor = std::max<float>(least, (1 - draw.top_p) * total / width / 2);
  kept.clear();
  std::copy_if(weights.begin(), weights.end(), std::back_inserter(kept), [=](float weight) { return weight >= floor; });

  // Quickselect on mass: [first, last) holds the weight at which the running sum reaches what is still wanted.
  double wanted = draw.top_p * total;
  auto first = kept.begin(), last = kept.end();
  while (last - first > 1) {
    auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, std::greater());
    double mass = 0;
    for (auto weight = first; weight != middle; weight++) mass += *weight;
    if (mass >= wanted) last = middle;
    else first = middle, wanted -= mass;
  }
  return *first;
}

// Returns -1 if the row holds NaN or +inf, or nothing but -inf.
inline int sample(const Kernels& kernels, const float* logits, int width, const Draw& draw) {
  float max = kernels.largest(logits, width);
  if (!std::isfinite(max)) return -1;
  if (draw.temperature == 0) return std::find(logits, logits + width, max) - logits;
  thread_local std::vector<float> weights;
  weights.resize(width);
  kernels.exponentials(logits, width, max, draw.temperature, weights.data());
  return kernels.race(weights.data(), width, cutoff(weights, draw), draw.key);
}

// Not finite if the row holds NaN or +inf.
inline double log_sum_exp(const Kernels& kernels, const float* logits, int width) {
  float max = kernels.largest(logits, width);
  return max + std::log(double(kernels.exponentials(logits, width, max, 1, nullptr)));
}

}  // namespace shardline
