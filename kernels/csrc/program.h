// A recorded forward pass. Each op appends stages over fixed buffers; `run` replays them for one batch.
// How an op is cut into tasks depends on the batch and the threads, and never changes a result.
#pragma once

#include <map>
#include <span>
#include <string>

#include "group.h"
#include "kernels.h"
#include "team.h"

namespace shardline {

// As `Batch` in ops.py.
struct Batch {
  std::span<const int32_t> tokens, positions, starts, tables, logit_rows;
  int table_width;
};

// Activations: float32 [capacity, width], of which a batch uses one row for each token or for each logit row.
struct Rows {
  float* data;
  int capacity, width;
  bool selected;
  float* operator[](int row) const { return data + size_t(row) * width; }
};

class Program {
 public:
  Program(const Kernels& kernels, Team& team) : kernels_(kernels), team_(team) {}

  void embed(const Matrix& table, int first_token, Rows out);
  void add_norm(const Rows* x, Rows residual, const float* weight, float eps, Rows out);
  void linear(Rows x, const Matrix& matrix, Rows out);
  void store_kv(Rows qkv, const float* rope, int positions, const Cache& cache, Rows q);
  void attention(Rows q, const Cache& cache, float scale, Rows out);
  void gated_silu(Rows gate_up, Rows out);
  void select(Rows x, Rows out);
  void all_reduce(Group& group, Rows x);
  void gather(Group& group, Rows x, std::vector<int> widths, Rows out);
  void call(const char* op, Rows x, std::function<void(int rows)> body);  // on one thread, with the rows that x has

  void run(const Batch& batch);

  // Returns the seconds spent in each op since the last call, and turns the timing on or off.
  std::map<std::string, double> profile(bool on);

 private:
  // Tokens [row, row + tokens) of one sequence. With a `first_partial`, its spans are shared between tasks.
  struct Run {
    int sequence, row, tokens, spans;
    int first_partial;
  };
  struct Piece {
    int run, first_span, end_span;
  };

  int count(const Rows& x) const { return x.selected ? batch_.logit_rows.size() : batch_.tokens.size(); }
  void use(std::initializer_list<Rows> buffers);
  void each_row(const char* op, Rows x, std::function<void(int row)> body);
  void check(const Batch& batch) const;
  void plan_attention();

  const Kernels& kernels_;
  Team& team_;
  std::vector<Stage> stages_;
  std::vector<double> seconds_;
  Batch batch_{};

  // What a batch must stay within.
  int max_tokens_ = INT_MAX, max_logit_rows_ = INT_MAX, max_positions_ = INT_MAX, max_blocks_ = INT_MAX;

  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::vector<Line> prepared_;  // the activations of the product that is running

  int threads_ = 0;
  std::map<int, std::vector<int>> edges_;  // for that many threads, where a product of so many strips is cut

  int heads_ = 0, kv_heads_ = 0;  // the most that any attention op has
  int heads_per_kv_ = 1;
  std::vector<Run> runs_;
  std::vector<Piece> pieces_;
  std::vector<int> split_runs_;
  std::vector<Partial> partials_;
};

}  // namespace shardline
