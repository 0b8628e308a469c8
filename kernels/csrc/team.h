// The threads of one rank, which run a list of stages. A stage starts when every task of the one before has ended.
//
// Threads claim tasks as they come free, and a stage waits for its tasks, never for a thread. So a thread that has
// lost its core between tasks holds nobody up.
#pragma once

#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "counter.h"

namespace shardline {

struct Stage {
  const char* op;
  std::function<int()> tasks;  // asked at the start of each run
  std::function<void(int task)> run;
};

class Team {
 public:
  Team(int threads, bool spin);
  ~Team();

  int threads() const { return workers_.size() + 1; }
  void resize(int threads, bool spin);

  // Runs the stages with the caller as one of the threads. The first exception skips what is left, and is rethrown.
  // If `seconds` is given, each stage's wall time is added to its element.
  void run(const std::vector<Stage>& stages, double* seconds = nullptr);
  void parallel_for(int tasks, std::function<void(int)> run);

 private:
  void dismiss();
  void serve(uint32_t runs_seen);
  void work();

  bool spin_ = false;
  std::vector<std::thread> workers_;
  std::mutex running_;

  // Tasks are numbered through all stages and all runs. Stage s owns [starts_[s], starts_[s + 1]).
  const std::vector<Stage>* stages_ = nullptr;
  std::vector<uint32_t> starts_;
  alignas(64) std::atomic<uint32_t> claimed_{0};
  Counter finished_, runs_;

  // Workers may read the fields above only between raising `entered_` while `open_`, and raising `left_`.
  Counter entered_, left_;
  std::atomic<bool> open_{false}, stopping_{false}, failed_{false};
  std::exception_ptr error_;
  std::vector<Clock::time_point> ends_;  // of each stage, when timed
};

}  // namespace shardline
