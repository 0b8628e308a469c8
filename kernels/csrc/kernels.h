// The table of kernels that each instruction set provides. isa/kernels.cpp is compiled once for each set.
//
// Only plain data crosses this header. An inline function shared with the vector builds could be emitted with their
// instructions and then run on a processor that lacks them.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace shardline {

constexpr int PANEL = 16;   // output rows interleaved in a packed matrix
constexpr int STRIP = 64;   // output rows in the widest tile; matrices are padded to a multiple
constexpr int GROUP = 32;   // columns that share an activation scale; matrices are padded to a multiple
constexpr int TILE_ROWS = 12;  // a multiple of every tile's height; prepared activations are padded to it
constexpr int BLOCK = 16;   // tokens in a block of the KV cache
constexpr int SCALE_BYTES = 4;  // of each key and each value in an int8 cache, as in kv8.py
constexpr int SPAN = 256;   // positions that attention reduces at a time
constexpr int MAX_HEAD_DIM = 512;
constexpr float ABSENT = -1e30f;  // as in ops.py
constexpr int MAX_QUERIES = 96;  // (token, head) pairs in one attention task
constexpr int NO_STATE = -1;     // as in ops.py
constexpr int SCAN_COLUMNS = 32;  // a recurrent head's columns are cut only at multiples of this
constexpr int SCAN_STATE = SCAN_COLUMNS * MAX_HEAD_DIM;  // the most numbers of a state that one `Scan` advances

// int8 and int4 have float16 scales and no other plane. The "any" formats take any planes but units; "halves" are
// groups of 16 columns. The "k" formats are GGUF's K-quants: k2, k4 and k5 have minimums, and k2, k3 and k6 have halves.
// The four from `levels` on hold 4-bit codes for a table. Their scales are float16, int8 with float16 units, exponents,
// and fp8 halves with float32 units. The last two take only levels in [-16, 16), which are quicker without VNNI.
enum class Format {
  f32, f16, bf16, int8, int4, any_int4, any_int4_halves, any_int5, any_int6, any_int8, k2, k3, k4, k5, k6,
  levels, k_levels, mxfp4, nvfp4, fp8, stack
};
enum class Item { i8, f16, bf16, f32, exponent, fp8 };  // an exponent is those eight bits of a float32

// A number for each group of a row's columns, as [panels, count, PANEL].
struct Plane {
  const uint8_t* data;  // null if the matrix has no such plane
  Item item;
  int count;
  int phase, shift;  // GROUP i of the columns, or half i, uses number (i + phase) >> shift
};

// The layouts are described in isa/formats.h, and the planes in shardline_kernels/quantized.py.
struct Matrix {
  Format format;
  const uint8_t* data;
  const float* bias;  // [rows padded to STRIP], or null
  int rows, columns;
  int lead;    // zero columns before the first real one, which align a shard with the whole tensor's groups
  int groups;  // GROUP-wide column groups, padding included
  Plane scales, zeros, minimums, scale_units, minimum_units;
  const int32_t* sources;  // if columns are held in another order, the activation that each takes, or -1 for none
  bool has_levels = false;
  int8_t levels[16] = {};  // what each 4-bit code stands for
  const Matrix* parts = nullptr;  // a stack has only these, and its rows and columns
  int part_count = 0;
};

// One layer's KV cache: [kv_heads, blocks, 2, a page]. The layouts are described in isa/attention.h.
struct Cache {
  void* data;
  int item_bytes;  // 4 for float32, 2 for float16, 1 for int8
  int blocks, kv_heads, head_dim;
  int padded_dim;  // head_dim rounded up to PANEL
};

// How a layer scores positions, and which it sees. `Ops.attention` in ops.py defines the fields.
struct Scoring {
  float scale;
  int window;
  bool chunked;
  float softcap;
  bool bidirectional;
  int ahead;
};

// Returns the first position that a token sees, which may be negative.
static inline int first_seen(const Scoring& scoring, int position) {
  return scoring.chunked ? position - position % scoring.window : position + 1 - scoring.window;
}

// Consecutive tokens of one sequence, and some of the query heads that share one KV head.
struct Queries {
  const float* q;  // the first token's first head
  int stride;      // floats between tokens
  int tokens, heads;
  int first_position;
  int kv_head;
  const int32_t* table;  // the sequence's blocks
  Scoring scoring;
  const int32_t* horizons;  // the last position that each token sees, or null if that is its own
};

static inline int last_seen(const Queries& queries, int token) {
  int position = queries.first_position + token, lead = queries.horizons ? queries.horizons[token] - position : 0;
  return position + (lead < queries.scoring.ahead ? lead : queries.scoring.ahead);
}

// The online softmax's state over some positions. `values` is not yet divided by `sum`.
struct Partial {
  alignas(64) float values[MAX_HEAD_DIM];
  float max, sum;
};

// Some columns of one recurrent head, over consecutive rows of one sequence. isa/recurrent.h defines the recurrence.
struct Scan {
  const float *query, *key, *value;  // in the first row
  int stride;                        // floats between rows
  const float *step, *strength;      // likewise, before their activations. Only the delta rule has a strength
  int gate_stride;
  float rate, step_bias;
  float skip, least_step, most_step;  // only Mamba2 has these
  int rows, keys, columns;
  const float* source;     // the state before the first row, or null for zeros
  const int32_t* targets;  // each row's slot, or null if none has one
  float* slots;            // these columns' place in slot 0
  size_t slot_width;
  float* out;
  int out_stride;
};

using Gate = void (*)(const float* gates, int width, float* x);

// `out` may be `gate_up`. Only a clamped SwiGLU reads `alpha` and `limit`.
using ActAndMul = void (*)(const float* gate_up, int width, float alpha, float limit, float* out);

struct LatentKernels;  // in latent_kernels.h

struct Kernels {
  // Matmuls. `prepare` turns one row of activations into the layout that `multiply` reads.
  size_t (*prepared_bytes)(const Matrix&);  // for each row
  void (*prepare)(const Matrix&, const float* x, int row, uint8_t* prepared);
  void (*multiply)(const Matrix&, const uint8_t* prepared, int rows, int first_strip, int end_strip, float* out);
  void (*read_row)(const Matrix&, int row, float* out);
  void (*quantize)(const float* weights, int columns, int bits, int group, int8_t* values, uint16_t* scales);

  // Attention. `attend` folds one span into partials[token * heads + head].
  void (*rotate)(const float* x, const float* rope, int half, bool interleaved, int dim, float* out);
  void (*hadamard)(float* x, int dim);  // for the queries and keys of an int8 cache
  void (*store_kv)(const Cache&, int kv_head, int slot, const float* key, const float* value);
  void (*attend)(const Cache&, const Queries&, int span, Partial* partials);
  void (*merge)(const Partial& next, int padded_dim, Partial& into);

  // Recurrent layers. `convolve` gives one row, from an input for each tap, and weights that are [taps, stride].
  void (*convolve)(const float* const* inputs, const float* weights, int stride, int taps, const float* bias, bool silu,
                   int width, float* out);
  void (*scan)(const Scan&);

  // These take one row at a time.
  void (*add_norm)(const float* x, float* residual, const float* weight, float eps, int width, float* out);
  void (*add_layer_norm)(const float* x, float* residual, const float* weight, const float* bias, float eps, int width, float* out);
  float (*sum_squares)(const float* x, int width);
  ActAndMul (*find_activation)(const char* name);  // null if there is none of that name
  Gate (*find_gate)(const char* name);             // likewise
  void (*softcap)(float* x, int width, float cap);
  void (*add_scaled)(const float* x, float factor, int width, float* sum);
  float (*largest)(const float* x, int width);  // NaN if any element is
  float (*exponentials)(const float* x, int width, float max, float temperature, float* out);  // returns their sum
  int (*race)(const float* weights, int width, float cutoff, uint64_t key);

  // These measure the machine's peaks.
  int32_t (*read_memory)(const uint8_t* data, size_t bytes, int streams, bool prefetch);
  double (*multiply_only)(Format, int rounds);  // returns the operations done

  const LatentKernels* latent = nullptr;
};

}  // namespace shardline
