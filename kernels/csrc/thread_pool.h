// A rank's thread pool, which runs a list of stages. A stage starts when every task of the one before has ended.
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

// One step of an op, cut into tasks that may run in parallel.
struct Stage {
  const char* op;
  std::function<int()> tasks;  // asked at the start of each run
  std::function<void(int task)> run;
};

class ThreadPool {
 public:
  ThreadPool(int threads, bool spin) { resize(threads, spin); }
  ~ThreadPool() { stop_workers(); }

  int threads() const { return workers_.size() + 1; }
  void resize(int threads, bool spin) {
    std::lock_guard lock(running_);
    stop_workers();
    spin_ = spin;
    for (int i = 1; i < threads; i++) workers_.emplace_back([this, seen = runs_.value()] { worker_loop(seen); });
  }

  // Runs the stages with the caller as one of the threads. The first exception skips what is left, and is rethrown.
  // If `seconds` is given, each stage's wall time is added to its element.
  void run(const std::vector<Stage>& stages, double* seconds = nullptr) {
    std::lock_guard lock(running_);
    stages_ = &stages;
    starts_.assign(1, finished_.value());
    for (auto& stage : stages) starts_.push_back(starts_.back() + stage.tasks());
    auto previous = Clock::now();
    ends_.assign(seconds ? stages.size() : 0, previous);
    failed_ = false;

    open_ = true;
    if (starts_.back() - starts_.front() > 1) {
      runs_.increment();
      runs_.wake();
    }
    work();
    finished_.wait(starts_.back(), spin_);
    open_ = false;
    for (uint32_t left; left = left_.value(), left != entered_.value();) left_.wait(left + 1, spin_);

    for (size_t s = 0; s < ends_.size(); s++) {
      if (ends_[s] <= previous) continue;
      seconds[s] += std::chrono::duration<double>(ends_[s] - previous).count();
      previous = ends_[s];
    }
    if (failed_) std::rethrow_exception(error_);
  }

  void parallel_for(int tasks, std::function<void(int)> run) {
    this->run({{"", [=] { return tasks; }, std::move(run)}});
  }

 private:
  void stop_workers() {
    stopping_ = true;
    runs_.increment();
    runs_.wake();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
  }

  void worker_loop(uint32_t seen) {
    for (;;) {
      runs_.wait(seen + 1, spin_);
      seen = runs_.value();
      if (stopping_) return;
      entered_.increment();
      if (open_) work();
      left_.increment();
      left_.wake();
    }
  }

  // Claims tasks and runs them, until the run has none left.
  void work() {
    size_t s = 0;
    for (uint32_t task; (task = claimed_.load()) != starts_.back();) {
      while (int32_t(task - starts_[s + 1]) >= 0) s++;
      finished_.wait(starts_[s], spin_);
      if (!claimed_.compare_exchange_strong(task, task + 1)) continue;
      try {
        if (!failed_) (*stages_)[s].run(task - starts_[s]);
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
      if (finished_.increment() != starts_[s + 1]) continue;
      if (!ends_.empty()) ends_[s] = Clock::now();
      finished_.wake();
    }
  }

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
