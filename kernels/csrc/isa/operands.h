// Finds a matmul's weights, activations and results, for the loops in matmul.h, flipped.h, amx.cpp and i8mm.cpp.
#pragma once

#include <new>

#include "integers.h"

namespace shardline {
namespace {

INLINE int strips_of(const Matrix& m) { return (m.rows + STRIP - 1) / STRIP; }

// Returns the matrix's levels as the format reads its weights, in the form that look_up takes.
template <class P>
INLINE Words level_table(const Matrix& m) {
  Words table{};
  if constexpr (requires { P::OFFSET; }) {
    UNROLL for (int i = 0; i < LANES; i++) table[i] = load<uint32_t>(m.levels + i % 4 * 4);
    table = (Words)((Octets)table + uint8_t(P::OFFSET));
  }
  return table;
}

// Returns the first group of a panel, and of those that follow it at every `panel_step`.
template <class P>
INLINE Weights weights_of(const Matrix& m, int panel, int panel_step) {
  size_t panel_bytes = size_t(m.groups) * P::LINES * LINE, panel_scales = size_t(m.scales.count) * PANEL;
  return {m.data + panel * panel_bytes, panel_step * panel_bytes, nullptr, panel_step * panel_scales, nullptr,
          m.zeros.data || m.minimums.data, level_table<P>(m)};
}

// Holds one panel's scales, for a format that reads them IN_PLACE.
template <class P>
struct PanelScales {
  static constexpr int BYTES = bytes_of(P::SCALE);
  const uint8_t* data;
  int phase, shift;

  INLINE PanelScales(const Matrix& m, size_t panel)
      : data(m.scales.data + panel * m.scales.count * PANEL * BYTES), phase(m.scales.phase), shift(m.scales.shift) {}

  // Points `w` at a group's scales, and prefetches later ones for so many panels.
  template <int PANELS>
  INLINE void find(int group, Weights& w) const {
    w.scales = data + ((group + phase) >> shift) * PANEL * BYTES;
    UNROLL for (int p = 0; p < PANELS; p++) __builtin_prefetch(w.scales + p * w.panel_scales * BYTES + 4 * LINE);
  }
};

// Returns a row's prepared activations for the first group. The later rows of its tile follow, and then the next group.
// `turn_bytes` lie between one TILE_ROWS of prepared rows and the next.
template <class P>
INLINE const typename P::Group* prepared_row(const Matrix& m, const uint8_t* prepared, size_t turn_bytes, unsigned row) {
  static_assert(TILE_ROWS % P::ROWS == 0);
  auto* turn = reinterpret_cast<const typename P::Group*>(prepared + row / TILE_ROWS * turn_bytes);
  return turn + size_t(row % TILE_ROWS - row % P::ROWS) * m.groups + row % P::ROWS;
}

// Adds the bias to vector n of a row's sums, which begin at `panel`, and stores it in that row of the output.
INLINE void write_sum(const Matrix& m, int panel, int panel_step, int n, Floats sum, float* out) {
  int column = (panel + n / PER_PANEL * panel_step) * PANEL + n % PER_PANEL * LANES;
  store_some(out + column, sum + (m.bias ? load(m.bias + column) : Floats{}), m.rows - column);
}

// Returns memory of this thread's own, which lasts until it asks again.
template <class T>
T* thread_memory(size_t count) {
  static thread_local struct Memory {
    void* data = nullptr;
    size_t count = 0;
    ~Memory() { ::operator delete(data, std::align_val_t(LINE)); }
  } memory;
  if (count > memory.count) {
    void* larger = ::operator new(count * sizeof(T), std::align_val_t(LINE));
    ::operator delete(memory.data, std::align_val_t(LINE));
    memory.data = larger, memory.count = count;
  }
  return static_cast<T*>(memory.data);
}

// Calls body(format) and returns true, if the matrix's format is one of the integer ones whose scales are IN_PLACE.
template <class Body>
INLINE bool with_scaled_format(Format format, Body body) {
  switch (format) {
    case Format::int8: return body(Int8()), true;
    case Format::int4: return body(Int4()), true;
    case Format::levels: return body(Levels()), true;
    case Format::mxfp4: return body(MxFp4()), true;
    default: return false;
  }
}

}  // namespace
}  // namespace shardline
