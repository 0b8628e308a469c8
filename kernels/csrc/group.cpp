#include "group.h"

#include <algorithm>
#include <numeric>
#include <string>

namespace shardline {

size_t Group::bytes(int size) { return (size + 1) * sizeof(Counter) + 2 * size * SLOT * sizeof(float); }

Group::Group(uint8_t* memory, int rank, int size, double timeout_seconds, bool spin)
    : rank(rank),
      size(size),
      spin(spin),
      aborted_(reinterpret_cast<Counter*>(memory)),
      arrivals_(aborted_ + 1),
      slots_(reinterpret_cast<float*>(arrivals_ + size)),
      timeout_(timeout_seconds) {}

void Group::abort() { aborted_->increment(); }

void Group::exchange(const float* x, size_t count) {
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

void Group::all_reduce(float* x, size_t count) {
  for (size_t first = 0; first < count; first += SLOT) {
    size_t n = std::min(SLOT, count - first);
    float* sum = x + first;
    exchange(sum, n);
    for (int peer = 1; peer < size; peer++) std::transform(slot(peer), slot(peer) + n, peer == 1 ? slot(0) : sum, sum, std::plus());
  }
}

void Group::gather(const float* x, int rows, const std::vector<int>& widths, float* out) {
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

}  // namespace shardline
