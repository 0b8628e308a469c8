// The matmul loops, out = x @ weight.T, which every format shares. formats.h gives the layout and summation order.
//
// Rows of x are taken a tile at a time, and prepared as [tile, group, row in tile], so a tile reads one stream.
// Few rows make wide tiles, which read several panels at once for bandwidth. Many rows make tall tiles, which reuse
// each weight that they load. flipped.h, amx.cpp and i8mm.cpp have other loops for some formats on some processors.
//
// Strip s is the s-th panel of each quarter of the matrix. A run of strips is then four long streams through memory,
// which a core reads much faster than one stream or many short ones.
//
// A stack's parts each prepare the activations in their own way, and take turns every TILE_ROWS rows. A run of its
// strips stands for the same share of each part's.
#pragma once

#include "flipped.h"
#include "operands.h"

namespace shardline {
namespace {

template <class Body>
INLINE auto with_format(Format format, Body body) {
  switch (format) {
    case Format::f32: return body(Float32());
    case Format::f16: return body(Float16());
    case Format::bf16: return body(BFloat16());
    case Format::int8: return body(Int8());
    case Format::any_int4: return body(Affine<ByteDots<4, 1>>());
    case Format::any_int4_halves: return body(Affine<ByteDots<4, 2>>());
    case Format::any_int5: return body(Affine<ByteDots<5, 1>>());
    case Format::any_int6: return body(Affine<ByteDots<6, 2>>());
    case Format::any_int8: return body(Affine<WideDots<8>>());
    case Format::k2: return body(InUnits<ByteDots<2, 2>, true>());
    case Format::k3: return body(InUnits<ByteDots<3, 2>, false>());
    case Format::k4: return body(InUnits<ByteDots<4, 1>, true>());
    case Format::k5: return body(InUnits<ByteDots<5, 1>, true>());
    case Format::k6: return body(InUnits<ByteDots<6, 2>, false>());
    case Format::levels: return body(Levels());
    case Format::k_levels: return body(InUnits<WideDots<4>, false>());
    case Format::mxfp4: return body(MxFp4());
    case Format::nvfp4: return body(InUnits<ByteDots<4, 2, 16>, false, Item::fp8>());
    case Format::fp8: return body(Float8());
    default: return body(Int4());
  }
}

size_t prepared_bytes(const Matrix& m) {
  if (m.format != Format::stack) return with_format(m.format, [&]<class P>(P) { return m.groups * sizeof(typename P::Group); });
  size_t bytes = 0;
  for (int i = 0; i < m.part_count; i++) bytes += prepared_bytes(m.parts[i]);
  return bytes;
}

// Returns which activation goes with a column as it is held, or -1 for padding.
INLINE int source(const Matrix& m, int held) {
  return m.sources ? m.sources[held] : held >= m.lead && held - m.lead < m.columns ? held - m.lead : -1;
}

void prepare(const Matrix& m, const float* x, int row, uint8_t* prepared) {
  if (m.format == Format::stack) {
    prepared += (row - row % TILE_ROWS) * prepared_bytes(m);
    for (int i = 0; i < m.part_count; prepared += TILE_ROWS * prepared_bytes(m.parts[i++]))
      prepare(m.parts[i], x, row % TILE_ROWS, prepared);
    return;
  }
  with_format(m.format, [&]<class P>(P) {
    auto* out = reinterpret_cast<typename P::Group*>(prepared) + size_t(row - row % P::ROWS) * m.groups + row % P::ROWS;
    for (int g = 0; g < m.groups; g++, out += P::ROWS) {
      int first = g * GROUP - m.lead;
      bool in_place = !m.sources && first >= 0 && first + GROUP <= m.columns;
      float gathered[GROUP];
      for (int k = 0; !in_place && k < GROUP; k++) {
        int column = source(m, g * GROUP + k);
        gathered[k] = column < 0 ? 0 : x[column];
      }
      P::prepare(in_place ? x + first : gathered, *out);
    }
  });
}

// Computes R rows by PANELS panels of the output. `stride` is the floats between rows of `out`.
template <class P, int R, int PANELS>
__attribute__((noinline)) void tile(const Matrix& m, const typename P::Group* x, int panel, int panel_step, float* out,
                                    size_t stride) {
  constexpr int N = PANELS * PER_PANEL, GROUP_BYTES = P::LINES * LINE;
  Weights w = weights_of<P>(m, panel, panel_step);
  int groups = m.groups;
  Floats sums[R][N] = {};
  if constexpr (P::SCALING == EXPANDED) {
    Factors factors[PANELS][CHUNK_PARTS];
    for (int first = 0; first < groups; first += CHUNK_GROUPS) {
      int count = smaller(CHUNK_GROUPS, groups - first);
      for (int p = 0; p < PANELS; p++) expand(m, P::BITS, panel + p * panel_step, first * P::PARTS, count * P::PARTS, factors[p]);
      _Pragma("GCC unroll 1") for (int g = 0; g < count; g++, w.data += GROUP_BYTES, x += P::ROWS) {
        w.factors = &factors[0][g * P::PARTS];
        P::add(sums, w, x);
      }
    }
  } else if constexpr (P::SCALING == IN_UNITS) {
    constexpr int STEP_BYTES = P::PARTS * PANEL;
    Factors units[PANELS];
    size_t panel_scales = size_t(m.scales.count) * PANEL;
    w.factors = units, w.steps = m.scales.data + panel * panel_scales;
    if (P::MINIMUMS) w.low_steps = m.minimums.data + panel * panel_scales;
    for (int g = 0, end = UNIT_GROUPS - m.scale_units.phase / P::PARTS; g < groups; end += UNIT_GROUPS) {
      UNROLL for (int p = 0; p < PANELS; p++) {
        units[p] = units_of<P::UNIT>(m, panel + p * panel_step, g * P::PARTS, P::MINIMUMS);
        UNROLL for (int at = 2 * UNIT_GROUPS * STEP_BYTES; at < 3 * UNIT_GROUPS * STEP_BYTES; at += LINE) {
          __builtin_prefetch(w.steps + p * w.panel_scales + at);
          if (P::MINIMUMS) __builtin_prefetch(w.low_steps + p * w.panel_scales + at);
        }
      }
      _Pragma("GCC unroll 1") for (int last = smaller(end, groups); g < last; g++, w.data += GROUP_BYTES, x += P::ROWS) {
        P::add(sums, w, x);
        w.steps += STEP_BYTES;
        if (P::MINIMUMS) w.low_steps += STEP_BYTES;
      }
    }
  } else if constexpr (P::SCALING == IN_PLACE) {
    PanelScales<P> scales(m, panel);
    for (int g = 0; g < groups; g++, w.data += GROUP_BYTES, x += P::ROWS) {
      scales.template find<PANELS>(g, w);
      P::add(sums, w, x);
    }
  } else {
    for (int g = 0; g < groups; g++, w.data += GROUP_BYTES, x += P::ROWS) P::add(sums, w, x);
  }
  UNROLL for (int n = 0; n < N; n++) UNROLL for (int r = 0; r < R; r++) write_sum(m, panel, panel_step, n, sums[r][n], out + r * stride);
}

// Computes R rows by a whole strip, when there are registers only for PANELS panels of them. Sets of so many panels take
// turns at each group, and their sums wait in memory, so the strip is still read as four streams.
template <class P, int R, int PANELS>
__attribute__((noinline)) void tile_in_turns(const Matrix& m, const typename P::Group* x, int strip, float* out, size_t stride) {
  constexpr int N = PANELS * PER_PANEL, SETS = STRIP / PANEL / PANELS;
  int groups = m.groups, strips = strips_of(m);
  Weights first = weights_of<P>(m, strip, strips);
  Floats sums[SETS][R][N] = {};
  for (int g = 0; g < groups; g++, first.data += P::LINES * LINE, x += P::ROWS) {
    if constexpr (P::SCALING == IN_PLACE) PanelScales<P>(m, strip).template find<STRIP / PANEL>(g, first);
    Weights w = first;
    _Pragma("GCC unroll 1") for (int set = 0; set < SETS; set++, w.data += PANELS * w.panel_bytes) {
      asm volatile("" : "+r"(x));  // or GCC would load all of the group's activations before the loop, and spill them
      if constexpr (P::SCALING == IN_PLACE) {
        P::add(sums[set], w, x);
        w.scales += PANELS * w.panel_scales * bytes_of(P::SCALE);
      } else {
        Floats own[R][N];
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int n = 0; n < N; n++) own[r][n] = sums[set][r][n];
        P::add(own, w, x);
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int n = 0; n < N; n++) sums[set][r][n] = own[r][n];
      }
    }
  }
  _Pragma("GCC unroll 1") for (int r = 0; r < R; r++)
    _Pragma("GCC unroll 1") for (int n = 0; n < SETS * N; n++) write_sum(m, strip, strips, n, sums[n / N][r][n % N], out + r * stride);
}

// Multiplies by a matrix that is not a stack. `turn_bytes` lie between one TILE_ROWS of prepared rows and the next.
void multiply_part(const Matrix& m, const uint8_t* prepared, size_t turn_bytes, int rows, int first_strip, int end_strip,
                   float* out, size_t stride) {
  with_format(m.format, [&]<class P>(P) {
    int whole = rows - rows % P::ROWS, strips = strips_of(m);
    auto x = [&](int row) { return prepared_row<P>(m, prepared, turn_bytes, row); };
    auto sweep = [&]<int R>(Count<R>, int strip, int first_row, int end_row) {
      constexpr int PANELS = panels_for(R, P::SUMS);
      for (int quarter = 0; quarter < STRIP / PANEL; quarter += PANELS)
        for (int row = first_row; row < end_row; row += R)
          tile<P, R, PANELS>(m, x(row), quarter * strips + strip, strips, out + row * stride, stride);
    };
    // A short tile that is the first to read a strip waits on memory. Only on AVX2 have turns been seen to help it.
    auto short_tile = [&]<int R>(Count<R> count, int strip, int row) {
      constexpr bool TURNS = LANES == 8 && R > 1 && (P::SCALING == UNSCALED ? R < 5 : P::SCALING == IN_PLACE && R < 6);
      if constexpr (TURNS)
        tile_in_turns<P, R, panels_for(R, GroupSums::SUMS)>(m, x(row), strip, out + row * stride, stride);
      else
        sweep(count, strip, row, row + R);
    };
    for (int strip = first_strip; strip < end_strip; strip++) {
      if constexpr (LANES == 16 && requires { P::VARIANT_STEP, P::SCALE; }) {
        if (rows >= FLIPPED_LEAST_ROWS) {
          multiply_flipped<P>(m, prepared, turn_bytes, rows, strip, out, stride);
          continue;
        }
      }
      int lead = LANES == 8 && P::ROWS < 6 && P::SCALING == IN_PLACE && whole && rows <= TILE_ROWS ? P::ROWS : 0;
      if (lead) short_tile(Count<P::ROWS>(), strip, 0);
      sweep(Count<P::ROWS>(), strip, lead, whole);
      with_count<P::ROWS - 1>(rows - whole, [&](auto rest) { short_tile(rest, strip, whole); });
    }
  });
}

void multiply(const Matrix& m, const uint8_t* prepared, int rows, int first_strip, int end_strip, float* out) {
  size_t turn_bytes = TILE_ROWS * prepared_bytes(m);
  if (m.format != Format::stack) return multiply_part(m, prepared, turn_bytes, rows, first_strip, end_strip, out, m.rows);
  for (const Matrix* part = m.parts; part < m.parts + m.part_count; part++) {
    auto own = [&](int64_t strip) { return int(strip * strips_of(*part) / strips_of(m)); };
    multiply_part(*part, prepared, turn_bytes, rows, own(first_strip), own(end_strip), out, m.rows);
    prepared += TILE_ROWS * prepared_bytes(*part);
    out += part->rows;
  }
}

void read_row(const Matrix& m, int row, float* out) {
  with_format(m.format, [&]<class P>(P) {
    constexpr int WIDTH = GROUP / P::PARTS;
    const uint8_t* panel = m.data + size_t(row / PANEL) * m.groups * P::LINES * LINE;
    for (int part = 0; part < m.groups * P::PARTS; part++) {
      RowFactors factors(m, P::BITS, row, part);
      for (int held = part * WIDTH; held < (part + 1) * WIDTH; held++) {
        float value = P::element(panel + held / GROUP * P::LINES * LINE, row % PANEL, held % GROUP);
        if (m.has_levels) value = m.levels[int(value) + 8];
        if (int column = source(m, held); column >= 0) out[column] = P::SCALING != UNSCALED ? factors.weight(value) : value;
      }
    }
  });
}

}  // namespace
}  // namespace shardline
