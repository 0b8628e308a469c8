// Collectives between the ranks of one host, through a shared mapping.
//
// Data moves in rounds. Each rank writes its slot, raises its counter, waits for the others' and reads their slots.
// Rounds alternate between two sets of slots: a rank can be at most one round ahead, so it never overwrites a slot
// that is being read.
#pragma once

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "counter.h"

namespace shardline {

struct PeerLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Group {
 public:
  static size_t bytes(int size) { return (size + 1) * sizeof(Counter) + 2 * size * SLOT * sizeof(float); }

  // `memory` is bytes(size) long, zeroed before any rank joins.
  Group(uint8_t* memory, int rank, int size, double timeout_seconds, bool spin)
      : rank(rank),
        size(size),
        spin(spin),
        aborted_(reinterpret_cast<Counter*>(memory)),
        arrivals_(aborted_ + 1),
        slots_(reinterpret_cast<float*>(arrivals_ + size)),
        timeout_(timeout_seconds) {}

  // Sums x in rank order, so that every rank ends with ((x0 + x1) + x2) + ...
  void all_reduce(float* x, size_t count) {
    for (size_t first = 0; first < count; first += SLOT) {
      size_t n = std::min(SLOT, count - first);
      float* sum = x + first;
      exchange(sum, n);
      for (int peer = 1; peer < size; peer++) std::transform(slot(peer), slot(peer) + n, peer == 1 ? slot(0) : sum, sum, std::plus());
    }
  }

  // Rank r's x is [rows, widths[r]]. Rank 0 gets them side by side in `out`.
  void gather(const float* x, int rows, const std::vector<int>& widths, float* out) {
    size_t total = std::accumulate(widths.begin(), widths.end(), size_t(0));
    size_t longest = size_t(rows) * *std::max_element(widths.begin(), widths.end());
    for (size_t first = 0; first < longest; first += SLOT) {
      auto end = [&](int owner) { return std::clamp(size_t(rows) * widths[owner], first, first + SLOT); };
      exchange(x + first, end(rank) - first);
      if (rank != 0) continue;
      for (size_t peer = 0, offset = 0; peer < widths.size(); offset += widths[peer++]) {
        for (size_t i = first, n; i < end(peer); i += n) {
          size_t row = i / widths[peer], column = i % widths[peer];
          n = std::min(widths[peer] - column, end(peer) - i);
          std::copy_n(slot(peer) + i - first, n, out + row * total + offset + column);
        }
      }
    }
  }

  // Makes every wait, now or later and on any rank, throw PeerLost.
  void abort() { aborted_->increment(); }

  uint32_t rounds() const { return arrivals_[rank].value(); }

  const int rank, size;
  bool spin;

 private:
  static constexpr size_t SLOT = 32768;  // floats; small enough to stay in the cache

  // Runs one round: publishes x in this rank's slot, and waits until every peer has published.
  void exchange(const float* x, size_t count) {
    constexpr timespec POLL{0, 20'000'000};
    round_++;
    std::copy_n(x, count, slot(rank));
    arrivals_[rank].increment();
    arrivals_[rank].wake();
    auto start = Clock::now();
    for (int peer = 0; peer < size; peer++) {
      for (bool first = true; !arrivals_[peer].wait(round_, spin && first, &POLL); first = false) {
        if (aborted_->value()) throw PeerLost("the replica was aborted while waiting for rank " + std::to_string(peer));
        if (Clock::now() - start < timeout_) continue;
        abort();
        throw PeerLost("rank " + std::to_string(peer) + " did not reach a collective in time");
      }
    }
  }

  float* slot(int owner) const { return slots_ + (round_ % 2 * size + owner) * SLOT; }

  Counter *aborted_, *arrivals_;
  float* slots_;
  uint32_t round_ = 0;
  std::chrono::duration<double> timeout_;
};

}  // namespace shardline
