// The kernels of recurrent layers: the short convolution, the gated delta rule and Mamba2's scan.
//
// Both recurrences keep a matrix S [keys, columns] for each head, and do this for each token:
//   S = S * decay + outer(k, u); result = q @ S.
// The delta rule has u = strength * (v - decay * (k @ S)). Mamba2 has u = dt * x, with B for k and C for q.
//
// Layout. Columns do not depend on each other, so S is cut into tiles of columns, each [keys, its columns]. A tile is
// two vectors wide, and stays in the first cache over a run of tokens. A token takes one pass over it, which also sums
// k @ S for the next token.
//
// Summation order. A sum over the keys adds the even ones in ascending order, the odd ones likewise, and then the two
// sums. A convolution starts from its bias and adds its taps from the oldest on. Nothing else passes from one token to
// the next but S in float32, so where a chunk begins changes no bit.
#pragma once

#include "rows.h"
#include "simd.h"

namespace shardline {
namespace {

void convolve(const float* const* inputs, const float* weights, int stride, int taps, const float* bias, bool activate,
              int width, float* out) {
  auto some = [&](int i, int count) __attribute__((always_inline)) {
    Floats sum = bias ? load_some(bias + i, count) : Floats{};
    for (int tap = 0; tap < taps; tap++)
      sum = fma(load_some(inputs[tap] + i, count), load_some(weights + size_t(tap) * stride + i, count), sum);
    store_some(out + i, activate ? silu(sum) : sum, count);
  };
  int i = 0;
  for (; i + LANES <= width; i += LANES) some(i, LANES);
  if (i < width) some(i, width - i);
}

constexpr int LINE_FLOATS = 16;
constexpr int TOKEN_RUN = 16;  // tokens that a tile takes before the next tile has its turn

// What a token does to every tile of a head.
struct Update {
  float decay, strength;  // the latter is dt in Mamba2
  const float *query, *key;
};

// Writes x / sqrt(its squares + 1e-6) * factor.
INLINE void normalize(const float* x, int width, float factor, float* out) {
  factor /= __builtin_sqrtf(sum_squares(x, width) + 1e-6f);
  for (int i = 0; i < width; i += LANES) store(out + i, load_some(x + i, width - i) * factor);
}

// Works out a token's update. Its query and key are copied to `kept`, because rows that are a multiple of the page
// size apart would evict each other from the cache.
template <bool DELTA>
INLINE Update prepare_update(const Scan& scan, int row, float* kept) {
  int dim = scan.keys, padded = (dim + LANES - 1) / LANES * LANES;
  const float *query = scan.query + size_t(row) * scan.stride, *key = scan.key + size_t(row) * scan.stride;
  float step = scan.step[size_t(row) * scan.gate_stride] + scan.step_bias, strength;
  step = step > 20 ? step : __builtin_log1pf(__builtin_expf(step));
  if constexpr (DELTA) {
    strength = 1 / (1 + __builtin_expf(-scan.strength[size_t(row) * scan.gate_stride]));
    normalize(query, dim, 1 / __builtin_sqrtf(dim), kept);
    normalize(key, dim, 1, kept + padded);
  } else {
    strength = step = step < scan.least_step ? scan.least_step : step > scan.most_step ? scan.most_step : step;
    for (int i = 0; i < dim; i += LANES) {
      store(kept + i, load_some(query + i, dim - i));
      store(kept + padded + i, load_some(key + i, dim - i));
    }
  }
  // A decay this strong leaves nothing that a float32 sum would keep, and could make slow subnormal numbers.
  float exponent = scan.rate * step;
  return {exponent < -40 ? 0 : __builtin_expf(exponent), strength, kept, kept + padded};
}

// Calls body(key, Count<0 or 1>()) for each key in ascending order. The count is the key's parity.
template <class Body>
INLINE void each_key(int keys, Body body) {
  size_t i = 0;
  for (; i + 2 <= size_t(keys); i += 2) body(i, Count<0>()), body(i + 1, Count<1>());
  if (i < size_t(keys)) body(i, Count<0>());
}

// A tile of N vectors. If it is RAGGED, it has one vector, of which only `width` lanes are columns.
template <int N, bool RAGGED>
struct Tile {
  int width, keys;

  INLINE int lanes() const { return RAGGED ? width : LANES; }
  INLINE size_t at(size_t key, int n) const { return key * (RAGGED ? width : N * LANES) + n * LANES; }

  // Sums key @ S.
  INLINE void recall(const float* state, const float* key, Floats (&recalled)[N]) const {
    Floats sums[2][N] = {};
    each_key(keys, [&]<int P>(size_t i, Count<P>) __attribute__((always_inline)) {
      UNROLL for (int n = 0; n < N; n++) sums[P][n] = fma(splat(key[i]), load_some(state + at(i, n), lanes()), sums[P][n]);
    });
    UNROLL for (int n = 0; n < N; n++) recalled[n] = sums[0][n] + sums[1][n];
  }

  // Updates S, and sums query @ S. If RECALLS it also sums next_key @ S, and otherwise it prefetches a tile at `ahead`.
  template <bool RECALLS>
  INLINE void advance(const float* from, float* to, const Update& update, const Floats (&change)[N], const float* next_key,
                      const float* ahead, Floats (&result)[N], Floats (&recalled)[N]) const {
    Floats sums[2][N] = {}, next_sums[2][N] = {}, decay = splat(update.decay);
    const float *query = update.query, *key = update.key;
    each_key(keys, [&]<int P>(size_t i, Count<P>) __attribute__((always_inline)) {
      Floats state[N];
      UNROLL for (int n = 0; n < N; n++) {
        if (!RECALLS && n * LANES % LINE_FLOATS == 0) __builtin_prefetch(ahead + at(i, n));
        state[n] = fma(splat(key[i]), change[n], load_some(from + at(i, n), lanes()) * decay);
      }
      UNROLL for (int n = 0; n < N; n++) store_some(to + at(i, n), state[n], lanes());
      UNROLL for (int n = 0; n < N; n++) sums[P][n] = fma(splat(query[i]), state[n], sums[P][n]);
      if constexpr (RECALLS) {
        UNROLL for (int n = 0; n < N; n++) next_sums[P][n] = fma(splat(next_key[i]), state[n], next_sums[P][n]);
      }
    });
    UNROLL for (int n = 0; n < N; n++) result[n] = sums[0][n] + sums[1][n], recalled[n] = next_sums[0][n] + next_sums[1][n];
  }
};

// Returns where the state after a row is: in that row's target, or else in `spare`.
INLINE float* state_after(const Scan& scan, int row, float* spare) {
  return scan.targets && scan.targets[row] != NO_STATE ? scan.slots + scan.targets[row] * scan.slot_width : spare;
}

// Takes the tile that starts at `column` through rows [first, first + rows).
template <bool DELTA, int N, bool RAGGED>
__attribute__((noinline)) void scan_tile(const Scan& scan, int column, int first, int rows, const Update* updates,
                                         const float* before, float* spare) {
  Tile<N, RAGGED> tile{RAGGED ? scan.columns - column : N * LANES, scan.keys};
  size_t offset = size_t(column) * scan.keys;
  const float *from = before + offset, *next_tile = from + tile.at(scan.keys, 0);
  Floats recalled[N];
  if constexpr (DELTA) tile.recall(from, updates[0].key, recalled);
  for (int r = 0; r < rows; r++) {
    const Update& update = updates[r];
    const float* values = scan.value + size_t(first + r) * scan.stride + column;
    float *to = state_after(scan, first + r, spare) + offset, *out = scan.out + size_t(first + r) * scan.out_stride + column;
    Floats change[N], result[N];
    UNROLL for (int n = 0; n < N; n++) {
      Floats value = load_some(values + n * LANES, tile.lanes());
      change[n] = (DELTA ? value - recalled[n] * update.decay : value) * update.strength;
    }
    if (DELTA && r + 1 < rows) tile.template advance<true>(from, to, update, change, updates[r + 1].key, nullptr, result, recalled);
    else tile.template advance<false>(from, to, update, change, nullptr, next_tile, result, recalled);
    UNROLL for (int n = 0; n < N; n++) {
      if (!DELTA) result[n] = fma(load_some(values + n * LANES, tile.lanes()), splat(scan.skip), result[n]);
      store_some(out + n * LANES, result[n], tile.lanes());
    }
    from = to;
  }
}

template <bool DELTA>
void scan_as(const Scan& scan) {
  alignas(64) float spare[SCAN_STATE], kept[TOKEN_RUN * 2 * MAX_HEAD_DIM];
  Update updates[TOKEN_RUN];
  int padded = (scan.keys + LANES - 1) / LANES * LANES;
  if (!scan.source) __builtin_memset(spare, 0, sizeof(float) * scan.keys * scan.columns);
  for (int first = 0; first < scan.rows; first += TOKEN_RUN) {
    int rows = smaller(TOKEN_RUN, scan.rows - first), column = 0;
    for (int r = 0; r < rows; r++) updates[r] = prepare_update<DELTA>(scan, first + r, kept + r * 2 * padded);
    const float* before = first ? state_after(scan, first - 1, spare) : scan.source ? scan.source : spare;
    for (; column + 2 * LANES <= scan.columns; column += 2 * LANES)
      scan_tile<DELTA, 2, false>(scan, column, first, rows, updates, before, spare);
    if (column + LANES <= scan.columns) scan_tile<DELTA, 1, false>(scan, column, first, rows, updates, before, spare), column += LANES;
    if (column < scan.columns) scan_tile<DELTA, 1, true>(scan, column, first, rows, updates, before, spare);
  }
}

void scan(const Scan& scan) { (scan.strength ? scan_as<true> : scan_as<false>)(scan); }

}  // namespace
}  // namespace shardline
