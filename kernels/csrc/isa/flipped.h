// Multiplies many rows by weights that fill a byte, on AVX-512 without VNNI.
//
// There a tile spends four instructions on four columns of a row, where int4 spends two, and both wait only for the two
// vector ports. The first of the four flips some weights, as WideDots explains. Four columns can be flipped in only four
// ways, so this writes all four into a table once, and each row loads the one that it needs: a load uses neither port.
// The sums are exact integers as before, so the results are those of the tiles.
#pragma once

#include "operands.h"

namespace shardline {
namespace {

constexpr int FLIPPED_LEAST_ROWS = 12;  // fewer would not repay filling the table
constexpr int FLIPPED_MOST_ROWS = 72;   // whose sums share the L1 cache with it

// Computes rows [first_row, end_row) of one strip. `first_row` is a multiple of P::ROWS.
template <class P>
__attribute__((noinline)) void flipped_strip(const Matrix& m, const uint8_t* prepared, size_t turn_bytes, int first_row,
                                             int end_row, int strip, float* out, size_t stride) {
  constexpr int N = STRIP / LANES, PANELS = STRIP / PANEL;
  static_assert(P::VARIANT_STEP * 8 == N * sizeof(Words));
  int rows = end_row - first_row;
  const typename P::Group* tiles[FLIPPED_MOST_ROWS / P::ROWS];
  for (int top = 0; top < rows; top += P::ROWS) tiles[top / P::ROWS] = prepared_row<P>(m, prepared, turn_bytes, first_row + top);
  Floats sums[FLIPPED_MOST_ROWS][N];
  __builtin_memset(sums, 0, rows * sizeof sums[0]);
  Weights w = weights_of<P>(m, strip, strips_of(m));
  PanelScales<P> panel_scales(m, strip);

  for (int g = 0; g < m.groups; g++, w.data += P::LINES * LINE) {
    Words table[P::QUADS][4][N];
    UNROLL for (int quad = 0; quad < P::QUADS; quad++) {
      if (quad * P::LINES % 8 == 0) w.fetch<1, N>(quad * P::LINES / 8);  // to L2, which leaves L1 to the table
      UNROLL for (int n = 0; n < N; n++) {
        Words bytes = P::bytes(w, quad, n);
        UNROLL for (unsigned way = 0; way < 4; way++) table[quad][way][n] = bytes ^ (P::UNFLIPPED ^ way % 2 * 0xff00 ^ way / 2 * 0xff000000);
      }
    }
    Floats scales[N];
    panel_scales.template find<PANELS>(g, w);
    UNROLL for (int n = 0; n < N; n++) scales[n] = w.number<P::SCALE>(w.scales, 0, n);

    for (int top = 0; top < rows; top += P::ROWS) {
      auto* x = tiles[top / P::ROWS] + g * P::ROWS;
      _Pragma("GCC unroll 1") for (int r = top, end = smaller(rows, top + P::ROWS); r < end; r++, x++) {
        __builtin_prefetch(x[P::ROWS].x), __builtin_prefetch(x[P::ROWS].variants);
        Ints totals[N];
        UNROLL for (int n = 0; n < N; n++) totals[n] = splat(x->start);
        UNROLL for (int quad = 0; quad < P::QUADS; quad++) {
          size_t variant = x->variants[quad];
          Ints own = splat(load<int32_t>(x->x + 4 * quad));
          UNROLL for (int n = 0; n < N; n++) {
            asm("" : "+r"(variant));  // keeps the scaling in the address, where it takes no port
            totals[n] = opaque(P::add_quad(totals[n], own, load<Words>(reinterpret_cast<uint64_t*>(&table[quad][0][n]) + variant)));
          }
        }
        UNROLL for (int n = 0; n < N; n++) sums[r][n] = fma(P::finish(totals[n]), scales[n] * x->scale, sums[r][n]);
      }
    }
  }
  for (int r = 0; r < rows; r++)
    UNROLL for (int n = 0; n < N; n++) write_sum(m, strip, strips_of(m), n, sums[r][n], out + (first_row + r) * stride);
}

template <class P>
void multiply_flipped(const Matrix& m, const uint8_t* prepared, size_t turn_bytes, int rows, int strip, float* out, size_t stride) {
  int parts = (rows + FLIPPED_MOST_ROWS - 1) / FLIPPED_MOST_ROWS, each = (rows + parts * P::ROWS - 1) / (parts * P::ROWS) * P::ROWS;
  for (int row = 0; row < rows; row += each) flipped_strip<P>(m, prepared, turn_bytes, row, smaller(rows, row + each), strip, out, stride);
}

}  // namespace
}  // namespace shardline
