// Latent attention, and the scores of its sparse indexer, over a cache that holds one vector for each token.
//
// All heads share a position's vector, so both of attention's products are matmuls. A piece of a span is widened to
// float32 once, into a panel that stays in the L1 cache, and every query then multiplies that panel.
//
// Summation order. A score sums over dimensions in ascending order. The context is cut into spans at multiples of
// LATENT_SPAN. At each span the sums so far are rescaled to the largest score so far, and the span's values are added
// in order. A query takes no part in a span that it does not see. The indexer adds its heads in ascending order. So no
// result depends on which other queries share the call.
#pragma once

#include "../latent_kernels.h"
#include "kv8.h"
#include "rows.h"
#include "simd.h"

namespace shardline {
namespace {
namespace latent {

constexpr int WIDTH = panels_for(FLOAT_ROWS, FLOAT_SUMS) * PANEL, VECTORS = WIDTH / LANES;  // of a tile
constexpr int DEPTH = WIDTH > PANEL ? 64 : 128;                                             // of a panel
static_assert(LATENT_TILE % WIDTH == 0 && LATENT_SPAN % LATENT_TILE == 0);

using Panel = float[DEPTH][WIDTH];

void layer_norm(float* x, const float* weight, const float* bias, float eps, int width) {
  Floats sum{};
  for (int i = 0; i < width; i += LANES) sum += load_some(x + i, width - i);
  float mean = lane_sum(sum) / width;
  for (int i = 0; i < width; i++) x[i] -= mean;
  add_norm(nullptr, x, weight, eps, width, x);
  for (int i = 0; i < width; i++) x[i] += bias[i];
}

INLINE int vector_bytes(const LatentCache& cache) {
  return cache.padded_width * cache.item_bytes + (cache.item_bytes == 1 ? LATENT_SCALE_BYTES : 0);
}

void store_vector(const LatentCache& cache, size_t slot, const float* vector, int rank) {
  with_item(cache.item_bytes, [&]<class T>(T*) {
    T* to = reinterpret_cast<T*>(static_cast<char*>(cache.data) + slot * vector_bytes(cache));
    if constexpr (SCALED<T>) {  // the scales go last, since the codes' zeros may run into their place
      float compressed = round_to_codes(vector, rank, to), rest = round_to_codes(vector + rank, cache.width - rank, to + rank);
      store(to + cache.padded_width, compressed), store(to + cache.padded_width + SCALE_BYTES, rest);
    } else {
      for (int i = 0; i < cache.padded_width; i += LANES) store_floats(to + i, load_some(vector + i, cache.width - i));
    }
  });
}

void load_vector(const LatentCache& cache, size_t slot, float* vector) {
  auto read = [&](const auto* data) {
    for (int i = 0; i < cache.width; i += LANES)
      store_some(vector + i, load_floats(data + slot * cache.padded_width + i), cache.width - i);
  };
  cache.item_bytes == 2 ? read(static_cast<uint16_t*>(cache.data)) : read(static_cast<float*>(cache.data));
}

// Holds the addresses of one span's vectors, and of the next one's, which are prefetched while this one is worked on.
class Span {
 public:
  INLINE Span(const LatentContext& context, int rank, int first, int end)
      : length(smaller(LATENT_SPAN, end - first)), item_bytes_(context.cache.item_bytes), rank_(rank),
        width_(context.cache.padded_width), bytes_(vector_bytes(context.cache)), known_(smaller(2 * LATENT_SPAN, end - first)) {
    for (int i = 0; i < known_; i++) {
      unsigned position = context.picks ? context.picks[first + i] : first + i;
      size_t slot = size_t(context.table[position / BLOCK]) * BLOCK + position % BLOCK;
      vectors_[i] = static_cast<const char*>(context.cache.data) + slot * bytes_;
    }
    for (int i = known_; i < LATENT_SPAN; i++) vectors_[i] = vectors_[known_ - 1];  // for the last tile's spare lanes
  }

  // Fills a panel with dimensions [first, first + depth) of WIDTH vectors from `start` on, as [dimension, vector].
  INLINE void keys(int start, int first, int depth, Panel& out) const {
    with_item(item_bytes_, [&]<class T>(T*) { keys_as<T>(start, first, depth, out); });
  }

  // Fills a panel with WIDTH dimensions from `first` on of `depth` vectors from `start` on, as [vector, dimension].
  INLINE void values(int start, int first, int depth, Panel& out) const {
    with_item(item_bytes_, [&]<class T>(T*) { values_as<T>(start, first, depth, out); });
  }

  // Adds rows[r][offset, offset + depth) times the panel to out[r][column, column + WIDTH), for up to FLOAT_ROWS rows.
  INLINE void multiply(int count, const float* const* rows, int offset, const float (*panel)[WIDTH], int depth,
                       float* const* out, int column) {
    bool fetches = fetched_ < known_;
    const char* ahead = vectors_[fetches ? fetched_++ : 0];
    int step = fetches ? (bytes_ + depth - 1) / depth : 0;
    with_count<FLOAT_ROWS>(count, [&]<int R>(Count<R>) { tile<R>(rows, offset, panel, depth, out, column, ahead, step); });
  }

  const int length;

 private:
  template <int R>
  static __attribute__((noinline)) void tile(const float* const* rows, int offset, const float (*panel)[WIDTH], size_t depth,
                                             float* const* out, int column, const char* ahead, ptrdiff_t step) {
    Floats sums[R][VECTORS];
    const float* x[R];
    UNROLL for (int r = 0; r < R; r++) {
      x[r] = rows[r] + offset;
      UNROLL for (int n = 0; n < VECTORS; n++) sums[r][n] = load(out[r] + column + n * LANES);
    }
    _Pragma("GCC unroll 1") for (size_t k = 0; k < depth; k++, ahead += step) {  // unrolled, GCC spills sums
      __builtin_prefetch(ahead, 0, 2);
      outer_fma(sums, [&](int r) { return x[r][k]; }, [&](int n) { return opaque(load(panel[k] + n * LANES)); });
    }
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int n = 0; n < VECTORS; n++) store(out[r] + column + n * LANES, sums[r][n]);
  }

  // Loads LANES numbers of a vector, from `column` on.
  template <class T>
  INLINE Floats widened(const T* vector, int column) const {
    Floats numbers = load_floats(vector + column);
    if constexpr (SCALED<T>) {
      Floats compressed = splat(load<float>(vector + width_)), rest = splat(load<float>(vector + width_ + SCALE_BYTES));
      numbers *= lane_numbers() < rank_ - column ? compressed : rest;
    }
    return numbers;
  }

  // `first` is a multiple of LANES, so the squares stay within the padded vectors.
  template <class T>
  __attribute__((noinline)) void keys_as(int start, int first, int depth, Panel& out) const {
    for (int column = 0; column < WIDTH; column += LANES) {
      const T* from[LANES];
      UNROLL for (int i = 0; i < LANES; i++) from[i] = reinterpret_cast<const T*>(vectors_[start + column + i]);
      for (size_t k = 0; k < size_t(depth); k += LANES) {
        Floats square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = widened(from[i], first + k);
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) store(out[k + i] + column, square[i]);
      }
    }
  }

  template <class T>
  __attribute__((noinline)) void values_as(int start, int first, int depth, Panel& out) const {
    size_t places[VECTORS];  // a tile that is wider than the rest of a vector repeats its end, into padding
    UNROLL for (int n = 0; n < VECTORS; n++) places[n] = smaller(first + n * LANES, width_ - LANES);
    for (int k = 0; k < depth; k++) {
      auto* from = reinterpret_cast<const T*>(vectors_[start + k]);
      UNROLL for (int n = 0; n < VECTORS; n++) store(out[k] + n * LANES, widened(from, places[n]));
    }
  }

  int item_bytes_, rank_, width_, bytes_, known_, fetched_ = LATENT_SPAN;
  const char* vectors_[2 * LATENT_SPAN];
};

// Adds the products of `count` rows with the panel's dimensions [first, first + depth) to their sums.
INLINE void multiply_rows(Span& span, int count, const float* const* rows, int offset, const float (*panel)[WIDTH], int depth,
                          float* const* out, int column) {
  for (int r = 0; depth > 0 && r < count; r += FLOAT_ROWS)
    span.multiply(smaller(FLOAT_ROWS, count - r), rows + r, offset, panel, depth, out + r, column);
}

// Turns a query's first `visible` products into weights, and rescales its partial to their largest score.
INLINE void weigh(float* scores, int visible, float scale, int rank, float* partial) {
  for (int t = 0; t < visible; t += LANES)
    store(scores + t, lane_numbers() < visible - t ? load(scores + t) * scale : splat(-INF));
  Floats peak = splat(partial[PARTIAL_MAX]), sum{};
  for (int t = 0; t < visible; t += LANES) peak = load(scores + t) > peak ? load(scores + t) : peak;
  float max = lane_max(peak);
  for (int t = 0; t < visible; t += LANES) {
    Floats weight = exp(load(scores + t) - max);
    store(scores + t, weight);
    sum += weight;
  }
  if (max > partial[PARTIAL_MAX]) {
    Floats factor = exp(splat(partial[PARTIAL_MAX] - max));
    for (float* at = partial + PARTIAL_VALUES; at < partial + PARTIAL_VALUES + rank; at += LANES) store(at, load(at) * factor);
    partial[PARTIAL_SUM] *= factor[0];
    partial[PARTIAL_MAX] = max;
  }
  partial[PARTIAL_SUM] += lane_sum(sum);
}

// Folds the span that begins at `start` into the partials of queries that all see some of it.
void attend_span(Span& span, int start, const LatentQuery* queries, int count, int rank, int width, float scale, float* partials) {
  alignas(64) float scores[LATENT_QUERIES][LATENT_SPAN + PANEL];  // the padding spreads rows over the cache's sets
  alignas(64) Panel panel;
  const float *absorbed[LATENT_QUERIES], *rotated[LATENT_QUERIES];
  float *weights[LATENT_QUERIES], *sums[LATENT_QUERIES];
  int visible[LATENT_QUERIES];
  for (int i = 0; i < count; i++) {
    absorbed[i] = queries[i].absorbed, rotated[i] = queries[i].rotated;
    weights[i] = scores[i], sums[i] = partials + i * partial_floats(rank) + PARTIAL_VALUES;
    visible[i] = smaller(span.length, queries[i].visible - start);
    __builtin_memset(scores[i], 0, sizeof(float) * LATENT_SPAN);
  }

  for (int first = 0; first < width; first += DEPTH) {
    int depth = smaller(DEPTH, width - first), compressed = larger(0, smaller(depth, rank - first));
    for (int t = 0; t < span.length; t += WIDTH) {
      span.keys(t, first, depth, panel);
      multiply_rows(span, count, absorbed, first, panel, compressed, weights, t);
      multiply_rows(span, count, rotated, first + compressed - rank, panel + compressed, depth - compressed, weights, t);
    }
  }
  for (int i = 0; i < count; i++) weigh(scores[i], visible[i], scale, rank, sums[i] - PARTIAL_VALUES);

  for (int t = 0; t < span.length; t += DEPTH) {
    int depth = smaller(DEPTH, span.length - t);
    auto seen = [&](int query) { return larger(0, smaller(depth, visible[query] - t)); };
    for (int first = 0; first < rank; first += WIDTH) {
      span.values(t, first, depth, panel);
      for (int i = 0; i < count; i += FLOAT_ROWS) {
        int rows = smaller(FLOAT_ROWS, count - i), common = seen(i);
        multiply_rows(span, rows, weights + i, t, panel, common, sums + i, first);
        // A weight of zero would not hide a later token's NaN, so each query takes its last few positions alone.
        for (int r = i + rows - 1; seen(r) > common; r--)
          multiply_rows(span, 1, weights + r, t + common, panel + common, seen(r) - common, sums + r, first);
      }
    }
  }
}

void attend(const LatentContext& context, const LatentQuery* queries, int count, int rank, float scale, int first, int end,
            float* partials) {
  size_t stride = partial_floats(rank);
  __builtin_memset(partials, 0, sizeof(float) * count * stride);
  for (int i = 0; i < count; i++) partials[i * stride + PARTIAL_MAX] = -__FLT_MAX__;
  for (int start = first, done = 0; start < end; start += LATENT_SPAN) {
    while (queries[done].visible <= start) done++;
    Span span(context, rank, start, end);
    attend_span(span, start, queries + done, count - done, rank, context.cache.width, scale, partials + done * stride);
  }
}

void merge(const float* next, int rank, float* into) {
  float max = larger(into[PARTIAL_MAX], next[PARTIAL_MAX]);
  Floats old = exp(splat(into[PARTIAL_MAX] - max)), fresh = exp(splat(next[PARTIAL_MAX] - max));
  for (int i = PARTIAL_VALUES; i < PARTIAL_VALUES + rank; i += LANES) store(into + i, fma(load(next + i), fresh, load(into + i) * old));
  into[PARTIAL_SUM] = into[PARTIAL_SUM] * old[0] + next[PARTIAL_SUM] * fresh[0];
  into[PARTIAL_MAX] = max;
}

void index(const LatentContext& context, const float* q, const float* weights, int heads, int first, int end, float* scores) {
  alignas(64) float products[LATENT_QUERIES][WIDTH];
  alignas(64) Panel panel;
  const float* rows[LATENT_QUERIES];
  float* sums[LATENT_QUERIES];
  int width = context.cache.width;
  for (int i = 0; i < LATENT_QUERIES; i++) sums[i] = products[i];
  for (int head = 0; head < heads; head += LATENT_QUERIES) {
    int count = smaller(LATENT_QUERIES, heads - head);
    for (int i = 0; i < count; i++) rows[i] = q + size_t(head + i) * width;
    for (int start = first; start < end; start += LATENT_SPAN) {
      Span span(context, width, start, end);
      for (int t = 0; t < span.length; t += WIDTH) {
        __builtin_memset(products, 0, count * sizeof products[0]);
        for (int dimension = 0; dimension < width; dimension += DEPTH) {
          int depth = smaller(DEPTH, width - dimension);
          span.keys(t, dimension, depth, panel);
          multiply_rows(span, count, rows, dimension, panel, depth, sums, 0);
        }
        Floats totals[VECTORS];
        UNROLL for (int n = 0; n < VECTORS; n++) totals[n] = head ? load(scores + start + t + n * LANES) : Floats{};
        for (int i = 0; i < count; i++) {
          UNROLL for (int n = 0; n < VECTORS; n++) {
            Floats product = load(products[i] + n * LANES);
            totals[n] = fma(product < 0 ? Floats{} : product, splat(weights[head + i]), totals[n]);
          }
        }
        UNROLL for (int n = 0; n < VECTORS; n++) store(scores + start + t + n * LANES, totals[n]);
      }
    }
  }
}

constexpr LatentKernels TABLE = {.layer_norm = layer_norm, .store = store_vector, .load = load_vector,
                                 .attend = attend, .merge = merge, .index = index};

}  // namespace latent
}  // namespace
}  // namespace shardline
