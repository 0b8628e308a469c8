// out = x times a packed matrix's transpose: the loops that every format in products.h shares.
//
// Rows of x are taken a tile at a time, and prepared as [tile, group, row in tile], so a tile reads one stream.
// Few rows make wide tiles, which read several panels at once for bandwidth. Many rows make tall tiles, which reuse
// each weight that they load.
//
// Strip s is the s-th panel of each quarter of the matrix. A run of strips is then four long streams through memory,
// which a core reads much faster than one stream or many short ones.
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
__attribute__((noinline)) void tile(const Matrix& m, const typename P::Group* x, int panel, int panel_step, float* out) {
  constexpr int N = PANELS * PER_PANEL, GROUP_BYTES = P::LINES * LINE;
  size_t panel_bytes = size_t(m.groups) * GROUP_BYTES, panel_scales = size_t(m.scale_groups) * PANEL;
  Weights w{m.data + panel * panel_bytes, panel_step * panel_bytes, nullptr, panel_step * panel_scales};
  const uint16_t* scales = m.scales + panel * panel_scales;
  int groups = m.groups, phase = m.scale_phase, shift = m.scale_shift;
  Floats sums[R][N] = {};
  for (int g = 0; g < groups; g++, w.data += GROUP_BYTES, x += P::ROWS) {
    w.scales = scales + ((g + phase) >> shift) * PANEL;
    if (P::SCALED) UNROLL for (int p = 0; p < PANELS; p++) __builtin_prefetch(w.scales + p * w.panel_scales + 8 * PANEL);
    P::add(sums, w, x);
  }
  UNROLL for (int n = 0; n < N; n++) {
    int column = (panel + n / PER_PANEL * panel_step) * PANEL + n % PER_PANEL * LANES;
    Floats bias = m.bias ? load(m.bias + column) : Floats{};
    UNROLL for (int r = 0; r < R; r++) store_some(out + size_t(r) * m.rows + column, sums[r][n] + bias, m.rows - column);
  }
}

void multiply(const Matrix& m, const uint8_t* prepared, int rows, int first_strip, int end_strip, float* out) {
  with_format(m.format, [&]<class P>(P) {
    static_assert(TILE_ROWS % P::ROWS == 0);
    auto* x = reinterpret_cast<const typename P::Group*>(prepared);
    int whole = rows - rows % P::ROWS, strips = (m.rows + STRIP - 1) / STRIP;
    auto sweep = [&]<int R>(Count<R>, int strip, int first_row, int end_row) {
      constexpr int PANELS = panels_for(R, P::SUMS);
      for (int quarter = 0; quarter < STRIP / PANEL; quarter += PANELS)
        for (int row = first_row; row < end_row; row += R)
          tile<P, R, PANELS>(m, x + size_t(row) * m.groups, quarter * strips + strip, strips, out + size_t(row) * m.rows);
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
      if (!P::SCALED) continue;
      size_t scale = panel * m.scale_groups + ((g + m.scale_phase) >> m.scale_shift);
      out[column] *= widen(Halves{m.scales[scale * PANEL + row % PANEL]})[0];
    }
  });
}

}  // namespace
}  // namespace shardline
