// One struct per weight format: how it wants its activations, and how it adds one group of columns to a tile.
//
// Layout. A panel holds PANEL output rows as a run of 64-byte lines, in column order. In a line each row owns one
// 32-bit lane, which holds 1 float32, 2 bfloat16, 4 int8 or 8 int4 of consecutive columns. An int4 is stored as
// value + 8, and byte j of its lane holds column j in the low nibble and column j + 4 in the high one. An int5 or int6
// has its low four bits there, and each group ends with one or two lines of the high bits. An int2 or int3 begins with
// two lines of its low two bits instead. nibbles.py describes both.
// float16 and fp8 are the exceptions: their lanes have 16 bits, because the processor widens half a vector at a time.
//
// Summation order. Every output is one float32 accumulator that takes columns (float formats) or groups (integer
// formats and fp8) in ascending order. The sum inside a group is an exact integer, or for fp8 a float32 sum of columns
// in ascending order. A group's zero point or minimum is added right after it. A tile's shape never enters into it.
#pragma once

#include "planes.h"

namespace shardline {
namespace {

constexpr int LINE = 64;

// One group of columns of the panels under a tile.
struct Weights {
  const uint8_t* data;
  size_t panel_bytes;
  const uint8_t* scales;
  size_t panel_scales;  // in numbers, not bytes
  const Factors* factors;  // [panels, CHUNK_PARTS], in place of the scales, if the format is EXPANDED
  bool shifted;            // whether their shifts count
  Words levels;            // the table for look_up, if the format has one
  const uint8_t* steps = nullptr;  // if it is IN_UNITS, the scales as multiples of the factors, which are [panels]
  const uint8_t* low_steps = nullptr;  // and the minimums

  template <class T>
  INLINE T vector(int line, int n, int line_bytes = LINE) const {
    return load<T>(data + n / PER_PANEL * panel_bytes + line * line_bytes + n % PER_PANEL * sizeof(T));
  }
  // Prefetches the line that each panel's stream will soon reach. A single row is done with a line almost at once, and
  // looking far ahead would only crowd the core's few outstanding loads. On Zen 4 it is quicker still to stop at L2.
  template <int R, int N>
  INLINE void fetch(int line) const {
    constexpr bool TO_L2 = R == 1 && LANES == 16;  // AVX-512
    constexpr int AHEAD = TO_L2 ? 1024 : R == 1 ? 512 : 2048;
    UNROLL for (int p = 0; p < N / PER_PANEL; p++) __builtin_prefetch(data + p * panel_bytes + line * LINE + AHEAD, 0, TO_L2 ? 2 : 3);
  }
  INLINE Floats scale(int part, int n) const { return factors[n / PER_PANEL * CHUNK_PARTS + part].scale[n % PER_PANEL]; }
  INLINE Floats shift(int part, int n) const { return factors[n / PER_PANEL * CHUNK_PARTS + part].shift[n % PER_PANEL]; }
  template <Item ITEM>
  INLINE Floats number(const uint8_t* from, int part, int n) const {
    return load_numbers<ITEM>(from + (n / PER_PANEL * panel_scales + part * PANEL + n % PER_PANEL * LANES) * bytes_of(ITEM));
  }
};

// Each format's `add` takes x[r], the prepared activations of row r for the same group.

enum Scaling { UNSCALED, IN_PLACE, EXPANDED, IN_UNITS };

struct FloatActivations {
  static constexpr Scaling SCALING = UNSCALED;
  static constexpr int BITS = 16, PARTS = 1, ROWS = FLOAT_ROWS, SUMS = FLOAT_SUMS;
  struct Group {
    float x[GROUP];
  };
  static INLINE void prepare(const float* x, Group& out) { __builtin_memcpy(out.x, x, sizeof out); }
};

struct Float32 : FloatActivations {
  static constexpr int LINES = GROUP;
  template <int R, int N>
  static INLINE void add(Floats (&sums)[R][N], const Weights& w, const Group* x) {
    _Pragma("GCC unroll 4") for (int k = 0; k < GROUP; k++) {
      w.fetch<R, N>(k);
      outer_fma(sums, [&](int r) { return x[r].x[k]; }, [&](int n) { return w.vector<Floats>(k, n); });
    }
  }
  static float element(const uint8_t* group, int row, int k) { return load<float>(group + k * LINE + row * 4); }
};

struct Float16 : FloatActivations {
  static constexpr int LINES = GROUP / 2;
  template <int R, int N>
  static INLINE void add(Floats (&sums)[R][N], const Weights& w, const Group* x) {
    _Pragma("GCC unroll 4") for (int k = 0; k < GROUP; k++) {
      w.fetch<R, N>(k / 2);
      outer_fma(sums, [&](int r) { return x[r].x[k]; }, [&](int n) { return widen(w.vector<Halves>(k, n, LINE / 2)); });
    }
  }
  static float element(const uint8_t* group, int row, int k) {
    return widen(Halves{load<uint16_t>(group + k * LINE / 2 + row * 2)})[0];
  }
};

struct BFloat16 : FloatActivations {
  static constexpr int LINES = GROUP / 2;
#if defined(SHARDLINE_BF16)
  struct Group {
    uint16_t x[GROUP];
  };
  static INLINE void prepare(const float* x, Group& out) {
    for (int k = 0; k < GROUP; k += LANES) {
      Floats value = load(x + k);
      Words bits = (Words)value, rounded = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
      store(out.x + k, __builtin_convertvector(rounded >> 16, Halves));
    }
  }
  template <int R, int N>
  static INLINE void add(Floats (&sums)[R][N], const Weights& w, const Group* x) {
    _Pragma("GCC unroll 4") for (int line = 0; line < LINES; line++) {
      w.fetch<R, N>(line);
      outer(sums, [&](int r) { return splat(load<int32_t>(x[r].x + 2 * line)); },
            [&](int n) { return w.vector<Ints>(line, n); },
            [](Floats sum, Ints a, Ints b) -> Floats { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); });
    }
  }
#else
  template <int R, int N>
  static INLINE void add(Floats (&sums)[R][N], const Weights& w, const Group* x) {
    _Pragma("GCC unroll 2") for (int line = 0; line < LINES; line++) {
      w.fetch<R, N>(line);
      outer_fma(sums, [&](int r) { return x[r].x[2 * line]; },
                [&](int n) { return (Floats)(w.vector<Words>(line, n) << 16); });
      // Loading the line again is cheaper than the registers it would take to keep it.
      Weights again = w;
      asm("" : "+r"(again.data));
      outer_fma(sums, [&](int r) { return x[r].x[2 * line + 1]; },
                [&](int n) { return (Floats)(again.vector<Words>(line, n) & 0xffff0000); });
    }
  }
#endif
  static float element(const uint8_t* group, int row, int k) {
    return __builtin_bit_cast(float, uint32_t(load<uint16_t>(group + k / 2 * LINE + row * 4 + k % 2 * 2)) << 16);
  }
};

// A tile that sums each group before it scales it needs two sets of accumulators.
struct GroupSums {
  static constexpr int SUMS = REGISTERS == 32 ? 12 : 8, ROWS = smaller(6, SUMS / PER_PANEL);
};

// An fp8's bits are those of a float16 that is 256 times too small, and the activations make up for that.
struct Float8 : GroupSums {
  static constexpr Scaling SCALING = EXPANDED;
  static constexpr int BITS = 8, PARTS = 1, LINES = GROUP / 4;
  using Group = FloatActivations::Group;
  static INLINE void prepare(const float* x, Group& out) {
    for (int k = 0; k < GROUP; k += LANES) store(out.x + k, load(x + k) * 256);
  }
  static INLINE Floats from_high_bytes(Halves pairs) {
    using Signed = int16_t __attribute__((vector_size(sizeof pairs)));
    return widen((Halves)((Signed)pairs >> 1) & 0xbf80);
  }
  template <int R, int N>
  static INLINE void add(Floats (&sums)[R][N], const Weights& w, const Group* x) {
    Floats totals[R][N] = {};
    _Pragma("GCC unroll 1") for (int pair = 0; pair < GROUP / 2; pair++) {
      w.fetch<R, N>(pair / 2);
      auto pairs = [&](int n) { return w.vector<Halves>(pair, n, LINE / 2); };
      outer_fma(totals, [&](int r) { return x[r].x[2 * pair]; }, [&](int n) { return from_high_bytes(pairs(n) << 8); });
      outer_fma(totals, [&](int r) { return x[r].x[2 * pair + 1]; }, [&](int n) { return from_high_bytes(pairs(n)); });
    }
    UNROLL for (int n = 0; n < N; n++) UNROLL for (int r = 0; r < R; r++) sums[r][n] = fma(totals[r][n], w.scale(0, n), sums[r][n]);
  }
  static float element(const uint8_t* group, int row, int k) {
    return from_high_bytes(Halves{uint16_t(group[k / 2 * LINE / 2 + row * 2 + k % 2] << 8)})[0] * 256;
  }
};

}  // namespace
}  // namespace shardline
