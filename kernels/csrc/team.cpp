#include "team.h"

namespace shardline {

Team::Team(int threads, bool spin) { resize(threads, spin); }

Team::~Team() { dismiss(); }

void Team::resize(int threads, bool spin) {
  std::lock_guard lock(running_);
  dismiss();
  spin_ = spin;
  for (int i = 1; i < threads; i++) workers_.emplace_back([this, seen = runs_.value()] { serve(seen); });
}

void Team::dismiss() {
  stopping_ = true;
  runs_.increment();
  runs_.wake();
  for (auto& worker : workers_) worker.join();
  workers_.clear();
  stopping_ = false;
}

void Team::run(const std::vector<Stage>& stages, double* seconds) {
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

void Team::parallel_for(int tasks, std::function<void(int)> run) {
  this->run({{"", [=] { return tasks; }, std::move(run)}});
}

void Team::serve(uint32_t seen) {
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

void Team::work() {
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

}  // namespace shardline
