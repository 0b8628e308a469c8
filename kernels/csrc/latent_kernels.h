// The kernels of latent attention that each instruction set provides. Like kernels.h, this holds only plain data.
#pragma once

#include "kernels.h"

namespace shardline {

constexpr int LATENT_QUERIES = 66;  // (token, head) pairs in one call of `attend`
constexpr int LATENT_SPAN = 128;    // positions that share one step of the online softmax
constexpr int LATENT_TILE = 64;     // a multiple of every tile's width

constexpr int LATENT_SCALE_BYTES = 16;  // as in kv8.py

// One layer's vectors, as [blocks, BLOCK, padded_width]. The padding holds zeros. In an int8 cache, each vector is
// followed by LATENT_SCALE_BYTES, which begin with the float32 scales of its first `rank` columns and of the rest.
struct LatentCache {
  void* data;
  int item_bytes;  // 4 for float32, 2 for float16, 1 for int8
  int blocks, width;
  int padded_width;  // width rounded up to PANEL
};

// The vectors that some queries read: a sequence's positions in order, or only those in `picks`.
struct LatentContext {
  LatentCache cache;
  const int32_t* table;
  const int32_t* picks;  // null for every position
};

// One head of one token. The queries of a call are in ascending order of `visible`.
struct LatentQuery {
  const float *absorbed, *rotated;  // `rank` floats, and the rest of the cache's width
  int visible;                      // how many of the context's vectors it sees
};

// The online softmax's state for one query is `partial_floats(rank)` floats: the largest score, the sum of the
// weights, and from PARTIAL_VALUES on the weighted values, which are not yet divided by that sum.
constexpr int PARTIAL_MAX = 0, PARTIAL_SUM = 1, PARTIAL_VALUES = 16;
static inline size_t partial_floats(int rank) { return PARTIAL_VALUES + (rank + LATENT_TILE - 1) / LATENT_TILE * LATENT_TILE; }

struct LatentKernels {
  void (*layer_norm)(float* x, const float* weight, const float* bias, float eps, int width);  // in place
  void (*store)(const LatentCache&, size_t slot, const float* vector, int rank);
  void (*load)(const LatentCache&, size_t slot, float* vector);  // not from an int8 cache
  // Overwrites each query's partial with its attention to the context's vectors [first, end).
  void (*attend)(const LatentContext&, const LatentQuery*, int queries, int rank, float scale, int first, int end, float* partials);
  void (*merge)(const float* next, int rank, float* into);
  // Sets scores[first, end) to the indexer's scores for one token. It may write up to the next multiple of LATENT_TILE.
  void (*index)(const LatentContext&, const float* q, const float* weights, int heads, int first, int end, float* scores);
};

}  // namespace shardline
