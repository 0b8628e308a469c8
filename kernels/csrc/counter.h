// A counter that threads or processes can wait on: first by spinning, then asleep in the kernel.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>

namespace shardline {

using Clock = std::chrono::steady_clock;

// Zeroed memory is a valid Counter, so it can live in a shared mapping. It may wrap around.
class alignas(64) Counter {
 public:
  uint32_t value() const { return value_.load(); }
  bool reached(uint32_t target) const { return int32_t(value() - target) >= 0; }

  // Returns the new value. Sleepers do not see it until `wake`.
  uint32_t increment() { return ++value_; }
  void wake() {
    if (sleepers_.load()) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Waits for `target`, for at most `limit` after the spin if there is one. Returns whether it was reached.
  bool wait(uint32_t target, bool spin, const timespec* limit = nullptr) {
    if (spin && spin_until(target)) return true;
    sleepers_++;
    for (uint32_t seen; seen = value(), int32_t(seen - target) < 0;)
      if (syscall(SYS_futex, &value_, FUTEX_WAIT, seen, limit, nullptr, 0) && errno == ETIMEDOUT) break;
    sleepers_--;
    return reached(target);
  }

 private:
  // Long enough to bridge the gaps inside a step. It yields as it goes, because the router shares these cores.
  static constexpr std::chrono::microseconds SPIN{300};

  bool spin_until(uint32_t target) const {
    for (auto end = Clock::time_point::max(); ; sched_yield()) {
      for (int i = 0; i < 256; i++) {
        if (reached(target)) return true;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
      }
      auto now = Clock::now();
      if (now > end) return false;
      end = std::min(end, now + SPIN);
    }
  }

  std::atomic<uint32_t> value_{0}, sleepers_{0};
};

}  // namespace shardline
