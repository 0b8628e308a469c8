// Attention over the paged KV cache.
//
// Layout. A block holds keys as [dimension, token], so one load feeds the scores of 16 tokens, and then values as
// [token, dimension]. In an int8 cache each of those two pages ends with its 16 tokens' float32 scales. A key's scale
// multiplies its finished score, and a value's scale multiplies its weight, so the inner loops read only codes.
//
// Summation order. A score sums over dimensions in ascending order. Positions are cut into spans at multiples of
// SPAN. Inside a span, weights are taken against the span's own largest score, and values are summed in position
// order. Spans are then merged in ascending order. Masked positions add nothing. So a query's result does not
// depend on which other queries share its tile, nor on which thread took which span.
#pragma once

#include "kv8.h"
#include "rows.h"
#include "simd.h"

namespace shardline {
namespace {

// Counts the elements of a block's keys, or of its values.
template <class T>
INLINE int page_size(int padded_dim) { return BLOCK * (padded_dim + (SCALED<T> ? SCALE_BYTES : 0)); }

// Gives the address of one token's scale in a page.
template <class T>
INLINE T* scale_of(T* page, int padded_dim, int token) { return page + BLOCK * padded_dim + token * SCALE_BYTES; }

template <class T>
INLINE T* keys_of(const Cache& cache, int kv_head, int block) {
  return static_cast<T*>(cache.data) + (size_t(kv_head) * cache.blocks + block) * 2 * page_size<T>(cache.padded_dim);
}

// Rotates one head. rope is [cos, sin], each `half` long. Dimension i is rotated with dimension i + half, or with its
// neighbour if they are interleaved. Any beyond stay as they are.
void rotate(const float* x, const float* rope, int half, bool interleaved, int dim, float* out) {
  for (int i = 2 * half; i < dim; i++) out[i] = x[i];
  if (interleaved) {
    for (int i = 0; i < half; i++) {
      float a = x[2 * i], b = x[2 * i + 1], cos = rope[i], sin = rope[half + i];
      out[2 * i] = a * cos - b * sin;
      out[2 * i + 1] = b * cos + a * sin;
    }
    return;
  }
  for (int i = 0; i < half; i += LANES) {
    int n = half - i;
    Floats a = load_some(x + i, n), b = load_some(x + half + i, n);
    Floats cos = load_some(rope + i, n), sin = load_some(rope + half + i, n);
    store_some(out + i, a * cos - b * sin, n);
    store_some(out + half + i, b * cos + a * sin, n);
  }
}

template <class T>
void store_kv_as(const Cache& cache, int kv_head, int slot, const float* key, const float* value) {
  int dim = cache.head_dim, token = slot % BLOCK;
  T* keys = keys_of<T>(cache, kv_head, slot / BLOCK);
  T *page = keys + page_size<T>(cache.padded_dim), *values = page + token * cache.padded_dim;
  T converted[MAX_HEAD_DIM];
  if constexpr (SCALED<T>) {
    store(scale_of(keys, cache.padded_dim, token), round_to_codes(key, dim, converted));
    store(scale_of(page, cache.padded_dim, token), round_to_codes(value, dim, values));
  } else {
    for (int i = 0; i < cache.padded_dim; i += LANES) {
      store_floats(converted + i, load_some(key + i, dim - i));
      store_floats(values + i, load_some(value + i, dim - i));
    }
  }
  for (int i = 0; i < dim; i++) keys[i * BLOCK + token] = converted[i];
}

void store_kv(const Cache& cache, int kv_head, int slot, const float* key, const float* value) {
  with_item(cache.item_bytes, [&]<class T>(T*) { store_kv_as<T>(cache, kv_head, slot, key, value); });
}

void merge(const Partial& next, int padded_dim, Partial& into) {
  if (into.sum == 0) {  // it is empty, so the factors below would be 0 and 1
    for (int i = 0; i < padded_dim; i += LANES) store(into.values + i, load(next.values + i) + 0.f);
    into.sum = next.sum, into.max = next.max;
    return;
  }
  float max = larger(into.max, next.max);
  Floats factors = exp(Floats{into.max - max, next.max - max}), old = splat(factors[0]), fresh = splat(factors[1]);
  for (int i = 0; i < padded_dim; i += LANES)
    store(into.values + i, fma(load(next.values + i), fresh, load(into.values + i) * old));
  into.sum = into.sum * old[0] + next.sum * fresh[0];
  into.max = max;
}

// Turns each row's scores [hidden, visible) into weights, and the others up to `length` into zeros. The rows take turns,
// since a short one alone would spend its time waiting for its maximum and its sum.
template <int R>
INLINE void softmax(float (*scores)[SPAN], const int* hidden, const int* visible, int length, Partial* out) {
  for (int r = 0; r < R; r++) {
    for (int t = 0; t < hidden[r]; t++) scores[r][t] = -INF;
    for (int t = visible[r] / LANES * LANES; t < length; t += LANES)
      store(scores[r] + t, lane_numbers() < visible[r] - t ? load(scores[r] + t) : splat(-INF));
  }
  Floats peaks[R], sums[R] = {};
  UNROLL for (int r = 0; r < R; r++) peaks[r] = splat(-INF);
  for (int t = 0; t < length; t += LANES)
    UNROLL for (int r = 0; r < R; r++) peaks[r] = load(scores[r] + t) > peaks[r] ? load(scores[r] + t) : peaks[r];
  UNROLL for (int r = 0; r < R; r++) peaks[r] = splat(out[r].max = lane_max(peaks[r]));
  for (int t = 0; t < length; t += LANES) {
    UNROLL for (int r = 0; r < R; r++) {
      Floats weight = exp(load(scores[r] + t) - peaks[r]);
      store(scores[r] + t, weight);
      sums[r] += weight;
    }
  }
  UNROLL for (int r = 0; r < R; r++) out[r].sum = lane_sum(sums[r]);
}

// Prefetches the next span while this one is worked on, as four streams: a core reads those fastest.
template <class T>
struct Prefetcher {
  const T* const* blocks;  // the current one of the first stream
  int block_size, offset = 0;

  // Fetches as much as 4 * `elements`.
  INLINE void advance(int elements) {
    UNROLL for (int stream = 0; stream < 4; stream++)
      __builtin_prefetch(blocks[stream * SPAN / BLOCK / 4] + offset, 0, 2);
    if ((offset += elements) >= block_size) offset = 0, blocks++;
  }

  // Calls `step` for each of [i, end), and if ON, fetches WIDTH elements for each. The steps between two lines of a
  // stream are unrolled, because a test in every step would cost a tall tile a third of its speed.
  template <int WIDTH, bool ON, class Step>
  INLINE void each_step(size_t i, size_t end, Step step) {
    constexpr int PERIOD = ON ? larger<int>(2, 4 * 64 / (WIDTH * sizeof(T))) : 2;
    for (; i + PERIOD <= end; i += PERIOD) {
      if (ON) advance(PERIOD * WIDTH / 4);
      UNROLL for (int k = 0; k < PERIOD; k++) step(i + k);
    }
    _Pragma("GCC unroll 1") for (; i < end; i++) step(i);
  }
};

template <class T, int R, int PANELS, bool COLD>
INLINE void score(const Cache& cache, const float* const* q, const T* const* keys, float scale, float (*scores)[SPAN],
                  int first, Prefetcher<T>& next) {
  constexpr int N = PANELS * PER_PANEL;
  Floats sums[R][N] = {};
  next.template each_step<N * LANES, COLD>(0, cache.head_dim, [&](size_t i) __attribute__((always_inline)) {
    outer_fma(sums, [&](int r) { return q[r][i]; },
              [&](int n) { return load_floats(keys[n / PER_PANEL] + i * BLOCK + n % PER_PANEL * LANES); });
  });
  UNROLL for (int n = 0; n < N; n++) {
    Floats factor = splat(scale);
    if constexpr (SCALED<T>) factor *= load(scale_of(keys[n / PER_PANEL], cache.padded_dim, n % PER_PANEL * LANES));
    UNROLL for (int r = 0; r < R; r++) store(scores[r] + first + n * LANES, sums[r][n] * factor);
  }
}

// Multiplies the weights of positions [first, length) by their values' scales. A subnormal product would be slow to use.
template <int R>
INLINE void scale_weights(float (*weights)[SPAN], const int8_t* const* keys, int first, int length, int padded_dim) {
  for (int t = first; t < length; t += LANES) {
    Floats scales = load(scale_of(keys[t / BLOCK] + page_size<int8_t>(padded_dim), padded_dim, t % BLOCK));
    UNROLL for (int r = 0; r < R; r++) {
      Floats weight = load(weights[r] + t) * scales;
      store(weights[r] + t, weight < __FLT_MIN__ ? Floats{} : weight);
    }
  }
}

// Sums dimensions [first, first + PANELS * PANEL) of the values, and goes on with narrower tiles for what is left.
template <class T, int R, int PANELS, bool COLD>
INLINE void sum_values(const float (*weights)[SPAN], const T* const* keys, int first_block, int length, int padded_dim,
                       int first, Partial* out, Prefetcher<T>& next) {
  constexpr int N = PANELS * PER_PANEL;
  for (; first + PANELS * PANEL <= padded_dim; first += PANELS * PANEL) {
    Floats sums[R][N] = {};
    for (int start = first_block * BLOCK; start < length; start += BLOCK) {
      const T* values = keys[start / BLOCK] + page_size<T>(padded_dim) + first;
      int end = smaller(length, start + BLOCK);
      next.template each_step<N * LANES, COLD>(start, end, [&](size_t t) __attribute__((always_inline)) {
        outer_fma(sums, [&](int r) { return weights[r][t]; }, [&](int n) { return load_floats(values + n * LANES); });
        values += padded_dim;
      });
    }
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int n = 0; n < N; n++) store(out[r].values + first + n * LANES, sums[r][n]);
  }
  if constexpr (PANELS > 1) sum_values<T, R, PANELS / 2, COLD>(weights, keys, first_block, length, padded_dim, first, out, next);
}

// Attends R queries, in ascending order, to one span. Query r sees positions [hidden[r], visible[r]). COLD is for the
// first tile to read a span, which finds it in memory and not in the cache.
template <class T, int R, bool COLD>
__attribute__((noinline)) void attend_tile(const Cache& cache, const T* const* keys, const float* const* q,
                                           const int* hidden, const int* visible, const Scoring& scoring, Partial* partials) {
  constexpr int PANELS = panels_for(R, FLOAT_SUMS);
  alignas(64) float scores[R][SPAN];
  Partial span[R];
  Prefetcher<T> next{keys + SPAN / BLOCK, 2 * page_size<T>(cache.padded_dim)};
  int length = visible[R - 1], first = hidden[0] - hidden[0] % (PANELS * BLOCK);
  constexpr int LAST = COLD || PANELS == 1 ? PANELS : PANELS / 2;  // a narrower tile for the last few positions
  for (int t = first; t < length; t += PANELS * BLOCK) {
    if (LAST < PANELS && length - t <= LAST * BLOCK)
      score<T, R, LAST, COLD>(cache, q, keys + t / BLOCK, scoring.scale, scores, t, next);
    else
      score<T, R, PANELS, COLD>(cache, q, keys + t / BLOCK, scoring.scale, scores, t, next);
  }
  for (int r = 0; scoring.softcap && r < R; r++) softcap(scores[r] + first, length - first, scoring.softcap);
  softmax<R>(scores, hidden, visible, length, span);
  if constexpr (SCALED<T>) {
    scale_weights<R>(scores, keys, hidden[0] / BLOCK * BLOCK, length, cache.padded_dim);
    for (int t = first; COLD && t < length; t += 2 * BLOCK) next.advance(BLOCK * SCALE_BYTES);  // as much as the scales take
  }
  sum_values<T, R, PANELS, COLD>(scores, keys, hidden[0] / BLOCK, visible[0], cache.padded_dim, 0, span, next);
  // A weight of zero would not hide a later token's NaN, so each query takes its last few positions alone.
  for (int r = 1; r < R; r++) {
    for (int t = visible[0]; t < visible[r]; t++) {
      const T* values = keys[t / BLOCK] + page_size<T>(cache.padded_dim) + t % BLOCK * cache.padded_dim;
      for (int i = 0; i < cache.padded_dim; i += LANES)
        store(span[r].values + i, fma(splat(scores[r][t]), load_floats(values + i), load(span[r].values + i)));
    }
  }
  for (int r = 0; r < R; r++) merge(span[r], cache.padded_dim, partials[r]);
}

template <class T>
void attend_as(const Cache& cache, const Queries& queries, int span, Partial* partials) {
  int start = span * SPAN, tokens = 0;
  auto hidden_from = [&](int token) { return first_seen(queries.scoring, queries.first_position + token) - start; };
  while (tokens < queries.tokens && hidden_from(tokens) < SPAN) tokens++;  // later tokens' windows have passed the span
  int blind = 0, count = tokens * queries.heads;
  while (blind < tokens && last_seen(queries, blind) < start) blind++;  // earlier tokens do not reach the span
  if (blind == tokens) return;
  int last_block = last_seen(queries, queries.tokens - 1) / BLOCK;
  // This span's blocks and the next one's. A wide tile may run past the last: it then reads that one again, masked.
  const T* keys[2 * SPAN / BLOCK + 1];
  for (int b = 0; b <= 2 * SPAN / BLOCK; b++)
    keys[b] = keys_of<T>(cache, queries.kv_head, queries.table[smaller(start / BLOCK + b, last_block)]);

  for (int first = blind * queries.heads; first < count; first += FLOAT_ROWS) {
    const float* q[FLOAT_ROWS];
    int hidden[FLOAT_ROWS], visible[FLOAT_ROWS], rows = smaller(FLOAT_ROWS, count - first);
    for (int r = 0; r < rows; r++) {
      int token = (first + r) / queries.heads, head = (first + r) % queries.heads;
      q[r] = queries.q + size_t(token) * queries.stride + head * cache.head_dim;
      hidden[r] = larger(0, hidden_from(token));
      visible[r] = smaller(SPAN, last_seen(queries, token) + 1 - start);
    }
    if (first > 0 && rows == FLOAT_ROWS) {
      attend_tile<T, FLOAT_ROWS, false>(cache, keys, q, hidden, visible, queries.scoring, partials + first);
    } else {
      with_count<FLOAT_ROWS>(rows, [&]<int R>(Count<R>) {
        attend_tile<T, R, true>(cache, keys, q, hidden, visible, queries.scoring, partials + first);
      });
    }
  }
}

void attend(const Cache& cache, const Queries& queries, int span, Partial* partials) {
  with_item(cache.item_bytes, [&]<class T>(T*) { attend_as<T>(cache, queries, span, partials); });
}

}  // namespace
}  // namespace shardline
