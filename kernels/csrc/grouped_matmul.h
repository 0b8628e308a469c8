// Matmuls in which each row takes one of several matrices: a token's experts, or its sequence's adapter.
//
// Rows are sorted by matrix, so each matrix is read once however many rows take it. A row's result is that of the
// plain matmul, bit for bit.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels.h"

namespace shardline {

struct alignas(64) CacheLine {
  uint8_t bytes[64];
};

inline int ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }

// Returns how many rows of a matmul one task takes: as many as stay in the L2 cache, shared out evenly.
inline int band_rows(int rows, size_t row_bytes) {
  constexpr size_t BAND_BYTES = 256 << 10;
  int tiles = std::max(1, ceil_div(rows, TILE_ROWS));
  int most = std::max<int>(2, BAND_BYTES / TILE_ROWS / std::max<size_t>(row_bytes, 1));
  return TILE_ROWS * ceil_div(tiles, ceil_div(tiles, most));
}

// Cuts a matmul's strips into tasks: long runs first, for bandwidth, and short ones last, to end together.
inline std::vector<int> strip_edges(int strips, int threads) {
  std::vector<int> edges{0};
  while (edges.back() < strips) edges.push_back(edges.back() + ceil_div(2 * (strips - edges.back()), 3 * threads));
  return edges;
}

class GroupedMatmul {
 public:
  explicit GroupedMatmul(const Kernels& kernels) : kernels_(kernels) {}

  // Returns the number of `multiply`'s tasks, which must be known before the rows have been routed.
  static int tasks(int threads) { return 6 * threads; }

  // Row i takes matrices[keys[i]]. Both must last until the results have been read.
  void plan(const std::vector<Matrix>& matrices, std::span<const int> keys, int threads) {
    matrices_ = &matrices, keys_ = keys;
    groups_.assign(matrices.size(), {});
    places_.resize(keys.size());
    for (size_t row = 0; row < keys.size(); row++) places_[row] = groups_[keys[row]].rows++;

    bands_.clear();
    size_t lines = 0, floats = 0;
    int strips = 0;
    for (int key = 0; key < int(matrices.size()); key++) {
      const Matrix& m = matrices[key];
      int rows = groups_[key].rows;
      if (!rows || !m.rows) continue;
      size_t row_bytes = kernels_.prepared_bytes(m);
      groups_[key] = {rows, row_bytes, lines, floats};
      lines += ceil_div(ceil_div(rows, TILE_ROWS) * TILE_ROWS * row_bytes, sizeof(CacheLine));
      floats += size_t(rows) * m.rows;
      for (int row = 0, band = band_rows(rows, row_bytes); row < rows; row += band) {
        bands_.push_back({key, row, std::min(band, rows - row), strips, ceil_div(m.rows, STRIP)});
        strips += bands_.back().strips;
      }
    }
    prepared_.resize(std::max(prepared_.size(), lines + 1));
    results_.resize(std::max(results_.size(), floats));
    edges_ = strip_edges(strips, threads);
    edges_.resize(tasks(threads) + 1, strips);
    edges_.back() = strips;
  }

  // Call `put` for every row, then `multiply` for every task, then `result`. Each may run on many threads at once.
  void put(int row, const float* x) {
    if (matrix(row).rows) kernels_.prepare(matrix(row), x, places_[row], prepared_[groups_[keys_[row]].prepared].bytes);
  }

  void multiply(int task) {
    int first = edges_[task], end = edges_[task + 1];
    auto band = std::partition_point(bands_.begin(), bands_.end(), [=](auto& b) { return b.first + b.strips <= first; });
    for (; first < end && band != bands_.end() && band->first < end; band++) {
      const Matrix& m = (*matrices_)[band->key];
      const Group& group = groups_[band->key];
      kernels_.multiply(m, prepared_[group.prepared].bytes + band->row * group.row_bytes, band->rows,
                        std::max(first - band->first, 0), std::min(end - band->first, band->strips),
                        &results_[group.result + size_t(band->row) * m.rows]);
    }
  }

  float* result(int row) { return results_.data() + groups_[keys_[row]].result + size_t(places_[row]) * matrix(row).rows; }

  const Matrix& matrix(int row) const { return (*matrices_)[keys_[row]]; }

 private:
  struct Group {
    int rows;
    size_t row_bytes, prepared, result;
  };
  struct Band {
    int key, row, rows;
    int first, strips;  // among all bands' strips
  };

  const Kernels& kernels_;
  const std::vector<Matrix>* matrices_ = nullptr;
  std::span<const int> keys_;
  std::vector<int> places_;  // of each row in its group
  std::vector<Group> groups_;
  std::vector<Band> bands_;
  std::vector<int> edges_;
  std::vector<CacheLine> prepared_;
  std::vector<float> results_;
};

}  // namespace shardline
