// Integer matmuls with Arm's smmla. They take the arm_dotprod build's activations, and leave it every other format.
//
// One instruction multiplies eight columns of two rows by those of two outputs. Activations are copied into such pairs
// at each call. A group of half a panel is put in pairs once, and stays in registers while the rows pass over it.
//
// Summation order. A group's sums are exact and are scaled as in formats.h, so the results are arm_dotprod's.
#include "../instruction_sets.h"
#include "operands.h"
#include "peaks.h"

namespace shardline {
namespace {

constexpr int STEPS = GROUP / 8;
constexpr int LEAST_ROWS = 4;   // fewer would not repay pairing the weights
constexpr int BAND_PAIRS = 32;  // of rows, whose sums stay in the L1 cache
constexpr int N = STRIP / LANES;

// One group of two rows' activations. A row past the last is zeros.
struct RowPair {
  int8_t x[STEPS][2][8];
  float scales[2][2];  // each row's, twice
};

INLINE Ints add_products(Ints total, Ints rows, Ints outputs) {
  return (Ints)vmmlaq_s32((int32x4_t)total, (int8x16_t)rows, (int8x16_t)outputs);
}

// Returns the activations as [group, pair].
template <class P>
const RowPair* gather(const Matrix& m, const uint8_t* prepared, int rows) {
  int pairs = (rows + 1) / 2;
  RowPair* out = thread_memory<RowPair>(size_t(pairs) * m.groups);
  static constexpr typename P::Group ZEROS{};
  for (int row = 0; row < 2 * pairs; row++) {
    auto* from = row < rows ? prepared_row<P>(m, prepared, TILE_ROWS * m.groups * sizeof ZEROS, row) : &ZEROS;
    for (int g = 0; g < m.groups; g++, from += row < rows ? P::ROWS : 0) {
      RowPair& to = out[size_t(g) * pairs + row / 2];
      UNROLL for (int step = 0; step < STEPS; step++) __builtin_memcpy(to.x[step][row % 2], from->x + 8 * step, 8);
      to.scales[row % 2][0] = to.scales[row % 2][1] = from->scale;
    }
  }
  return out;
}

// Computes one strip for at most BAND_PAIRS pairs of rows. `all_pairs` lie between one group's and the next.
template <class P>
void strip_of_pairs(const Matrix& m, const RowPair* x, int all_pairs, int rows, int strip, float* out) {
  int pairs = (rows + 1) / 2;
  Floats sums[BAND_PAIRS][2 * N];  // each is two outputs of the first row, and then the same two of the second
  __builtin_memset(sums, 0, pairs * sizeof sums[0]);
  Weights w = weights_of<P>(m, strip, strips_of(m));
  PanelScales<P> panel_scales(m, strip);
  for (int g = 0; g < m.groups; g++, w.data += P::LINES * LINE, x += all_pairs) {
    panel_scales.template find<STRIP / PANEL>(g, w);
    UNROLL for (int line = 0; line < P::LINES; line++) w.fetch<2, N>(line);
    _Pragma("GCC unroll 1") for (int n = 0; n < N; n += 2) {
      Ints weights[STEPS][4];
      Floats scales[4];
      UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int step = 0; step < STEPS; step++) {
          Ints first = P::signed_quad(w, 2 * step, n + i), second = P::signed_quad(w, 2 * step + 1, n + i);
          weights[step][2 * i] = __builtin_shuffle(first, second, Ints{0, 4, 1, 5});
          weights[step][2 * i + 1] = __builtin_shuffle(first, second, Ints{2, 6, 3, 7});
        }
        Floats scale = w.number<P::SCALE>(w.scales, 0, n + i);
        scales[2 * i] = __builtin_shuffle(scale, Ints{0, 1, 0, 1}), scales[2 * i + 1] = __builtin_shuffle(scale, Ints{2, 3, 2, 3});
      }
      _Pragma("GCC unroll 1") for (int pair = 0; pair < pairs; pair++) {
        Ints totals[4] = {};
        UNROLL for (int step = 0; step < STEPS; step++)
          UNROLL for (int i = 0; i < 4; i++) totals[i] = add_products(totals[i], load<Ints>(x[pair].x[step]), weights[step][i]);
        Floats* own = sums[pair] + 2 * n;
        UNROLL for (int i = 0; i < 4; i++) own[i] = fma(to_floats(totals[i]), scales[i] * load(x[pair].scales), own[i]);
      }
    }
  }
  for (int r = 0; r < rows; r++) {
    for (int n = 0; n < N; n++) {
      Floats sum = __builtin_shuffle(sums[r / 2][2 * n], sums[r / 2][2 * n + 1], Ints{0, 1, 4, 5} + r % 2 * 2);
      write_sum(m, strip, strips_of(m), n, sum, out + size_t(r) * m.rows);
    }
  }
}

void multiply(const Matrix& m, const uint8_t* prepared, int rows, int first_strip, int end_strip, float* out) {
  bool done = rows >= LEAST_ROWS && with_scaled_format(m.format, [&]<class P>(P) {
    const RowPair* x = gather<P>(m, prepared, rows);
    for (int strip = first_strip; strip < end_strip; strip++)
      for (int top = 0; top < rows; top += 2 * BAND_PAIRS)
        strip_of_pairs<P>(m, x + top / 2, (rows + 1) / 2, smaller(2 * BAND_PAIRS, rows - top), strip, out + size_t(top) * m.rows);
  });
  if (!done) arm_dotprod.multiply(m, prepared, rows, first_strip, end_strip, out);
}

double multiply_pairs_only(Format format, int rounds) {
  if (format != Format::int8 && format != Format::int4) return arm_dotprod.multiply_only(format, rounds);
  return repeat<Ints>(rounds, 8, add_products);
}

}  // namespace

extern const Matmuls arm_i8mm = {.multiply = multiply, .multiply_only = multiply_pairs_only};

}  // namespace shardline
