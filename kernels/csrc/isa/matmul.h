// out = x times a packed matrix's transpose: the loops that every format in products.h shares.
//
// Rows of x are taken a tile at a time, and prepared as [tile, group, row in tile], so a tile reads one stream.
// Few rows make wide tiles, which read several panels at once for bandwidth. Many rows make tall tiles, which reuse
// each weight that they load.
#pragma once

#include "products.h"

namespace shardline {
namespace {

size_t prepared_bytes(const Matrix& m) {
  return with_format(m.format, [&]<class P>(P) { return m.groups * sizeof(typename P::Group); });
}

void prepare(const Matrix& m, const float* x, int row, uint8_t* prepared) {
  with_format(m.format, [&]<class P>(P) {
    auto* out = reinterpret_cast<typename P::Group*>(prepared) + size_t(row - row % P::ROWS) * m.groups + row % P::ROWS;
    for (int g = 0; g < m.groups; g++, out += P::ROWS) {
      int first = g * GROUP - m.lead;
      if (first >= 0 && first + GROUP <= m.columns) {
        P::prepare(x + first, *out);
      } else {
        float padded[GROUP];
        for (int k = 0; k < GROUP; k++) padded[k] = first + k >= 0 && first + k < m.columns ? x[first + k] : 0;
        P::prepare(padded, *out);
      }
    }
  });
}

template <class P, int R, int PANELS>
__attribute__((noinline)) void tile(const Matrix& m, const typename P::Group* x, int panel, float* out) {
  constexpr int N = PANELS * PER_PANEL, GROUP_BYTES = P::LINES * LINE, AHEAD = 1024;
  size_t panel_bytes = size_t(m.groups) * GROUP_BYTES, panel_scales = size_t(m.scale_groups) * PANEL;
  const uint8_t* data = m.data + panel * panel_bytes;
  const uint16_t* scales = m.scales + panel * panel_scales;
  int groups = m.groups, phase = m.scale_phase, shift = m.scale_shift;
  Floats sums[R][N] = {};
  for (int g = 0; g < groups; g++, data += GROUP_BYTES, x += P::ROWS) {
    UNROLL for (int p = 0; p < PANELS; p++)
      UNROLL for (int line = 0; line < P::LINES; line++) __builtin_prefetch(data + p * panel_bytes + AHEAD + line * LINE);
    P::add(sums, Weights{data, panel_bytes, scales + ((g + phase) >> shift) * PANEL, panel_scales}, x);
  }
  UNROLL for (int n = 0; n < N; n++) {
    int column = panel * PANEL + n * LANES;
    Floats bias = m.bias ? load(m.bias + column) : Floats{};
    UNROLL for (int r = 0; r < R; r++) store_some(out + size_t(r) * m.rows + column, sums[r][n] + bias, m.rows - column);
  }
}

void multiply(const Matrix& m, const uint8_t* prepared, int rows, int first_strip, int end_strip, float* out) {
  with_format(m.format, [&]<class P>(P) {
    static_assert(TILE_ROWS % P::ROWS == 0);
    auto* x = reinterpret_cast<const typename P::Group*>(prepared);
    int whole = rows - rows % P::ROWS;
    auto sweep = [&]<int R>(Count<R>, int strip, int first_row, int end_row) {
      constexpr int PANELS = panels_for(R, P::SUMS);
      for (int panel = strip * STRIP / PANEL; panel < (strip + 1) * STRIP / PANEL; panel += PANELS)
        for (int row = first_row; row < end_row; row += R)
          tile<P, R, PANELS>(m, x + size_t(row) * m.groups, panel, out + size_t(row) * m.rows);
    };
    for (int strip = first_strip; strip < end_strip; strip++) {
      sweep(Count<P::ROWS>(), strip, 0, whole);
      with_count<P::ROWS - 1>(rows - whole, [&](auto rest) { sweep(rest, strip, whole, rows); });
    }
  });
}

void read_row(const Matrix& m, int row, float* out) {
  with_format(m.format, [&]<class P>(P) {
    size_t panel = row / PANEL;
    for (int column = 0; column < m.columns; column++) {
      int g = (column + m.lead) / GROUP;
      out[column] = P::element(m.data + (panel * m.groups + g) * P::LINES * LINE, row % PANEL, (column + m.lead) % GROUP);
      if (!m.scales) continue;
      size_t scale = panel * m.scale_groups + ((g + m.scale_phase) >> m.scale_shift);
      out[column] *= widen(Halves{m.scales[scale * PANEL + row % PANEL]})[0];
    }
  });
}

}  // namespace
}  // namespace shardline
