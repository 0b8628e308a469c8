// Collectives between the ranks of one host, through a shared mapping.
//
// Data moves in rounds. Each rank writes its slot, raises its counter, waits for the others' and reads their slots.
// Rounds alternate between two sets of slots: a rank can be at most one round ahead, so it never overwrites a slot
// that is being read.
#pragma once

#include <stdexcept>
#include <vector>

#include "counter.h"

namespace shardline {

struct PeerLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Group {
 public:
  static size_t bytes(int size);

  // `memory` is bytes(size) long, zeroed before any rank joins.
  Group(uint8_t* memory, int rank, int size, double timeout_seconds, bool spin);

  // Every rank ends with ((x0 + x1) + x2) + ...
  void all_reduce(float* x, size_t count);

  // Rank r's x is [rows, widths[r]]. Rank 0 gets them side by side in `out`.
  void gather(const float* x, int rows, const std::vector<int>& widths, float* out);

  // Makes every wait, now or later and on any rank, throw PeerLost.
  void abort();

  uint32_t rounds() const { return arrivals_[rank].value(); }

  const int rank, size;
  bool spin;

 private:
  static constexpr size_t SLOT = 32768;  // floats; small enough to stay in the cache

  void exchange(const float* x, size_t count);
  float* slot(int owner) const { return slots_ + (round_ % 2 * size + owner) * SLOT; }

  Counter *aborted_, *arrivals_;
  float* slots_;
  uint32_t round_ = 0;
  std::chrono::duration<double> timeout_;
};

}  // namespace shardline
