// One struct per weight format: how it wants its activations, and how it adds one group of columns to a tile.
//
// Layout. A panel holds PANEL output rows as a run of 64-byte lines, in column order. In a line each row owns one
// 32-bit lane, which holds 1 float32, 2 bfloat16, 4 int8 or 8 int4 of consecutive columns. An int4 is stored as
// value + 8, and byte j of its lane holds column j in the low nibble and column j + 4 in the high one. float16 is
// the exception: [column, PANEL], because the processor widens it half a vector at a time.
//
// Summation order. Every output is one float32 accumulator that takes columns (float formats) or groups (integer
// formats) in ascending order. The sum inside a group is an exact integer. A tile's shape never enters into it.
#pragma once

#include "simd.h"

namespace shardline {
namespace {

constexpr int LINE = 64;

// One group of columns of the panels under a tile.
struct Weights {
  const uint8_t* data;
  size_t panel_bytes;
  const uint16_t* scales;
  size_t panel_scales;

  template <class T>
  INLINE T vector(int line, int n, int line_bytes = LINE) const {
    return load<T>(data + n / PER_PANEL * panel_bytes + line * line_bytes + n % PER_PANEL * sizeof(T));
  }
  // Asks for the line that each panel's stream will soon reach. A single row is done with a line almost at once, and
  // asking far ahead would only crowd the core's few outstanding loads. On Zen 4 it is quicker still to stop at L2.
  template <int R, int N>
  INLINE void fetch(int line) const {
    constexpr bool TO_L2 = R == 1 && LANES == 16;  // AVX-512
    constexpr int AHEAD = TO_L2 ? 1024 : R == 1 ? 512 : 2048;
    UNROLL for (int p = 0; p < N / PER_PANEL; p++) __builtin_prefetch(data + p * panel_bytes + line * LINE + AHEAD, 0, TO_L2 ? 2 : 3);
  }
  INLINE Floats scale(int n) const { return load_floats(scales + n / PER_PANEL * panel_scales + n % PER_PANEL * LANES); }
};

// Each format's `add` takes x[r], the prepared activations of row r for the same group.

struct FloatActivations {
  static constexpr bool SCALED = false;
  static constexpr int ROWS = FLOAT_ROWS, SUMS = FLOAT_SUMS;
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

struct IntegerActivations {
  static constexpr bool SCALED = true;
  static constexpr int SUMS = REGISTERS == 32 ? 12 : 8, ROWS = smaller(6, SUMS / PER_PANEL);

  // Rounds a group to [-127, 127] and returns its scale, which is not finite if any element is not.
  static INLINE float round_group(const float* x, Ints (&out)[GROUP / LANES]) {
    Ints peak{};
    UNROLL for (int k = 0; k < GROUP; k += LANES) {
      Ints size = (Ints)magnitude(load(x + k));
      peak = size > peak ? size : peak;
    }
    float top = __builtin_bit_cast(float, lane_max(peak)), factor = top > 1e-30f ? 127 / top : 0;
    UNROLL for (int k = 0; k < GROUP; k += LANES)
      out[k / LANES] = __builtin_convertvector(nearest(load(x + k) * factor), Ints);
    return top / 127;
  }

  template <int R, int N, class Group, class Total>
  static INLINE void add_scaled(Floats (&sums)[R][N], const Weights& w, const Group* x, Total total) {
    UNROLL for (int n = 0; n < N; n++) {
      Floats scale = w.scale(n);
      UNROLL for (int r = 0; r < R; r++) sums[r][n] = fma(to_floats(total(r, n)), scale * x[r].scale, sums[r][n]);
    }
  }
};

// Signed bytes, for weights that are read as value + OFFSET. `start` takes that offset back out of the sum.
template <int BITS>
struct ByteActivations : IntegerActivations {
  static constexpr int OFFSET = 1 << (BITS - 1), QUADS_PER_LINE = 8 / BITS;
  struct Group {
    int8_t x[GROUP];
    float scale;
    int32_t start;
  };
  static INLINE void prepare(const float* x, Group& out) {
    Ints values[GROUP / LANES], total{};
    out.scale = round_group(x, values);
    UNROLL for (int i = 0; i < GROUP / LANES; i++) {
      store(out.x + i * LANES, low_bytes(values[i]));
      total += values[i];
    }
#if defined(SHARDLINE_VNNI)
    out.start = -OFFSET * lane_sum(total);
#else
    // Without VNNI a lane is two 16-bit sums: of the first two columns in each four, and of the last two.
    int32_t last_two = lane_sum(total & ((lane_numbers() & 2) != 0)), first_two = lane_sum(total) - last_two;
    out.start = uint16_t(-OFFSET * first_two) | uint32_t(-OFFSET * last_two) << 16;
#endif
  }

  // The four activations that go with `unsigned_weights(quad, n)` are multiplied and summed in each lane.
  template <int R, int N, class Unsigned>
  static INLINE void add_quads(Floats (&sums)[R][N], const Weights& w, const Group* x, Unsigned unsigned_weights) {
    Ints totals[R][N];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int n = 0; n < N; n++) totals[r][n] = splat(x[r].start);
    UNROLL for (int quad = 0; quad < GROUP / 4; quad++) {
      if (quad % QUADS_PER_LINE == 0) w.fetch<R, N>(quad / QUADS_PER_LINE);
      outer(totals, [&](int r) { return splat(load<int32_t>(x[r].x + 4 * quad)); },
            [&](int n) { return unsigned_weights(quad, n); }, [](Ints total, Ints a, Ints b) {
#if defined(SHARDLINE_VNNI)
              return (Ints)_mm512_dpbusd_epi32((Raw)total, (Raw)b, (Raw)a);
#else
              return (Ints)((UShorts)total + dot_bytes(b, a));
#endif
            });
    }
#if defined(SHARDLINE_VNNI)
    add_scaled(sums, w, x, [&](int r, int n) { return totals[r][n]; });
#else
    // Each half's true sum is at most 16 * 8 * 127 in size, so it is right however it wrapped on the way.
    add_scaled(sums, w, x, [&](int r, int n) { return dot_shorts(totals[r][n], splat(0x10001)); });
#endif
  }
};

struct Int4 : ByteActivations<4> {
  static constexpr int LINES = GROUP / 8;
  template <int R, int N>
  static INLINE void add(Floats (&sums)[R][N], const Weights& w, const Group* x) {
    add_quads(sums, w, x, [&](int quad, int n) { return (Ints)(w.vector<Words>(quad / 2, n) >> quad % 2 * 4) & 0x0f0f0f0f; });
  }
  static float element(const uint8_t* group, int row, int k) {
    return (group[k / 8 * LINE + row * 4 + k % 4] >> (k & 4) & 15) - 8;
  }
};

#if defined(SHARDLINE_VNNI)
struct Int8Product : ByteActivations<8> {
  template <int R, int N>
  static INLINE void add(Floats (&sums)[R][N], const Weights& w, const Group* x) {
    add_quads(sums, w, x, [&](int quad, int n) { return (Ints)(w.vector<Words>(quad, n) ^ 0x80808080); });
  }
};
#else
// Byte products of two full-range operands would saturate, so this multiplies 16-bit numbers. A weight becomes one
// by moving to the high byte, and the activations' scale takes that factor of 256 back out.
struct Int8Product : IntegerActivations {
  struct Group {
    int16_t x[GROUP];  // each four columns in the order 0, 2, 1, 3
    float scale;
  };
  static INLINE void prepare(const float* x, Group& out) {
    Ints values[GROUP / LANES], lane = lane_numbers(), order = (lane & ~3) | (lane >> 1 & 1) | (lane << 1 & 2);
    out.scale = round_group(x, values) / 256;
    UNROLL for (int i = 0; i < GROUP / LANES; i++)
      store(out.x + i * LANES, __builtin_convertvector(__builtin_shuffle(values[i], order), Halves));
  }
  template <int R, int N>
  static INLINE void add(Floats (&sums)[R][N], const Weights& w, const Group* x) {
    Ints totals[R][N] = {};
    UNROLL for (int pair = 0; pair < GROUP / 2; pair++) {
      if (pair % 2 == 0) w.fetch<R, N>(pair / 2);
      outer(totals, [&](int r) { return splat(load<int32_t>(x[r].x + 2 * pair)); },
            [&](int n) {
              UShorts bytes = w.vector<UShorts>(pair / 2, n);
              return (Ints)(pair % 2 ? bytes & 0xff00 : bytes << 8);
            },
            [](Ints total, Ints a, Ints b) { return total + dot_shorts(a, b); });
    }
    add_scaled(sums, w, x, [&](int r, int n) { return totals[r][n]; });
  }
};
#endif

struct Int8 : Int8Product {
  static constexpr int LINES = GROUP / 4;
  static float element(const uint8_t* group, int row, int k) { return int8_t(group[k / 4 * LINE + row * 4 + k % 4]); }
};

template <class Body>
INLINE auto with_format(Format format, Body body) {
  switch (format) {
    case Format::f32: return body(Float32());
    case Format::f16: return body(Float16());
    case Format::bf16: return body(BFloat16());
    case Format::int8: return body(Int8());
    default: return body(Int4());
  }
}

}  // namespace
}  // namespace shardline
