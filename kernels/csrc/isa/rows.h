// Kernels over one row. A sum goes lane by lane in ascending order, then over the lanes as a balanced tree.
#pragma once

#include "simd.h"

namespace shardline {
namespace {

void add_norm(const float* x, float* residual, const float* weight, float eps, int width, float* out) {
  Floats squares{};
  for (int i = 0; i < width; i += LANES) {
    Floats value = load_some(residual + i, width - i);
    if (x) store_some(residual + i, value += load_some(x + i, width - i), width - i);
    squares = fma(value, value, squares);
  }
  float factor = 1 / __builtin_sqrtf(lane_sum(squares) / width + eps);
  for (int i = 0; i < width; i += LANES) {
    Floats normalized = load_some(residual + i, width - i) * factor;
    store_some(out + i, weight ? normalized * load_some(weight + i, width - i) : normalized, width - i);
  }
}

// The variance is taken about the mean, in a second pass, so that a large mean does not cancel it away.
void add_layer_norm(const float* x, float* residual, const float* weight, const float* bias, float eps, int width, float* out) {
  Floats sum{}, squares{};
  for (int i = 0; i < width; i += LANES) {
    Floats value = load_some(residual + i, width - i);
    if (x) store_some(residual + i, value += load_some(x + i, width - i), width - i);
    sum += value;
  }
  float mean = lane_sum(sum) / width;
  for (int i = 0; i < width; i += LANES) {
    Floats centered = load_some(residual + i, width - i, mean) - mean;
    squares = fma(centered, centered, squares);
  }
  float factor = 1 / __builtin_sqrtf(lane_sum(squares) / width + eps);
  for (int i = 0; i < width; i += LANES) {
    Floats normalized = (load_some(residual + i, width - i) - mean) * factor;
    store_some(out + i, fma(normalized, load_some(weight + i, width - i), bias ? load_some(bias + i, width - i) : Floats{}), width - i);
  }
}

float sum_squares(const float* x, int width) {
  Floats squares{};
  for (int i = 0; i < width; i += LANES) {
    Floats value = load_some(x + i, width - i);
    squares = fma(value, value, squares);
  }
  return lane_sum(squares);
}

INLINE Floats times_sigmoid(Floats x, Floats z) { return x / (1 + exp(clamp(-z, -INF, 80))); }
INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }
INLINE Floats gelu_tanh(Floats x) { return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x)); }
INLINE Floats relu(Floats x) { return clamp(x, 0, INF); }
INLINE Floats relu2(Floats x) { return relu(x) * relu(x); }

// Gives x times the normal distribution's CDF. The tail is Abramowitz and Stegun's 26.2.17, whose error is under 1e-7.
INLINE Floats gelu(Floats x) {
  Floats size = magnitude(x), t = 1 / fma(size, splat(.2316419f), splat(1.f)), series = splat(.530702714f);
  series = fma(series, t, splat(-.726576013f));
  series = fma(series, t, splat(.710706871f));
  series = fma(series, t, splat(-.142248368f));
  series = fma(series, t, splat(.127414796f));
  return fma(series * t * -size, exp(x * x * -.5f), relu(x));
}

template <Floats activation(Floats)>
void ungated(const float* up, int width, float, float, float* out) {
  for (int i = 0; i < width; i += LANES) store_some(out + i, activation(load_some(up + i, width - i)), width - i);
}

template <Floats activation(Floats)>
void act_and_mul(const float* gate_up, int width, float, float, float* out) {
  for (int i = 0; i < width; i += LANES)
    store_some(out + i, activation(load_some(gate_up + i, width - i)) * load_some(gate_up + width + i, width - i), width - i);
}

void clamped_swiglu(const float* gate_up, int width, float alpha, float limit, float* out) {
  for (int i = 0; i < width; i += LANES) {
    Floats gate = clamp(load_some(gate_up + i, width - i), -INF, limit);
    Floats up = clamp(load_some(gate_up + width + i, width - i), -limit, limit);
    store_some(out + i, times_sigmoid(gate, alpha * gate) * (up + 1), width - i);
  }
}

ActAndMul find_activation(const char* name) {
  if (!__builtin_strcmp(name, "relu2")) return ungated<relu2>;
  if (!__builtin_strcmp(name, "ungated_relu")) return ungated<relu>;
  if (!__builtin_strcmp(name, "ungated_gelu")) return ungated<gelu>;
  if (!__builtin_strcmp(name, "ungated_gelu_tanh")) return ungated<gelu_tanh>;
  if (!__builtin_strcmp(name, "gelu")) return act_and_mul<gelu>;
  if (!__builtin_strcmp(name, "silu")) return act_and_mul<silu>;
  if (!__builtin_strcmp(name, "gelu_tanh")) return act_and_mul<gelu_tanh>;
  if (!__builtin_strcmp(name, "clamped_swiglu")) return clamped_swiglu;
  return nullptr;
}

INLINE Floats sigmoid(Floats x) { return times_sigmoid(splat(1.f), x); }
INLINE Floats identity(Floats x) { return x; }

template <Floats activation(Floats)>
void gate(const float* gates, int width, float* x) {
  for (int i = 0; i < width; i += LANES)
    store_some(x + i, load_some(x + i, width - i) * activation(load_some(gates + i, width - i)), width - i);
}

Gate find_gate(const char* name) {
  if (!__builtin_strcmp(name, "silu")) return gate<silu>;
  if (!__builtin_strcmp(name, "sigmoid")) return gate<sigmoid>;
  if (!__builtin_strcmp(name, "identity")) return gate<identity>;
  return nullptr;
}

void softcap(float* x, int width, float cap) {
  for (int i = 0; i < width; i += LANES) {
    Floats value = load_some(x + i, width - i), growth = exp(clamp(value * (2 / cap), -INF, 80));
    store_some(x + i, value == ABSENT ? value : cap * ((growth - 1) / (growth + 1)), width - i);
  }
}

void add_scaled(const float* x, float factor, int width, float* sum) {
  for (int i = 0; i < width; i += LANES)
    store_some(sum + i, fma(load_some(x + i, width - i), splat(factor), load_some(sum + i, width - i)), width - i);
}

float largest(const float* x, int width) {
  Floats peak = splat(-INF);
  Ints unordered{};
  for (int i = 0; i < width; i += LANES) {
    Floats value = load_some(x + i, width - i, -INF);
    peak = value > peak ? value : peak;
    unordered |= value != value;
  }
  return any(unordered) ? __builtin_nanf("") : lane_max(peak);
}

float exponentials(const float* x, int width, float max, float temperature, float* out) {
  constexpr int RUN = 1024;  // partial sums keep the many small terms from vanishing beside the largest
  double total = 0;
  for (int first = 0; first < width; first += RUN) {
    Floats sum{};
    for (int i = first; i < smaller(width, first + RUN); i += LANES) {
      Floats weight = exp((load_some(x + i, width - i, -INF) - max) / temperature);
      if (out) store_some(out + i, weight, width - i);
      sum += weight;
    }
    total += lane_sum(sum);
  }
  return total;
}

INLINE Words murmur_mix(Words x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// Runs the exponential race that `SampleSpec` in sampling.py defines. A token's waiting time -log(1 - u) is at least u, which rules
// nearly every token out before the logarithm is taken.
int race(const float* weights, int width, float cutoff, uint64_t key) {
  int winner = -1;
  double best = 0;
  for (int i = 0; i < width; i += LANES) {
    Floats weight = load_some(weights + i, width - i);
    Words bits = murmur_mix(murmur_mix((Words)lane_numbers() + uint32_t(i + key)) ^ uint32_t(key >> 32)) >> 1;
    auto hopeful = (weight >= cutoff) & (weight > to_floats((Ints)bits) * float(best * 0x0.ffp-31));
    if (!any(hopeful)) continue;
    for (int lane = 0; lane < LANES; lane++) {
      if (!hopeful[lane]) continue;
      double speed = weight[lane] / -__builtin_log1p((bits[lane] + .5) * -0x1p-31);
      if (speed > best) best = speed, winner = i + lane;
    }
  }
  return winner;
}

}  // namespace
}  // namespace shardline
