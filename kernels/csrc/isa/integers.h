// The integer formats, whose activations are rounded to int8. formats.h gives the layout and the summation order.
//
// A format is a way to take exact dot products over a group, or over each of its halves, and a way to scale them.
// Activations have a scale for each 32 columns of each token. One scale for a whole token would be simpler, but it
// about triples int8's error.
#pragma once

#include "formats.h"

namespace shardline {
namespace {

#if defined(SHARDLINE_VNNI) || defined(SHARDLINE_DOTPROD)
#define SHARDLINE_QUAD_DOTS  // one instruction adds four products of bytes to a 32-bit sum
#endif

using Rounded = Ints[GROUP / LANES];

// Rounds a group to [-127, 127] and returns its scale, which is not finite if any element is not.
INLINE float round_group(const float* x, Rounded& out) {
  Ints peak{};
  UNROLL for (int k = 0; k < GROUP; k += LANES) {
    Ints size = (Ints)magnitude(load(x + k));
    peak = size > peak ? size : peak;
  }
  float top = __builtin_bit_cast(float, lane_max(peak)), factor = top > 1e-30f ? 127 / top : 0;
  UNROLL for (int k = 0; k < GROUP; k += LANES) out[k / LANES] = __builtin_convertvector(nearest(load(x + k) * factor), Ints);
  return top / 127;
}

template <int PARTS>
INLINE Ints part_total(const Rounded& values, int part) {
  constexpr int VECTORS = GROUP / LANES / PARTS;
  Ints total{};
  UNROLL for (int i = 0; i < VECTORS; i++) total += values[part * VECTORS + i];
  return total;
}

// Multiplies signed bytes by weights that are read as value + OFFSET. `start` takes that offset back out of the sum.
// With a REACH, a value is a code for one of the matrix's 16 levels, which lie in [-REACH, REACH).
template <int WEIGHT_BITS, int GROUP_PARTS, int REACH = 0>
struct ByteDots : GroupSums {
  static constexpr int BITS = WEIGHT_BITS, PARTS = GROUP_PARTS, LINES = BITS, HALF = REACH ? REACH : 1 << (BITS - 1);
#if defined(SHARDLINE_DOTPROD)
  static constexpr int OFFSET = HALF % 128;  // Arm reads both operands as signed, so a full byte takes no offset
#else
  static constexpr int OFFSET = HALF;
#endif
  struct Group {
    int8_t x[GROUP];
    float scale;
    int32_t start[PARTS];
  };
  static INLINE void keep(const Rounded& values, float scale, Group& out) {
    out.scale = scale;
    UNROLL for (int i = 0; i < GROUP / LANES; i++) store(out.x + i * LANES, low_bytes(values[i]));
    UNROLL for (int part = 0; part < PARTS; part++) {
      Ints total = part_total<PARTS>(values, part);
#if defined(SHARDLINE_QUAD_DOTS)
      out.start[part] = -OFFSET * lane_sum(total);
#else
      // Otherwise a lane is two 16-bit sums: of the first two columns in each four, and of the last two.
      int32_t last_two = lane_sum(total & ((lane_numbers() & 2) != 0)), first_two = lane_sum(total) - last_two;
      out.start[part] = uint16_t(-OFFSET * first_two) | uint32_t(-OFFSET * last_two) << 16;
#endif
    }
  }

  // Returns four columns of each row as unsigned bytes. line(i) gives the rows' lanes in the group's line i.
  template <class Line>
  static INLINE auto unsigned_quad(int quad, Line line) {
    if constexpr (BITS == 8) return line(quad) ^ 0x80808080;
    constexpr int LOW = BITS < 4 ? 2 : 4;
    constexpr uint32_t LOW_MASK = ((1 << LOW) - 1) * 0x01010101u, HIGH_MASK = ((1 << BITS) - (1 << LOW)) * 0x01010101u;
    auto low = line(quad * LOW / 8) >> quad * LOW % 8 & LOW_MASK;
    if constexpr (BITS == LOW) return low;
    int field = quad * (BITS - LOW), at = field % 8;
    auto high = line(LOW + field / 8);
    return low | ((at > LOW ? high >> (at - LOW) : high << (LOW - at)) & HIGH_MASK);
  }

  // Returns four columns of each row of vector n, as value + OFFSET.
  static INLINE Ints offset_quad(const Weights& w, int quad, int n) {
    if constexpr (BITS == 8 && !OFFSET) return w.vector<Ints>(quad, n);
    Words codes = unsigned_quad(quad, [&](int line) { return w.vector<Words>(line, n); });
    return (Ints)(REACH ? look_up(w.levels, codes) : codes);
  }
  static INLINE Ints signed_quad(const Weights& w, int quad, int n) { return (Ints)((Octets)offset_quad(w, quad, n) - uint8_t(OFFSET)); }

  template <int R, int N, class Row>
  static INLINE void dot(Ints (&totals)[R][N], const Weights& w, const Row* x, int part) {
    constexpr int QUADS = GROUP / 4 / PARTS;
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int n = 0; n < N; n++) totals[r][n] = splat(x[r].start[part]);
    UNROLL for (int i = 0; i < QUADS; i++) {
      int quad = part * QUADS + i;
      if (quad * LINES % 8 < LINES) w.fetch<R, N>(quad * LINES / 8);
#if defined(SHARDLINE_DOTPROD)  // an instruction picks its quad out of a vector of four, so one load serves them all
      with_count<4>(i % 4 + 1, [&]<int LANE>(Count<LANE>) __attribute__((always_inline)) {
        outer(totals, [&](int r) { return load<Ints>(x[r].x + quad / 4 * 16); }, [&](int n) { return offset_quad(w, quad, n); },
              [](Ints total, Ints a, Ints b) { return (Ints)vdotq_laneq_s32((int32x4_t)total, (int8x16_t)b, (int8x16_t)a, LANE - 1); });
      });
#else
      outer(totals, [&](int r) { return splat(load<int32_t>(x[r].x + 4 * quad)); }, [&](int n) { return offset_quad(w, quad, n); },
            [](Ints total, Ints a, Ints b) {
#if defined(SHARDLINE_VNNI)
              return (Ints)_mm512_dpbusd_epi32((Raw)total, (Raw)b, (Raw)a);
#else
              return (Ints)((UShorts)total + dot_bytes(b, a));
#endif
            });
#endif
    }
  }

  static INLINE Floats finish(Ints total) {
#if defined(SHARDLINE_QUAD_DOTS)
    return to_floats(total);
#else
    // Each half's true sum fits, so it is right however it wrapped on the way.
    static_assert(GROUP / PARTS / 2 * OFFSET * 127 <= INT16_MAX);
    return to_floats(dot_shorts(total, splat(0x10001)));
#endif
  }

  static float element(const uint8_t* group, int row, int k) {
    uint32_t quad = unsigned_quad(k / 4, [&](int line) { return load<uint32_t>(group + line * LINE + row * 4); });
    return int(quad >> k % 4 * 8 & 255) - (1 << (BITS - 1));
  }
};

// WideDots multiplies weights that fill a byte: int8, or 4-bit codes for any levels.
#if defined(SHARDLINE_QUAD_DOTS)
template <int BITS>
using WideDots = ByteDots<BITS, 1, BITS == 4 ? 128 : 0>;
#elif defined(X86) && !defined(NOFLIP)
// The 16-bit sum of two products of full-range bytes can saturate, but not if the two activations differ in sign. So
// where they agree the second is negated, and so is its weight: as an unsigned byte, by flipping its bits. `start` takes
// back out what that and the offset add.
template <int WEIGHT_BITS>
struct WideDots : GroupSums {
  static constexpr int BITS = WEIGHT_BITS, PARTS = 1, LINES = BITS, OFFSET = 128, QUADS = GROUP / 4;
  static constexpr uint32_t UNFLIPPED = BITS == 8 ? 0x80808080 : 0;  // levels are looked up with their offset
  static constexpr int VARIANT_STEP = STRIP * 4 / 8;  // in flipped.h's table, by eight bytes
  struct Group {
    int8_t x[GROUP];
    uint32_t flips[QUADS];    // what each four columns of weights are xored with
    uint8_t variants[QUADS];  // which of the four possible flips that is, times VARIANT_STEP
    float scale;
    int32_t start;
  };
  static INLINE void keep(const Rounded& values, float scale, Group& out) {
    Words start{};
    UNROLL for (int i = 0; i < GROUP / LANES; i++) {
      Ints flipped = ~(values[i] ^ __builtin_shuffle(values[i], lane_numbers() ^ 1)) >> 31 & -(lane_numbers() & 1);
      Words value = (Words)values[i], negated = (value ^ (Words)flipped) - (Words)flipped;
      store(out.x + i * LANES, low_bytes((Ints)negated));
      store(out.flips + i * LANES / 4, low_bytes(flipped) ^ int8_t(UNFLIPPED));
      start -= (negated << 7) + (value & (Words)flipped);
    }
    UNROLL for (int quad = 0; quad < QUADS; quad++)
      out.variants[quad] = ((out.flips[quad] >> 8 & 1) | (out.flips[quad] >> 23 & 2)) * VARIANT_STEP;
    out.scale = scale, out.start = lane_sum(start);
  }
  static INLINE Words bytes(const Weights& w, int quad, int n) {
    auto line = [&](int i) { return w.vector<Words>(i, n); };
    return BITS == 8 ? line(quad) : look_up(w.levels, ByteDots<4, 1>::unsigned_quad(quad, line));
  }
  static INLINE Ints add_quad(Ints total, Ints x, Words weights) {
    return total + dot_shorts((Ints)dot_bytes((Ints)weights, x), splat(0x10001));
  }
  template <int R, int N, class Row>
  static INLINE void dot(Ints (&totals)[R][N], const Weights& w, const Row* x, int) {
    struct Quad {
      Ints x, flips;
    };
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int n = 0; n < N; n++) totals[r][n] = splat(x[r].start);
    UNROLL for (int quad = 0; quad < QUADS; quad++) {
      if (quad * LINES % 8 == 0) w.fetch<R, N>(quad * LINES / 8);
      outer(totals, [&](int r) { return Quad{splat(load<int32_t>(x[r].x + 4 * quad)), splat(int32_t(x[r].flips[quad]))}; },
            [&](int n) { return bytes(w, quad, n); },
            [](Ints total, Quad a, Words b) { return add_quad(total, a.x, b ^ (Words)a.flips); });
    }
  }
  static INLINE Floats finish(Ints total) { return to_floats(total); }
  static float element(const uint8_t* group, int row, int k) { return ByteDots<BITS, 1>::element(group, row, k); }
};
#else
// With no instruction that multiplies bytes, this multiplies 16-bit numbers. A weight becomes one by moving to the high
// byte, and the activations' scale takes that factor of 256 back out.
template <int WEIGHT_BITS>
struct WideDots : GroupSums {
  static constexpr int BITS = WEIGHT_BITS, PARTS = 1, LINES = BITS, OFFSET = 0;
  struct Group {
    int16_t x[GROUP];  // each four columns in the order 0, 2, 1, 3
    float scale;
  };
  static INLINE void keep(const Rounded& values, float scale, Group& out) {
    Ints lane = lane_numbers(), order = (lane & ~3) | (lane >> 1 & 1) | (lane << 1 & 2);
    out.scale = scale / 256;
    UNROLL for (int i = 0; i < GROUP / LANES; i++)
      store(out.x + i * LANES, __builtin_convertvector(__builtin_shuffle(values[i], order), Halves));
  }
  template <int R, int N, class Row>
  static INLINE void dot(Ints (&totals)[R][N], const Weights& w, const Row* x, int) {
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int n = 0; n < N; n++) totals[r][n] = Ints{};
    UNROLL for (int pair = 0; pair < GROUP / 2; pair++) {
      if (pair * LINES % 16 == 0) w.fetch<R, N>(pair * LINES / 16);
      outer(totals, [&](int r) { return splat(load<int32_t>(x[r].x + 2 * pair)); },
            [&](int n) {
              auto line = [&](int i) { return w.vector<Words>(i, n); };
              auto bytes = (UShorts)(BITS == 8 ? line(pair / 2) : look_up(w.levels, ByteDots<4, 1>::unsigned_quad(pair / 2, line)));
              return (Ints)(pair % 2 ? bytes & 0xff00 : bytes << 8);
            },
            [](Ints total, Ints a, Ints b) { return total + dot_shorts(a, b); });
    }
  }
  static INLINE Floats finish(Ints total) { return to_floats(total); }
  static float element(const uint8_t* group, int row, int k) { return ByteDots<BITS, 1>::element(group, row, k); }
};
#endif

// weight = value * scale, with the scale read in place.
template <class Dots, Item SCALE_ITEM = Item::f16>
struct Scaled : Dots {
  static constexpr Scaling SCALING = IN_PLACE;
  static constexpr Item SCALE = SCALE_ITEM;
  static constexpr int ROWS = LANES == 8 && Dots::OFFSET < 128 ? 6 : Dots::ROWS;  // on AVX2, small weights leave registers
  using Group = typename Dots::Group;
  static INLINE void prepare(const float* x, Group& out) {
    Rounded values;
    Dots::keep(values, round_group(x, values), out);
  }
  template <int R, int N>
  static INLINE void add(Floats (&sums)[R][N], const Weights& w, const Group* x) {
    Ints totals[R][N];
    Dots::dot(totals, w, x, 0);
    UNROLL for (int n = 0; n < N; n++) {
      Floats scale = w.number<SCALE>(w.scales, 0, n);
      UNROLL for (int r = 0; r < R; r++) sums[r][n] = fma(Dots::finish(totals[r][n]), scale * x[r].scale, sums[r][n]);
    }
  }
};

using Int8 = Scaled<WideDots<8>>;
using Int4 = Scaled<ByteDots<4, 1>>;
using Levels = Scaled<WideDots<4>>;
using MxFp4 = Scaled<ByteDots<4, 1, 16>, Item::exponent>;

// weight = value * scale + shift, with both from planes.h. The shift multiplies the sum of the rounded activations.
template <class Dots>
struct Affine : Dots {
  static constexpr Scaling SCALING = EXPANDED;
  struct Group : Dots::Group {
    float sum[Dots::PARTS];
  };
  static INLINE void prepare(const float* x, Group& out) {
    Rounded values;
    float scale = round_group(x, values);
    Dots::keep(values, scale, out);
    UNROLL for (int part = 0; part < Dots::PARTS; part++) out.sum[part] = scale * lane_sum(part_total<Dots::PARTS>(values, part));
  }
  template <int R, int N>
  static INLINE void add(Floats (&sums)[R][N], const Weights& w, const Group* x) {
    UNROLL for (int part = 0; part < Dots::PARTS; part++) {
      Ints totals[R][N];
      Dots::dot(totals, w, x, part);
      if (w.shifted)
        UNROLL for (int n = 0; n < N; n++) add_part<true>(sums, totals, x, part, n, w.scale(part, n), w.shift(part, n));
      else
        UNROLL for (int n = 0; n < N; n++) add_part<false>(sums, totals, x, part, n, w.scale(part, n), Floats{});
    }
  }
  template <bool SHIFTED, int R, int N>
  static INLINE void add_part(Floats (&sums)[R][N], const Ints (&totals)[R][N], const Group* x, int part, int n, Floats scale,
                              Floats shift) {
    UNROLL for (int r = 0; r < R; r++) {
      Floats sum = fma(Dots::finish(totals[r][n]), scale * x[r].scale, sums[r][n]);
      sums[r][n] = opaque(SHIFTED ? fma(splat(x[r].sum[part]), shift, sum) : sum);
    }
  }
};

// This is Affine for K-quants, whose scales and minimums are read in place, as int8 multiples of their block's units.
// NVFP4's are fp8 multiples of float32 units.
template <class Dots, bool HAS_MINIMUMS, Item STEP = Item::i8>
struct InUnits : Affine<Dots> {
  static constexpr Scaling SCALING = IN_UNITS;
  static constexpr Item UNIT = STEP == Item::i8 ? Item::f16 : Item::f32;
  static constexpr bool MINIMUMS = HAS_MINIMUMS;
  template <int R, int N>
  static INLINE void add(Floats (&sums)[R][N], const Weights& w, const typename Affine<Dots>::Group* x) {
    UNROLL for (int part = 0; part < Dots::PARTS; part++) {
      Ints totals[R][N];
      Dots::dot(totals, w, x, part);
      UNROLL for (int n = 0; n < N; n++) {
        const Factors& units = w.factors[n / PER_PANEL];
        Floats scale = w.number<STEP>(w.steps, part, n) * units.scale[n % PER_PANEL], shift{};
        if (MINIMUMS) shift = fma(splat(float(Dots::OFFSET)), scale, w.number<STEP>(w.low_steps, part, n) * units.shift[n % PER_PANEL]);
        Affine<Dots>::template add_part<MINIMUMS>(sums, totals, x, part, n, scale, shift);
      }
    }
  }
};

}  // namespace
}  // namespace shardline
