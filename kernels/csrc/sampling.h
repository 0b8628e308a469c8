// Samples a token from one row of logits, as `SampleSpec` in sampling.py defines it.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels.h"

namespace shardline {

struct SampleSpec {
  float temperature;
  int top_k;
  double top_p;
  float min_p;
  uint64_t key;
};

constexpr int HEAP_TOP_K = 1024;  // up to here a heap finds the k-th weight sooner than quickselect does

// Returns the smallest weight that the filters keep, where the likeliest token weighs 1.
inline float cutoff(const std::vector<float>& weights, const SampleSpec& spec) {
  int width = weights.size();
  bool limited = spec.top_k > 0 && spec.top_k < width;
  if (!limited && spec.top_p >= 1) return spec.min_p;

  thread_local std::vector<float> kept;
  float least = spec.min_p;
  if (limited && spec.top_k > HEAP_TOP_K) {
    kept = weights;
    std::nth_element(kept.begin(), kept.begin() + spec.top_k - 1, kept.end(), std::greater());
    least = std::max(least, kept[spec.top_k - 1]);
  } else if (limited) {
    kept.resize(spec.top_k);
    std::partial_sort_copy(weights.begin(), weights.end(), kept.begin(), kept.end(), std::greater());
    least = std::max(least, kept.back());
  }
  if (spec.top_p >= 1) return least;

  double total = 0;
  for (float weight : weights) total += weight >= least ? weight : 0;
  // Tokens lighter than this hold less than 1 - top_p between them, so they need no sorting.
  float floor = std::max<float>(least, (1 - spec.top_p) * total / width / 2);
  kept.clear();
  std::copy_if(weights.begin(), weights.end(), std::back_inserter(kept), [=](float weight) { return weight >= floor; });

  // Quickselect on mass: [first, last) holds the weight at which the running sum reaches what is still wanted.
  double wanted = spec.top_p * total;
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
inline int sample(const Kernels& kernels, const float* logits, int width, const SampleSpec& spec) {
  float max = kernels.largest(logits, width);
  if (!std::isfinite(max)) return -1;
  if (spec.temperature == 0) return std::find(logits, logits + width, max) - logits;
  thread_local std::vector<float> weights;
  weights.resize(width);
  kernels.exponentials(logits, width, max, spec.temperature, weights.data());
  return kernels.race(weights.data(), width, cutoff(weights, spec), spec.key);
}

// The result is not finite if the row holds NaN or +inf.
inline double log_sum_exp(const Kernels& kernels, const float* logits, int width) {
  float max = kernels.largest(logits, width);
  return max + std::log(double(kernels.exponentials(logits, width, max, 1, nullptr)));
}

}  // namespace shardline
