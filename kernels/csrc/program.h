// A recorded forward pass. Each op appends stages over fixed buffers; `run` replays them for one batch.
// How an op is cut into tasks depends on the batch and the threads, and never changes a result.
#pragma once

#include <deque>
#include <map>
#include <span>
#include <string>
#include <tuple>

#include "group.h"
#include "grouped_matmul.h"
#include "kernels.h"
#include "thread_pool.h"

namespace shardline {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr int TABLES = 2;  // the columns of `table_rows`

// This mirrors `Batch` in ops.py.
struct Batch {
  std::span<const int32_t> tokens, positions, starts, tables, logit_rows, adapters, rotations;
  std::span<const int32_t> window_tables;  // empty if `tables` serves every layer
  std::span<const int32_t> state_sources, state_targets, rope_positions, horizons, image_rows, table_rows;  // empty if not given
  std::span<const float> image_embeddings;
  int table_width, image_width;

  int source(size_t sequence) const { return state_sources.empty() ? NO_STATE : state_sources[sequence]; }
  int target(size_t row) const { return state_targets.empty() ? NO_STATE : state_targets[row]; }

  const int32_t* table(size_t sequence, bool windowed) const {
    return (windowed && !window_tables.empty() ? window_tables : tables).data() + sequence * table_width;
  }
};

// Activations: float32 [capacity, width], of which a batch uses one row for each token or for each logit row.
struct Rows {
  float* data;
  int capacity, width;
  bool selected;
  float* operator[](int row) const { return data + size_t(row) * width; }
};

// The RoPE tables, [tables, positions, rotary_dim], and the weights of the heads' norms, if they have any.
struct Rotary {
  const float* angles;
  int tables, positions, rotary_dim;
  const float *query_norm, *key_norm;
  float eps;
  bool value_norm, interleaved;
  std::vector<int> axes;  // for M-RoPE, the column of `rope_positions` that each pair takes
};

// An activation's name and its parameters, as `ActAndMul` takes them.
struct Activation {
  std::string name;
  bool gated;
  float alpha, limit;
  int inputs(int outputs) const { return gated ? 2 * outputs : outputs; }
};

// One recurrent op's cache: float32 [slots, width].
struct State {
  float* data;
  int slots;
  size_t width;
  float* operator[](int slot) const { return data + slot * width; }
};

struct Convolution {
  const float *weights, *bias;  // [taps, channels], and [channels] or null
  int taps;
  bool silu;
};

// These two mirror recurrent.py.
struct DeltaRule {
  int key_heads, key_dim, value_dim;
  std::vector<float> rates, step_bias;
};
struct Ssm {
  int groups, head_dim, state_dim;
  std::vector<float> rates, step_bias, skips;
  std::tuple<float, float> step_limits;
};

// This mirrors `RouterRule` in ops.py, with `chosen` and `normalize` from `Experts`. A list that is not given is empty.
struct RouterRule {
  int chosen;
  bool normalize, sigmoid;
  std::vector<float> bias;
  int groups, kept_groups;
  std::vector<float> gains;
  bool weighs_inputs;
  int counted() const { return bias.empty() ? 1 : 2; }  // of a group's best experts, in its rank
};

class Program {
 public:
  Program(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool), first_(kernels), second_(kernels) {}

  void embed(const Matrix& table, int first_token, Rows out);
  void embed_images(Rows x, int level);
  void add_norm(const Rows* x, Rows residual, const float* weight, float eps, Rows out);
  void add_layer_norm(const Rows* x, Rows residual, const float* weight, const float* bias, float eps, Rows out);
  void add_table_rows(Rows x, std::span<const float> table, int column);
  void linear(Rows x, const Matrix& matrix, Rows out);
  void scale(Rows x, float factor);
  void scale_by_position(Rows x, std::span<const float> factors);
  void softcap(Rows x, float cap);
  void copy_columns(Rows x, int first, int width, Rows out, int to);
  void add(Rows x, Rows residual);
  void qk_squares(Rows qkv, int queries, int keys, Rows out);
  void norm_columns(Rows x, int first, std::span<const float> weight, Rows squares, int column, int count, float eps);
  void use_window_tables(bool on) { windowed_ = on; }  // for the next two ops, from here on
  void store_kv(Rows qkv, const Rotary& rotary, const Cache& cache, int kv_parts, Rows q);  // 2, 1 or 0, as `KvColumns`
  void attention(Rows q, const Cache& cache, Scoring scoring, std::vector<float> sinks, Rows out);
  void act_and_mul(Rows gate_up, const Activation& activation, Rows out);
  void experts(Rows x, Rows scores, std::vector<Matrix> gate_ups, std::vector<Matrix> downs, const RouterRule& rule,
               const Rows* shared, const Activation& activation, Rows out);
  void causal_conv(Rows x, const Convolution& conv, const State& state, Rows out);
  void gated_delta(Rows qkv, Rows gates, const DeltaRule& rule, const State& state, Rows out);
  void selective_scan(Rows xbc, Rows steps, const Ssm& ssm, const State& state, Rows out);
  void gate(Rows x, Rows gates, int first, const std::string& activation);
  void group_norm(Rows x, std::span<const float> weight, int size, float eps);
  // These take lists by slot, in which a matrix with no rows changes nothing.
  void adapt(Rows x, Rows out, std::vector<Matrix> downs, std::vector<Matrix> ups);
  void adapt_embedding(Rows x, std::vector<Matrix> tables, std::vector<int> firsts);
  void adapt_logits(Rows x, Rows logits, std::vector<Matrix> heads, std::vector<int> firsts, std::vector<int> ends, Rows out);
  void select(Rows x, Rows out);
  void all_reduce(Group& group, Rows x);
  void gather(Group& group, Rows x, std::vector<int> widths, Rows out);
  void collective(Rows x, std::function<void(int rows)> body);  // calls a Python collective, on one thread

  void run(const Batch& batch);

  // Returns the seconds spent in each op since the last call, and turns the timing on or off.
  std::map<std::string, double> profile(bool on);

 private:
  friend class LatentProgram;

  // Tokens [row, row + tokens) of one sequence. With a `first_partial`, its spans are shared between tasks,
  // whose partials are [span, KV head, token, its query head].
  struct QueryRun {
    int sequence, row, tokens, spans;
    int first_partial;
  };
  struct AttentionTask {
    int run, first_span, end_span;
  };

  // Does a stage's work for the rows [first, end) alone.
  struct Band {
    Rows rows;
    std::function<void(int first, int end)> run;
  };

  int count(const Rows& x) const { return x.selected ? batch_.logit_rows.size() : batch_.tokens.size(); }
  void use(std::initializer_list<Rows> buffers);
  void each_item(const char* op, std::function<int()> items, int width, std::function<void(int item)> body);
  void each_row(const char* op, Rows x, std::function<void(int row)> body);
  void each_row_alone(const char* op, Rows x, std::function<void(int row)> body);
  void fuse();
  void check(const Batch& batch) const;
  void check_images(const Batch& batch) const;
  void plan_stores();
  void plan_attention();
  std::function<void(const float* gate_up, float* out)> find_activation(const Activation& activation, int width) const;

  const std::vector<Matrix>& keep(std::vector<Matrix> matrices);
  void multiply(const char* op, GroupedMatmul& matmul, std::function<bool()> needed);
  std::function<bool()> takes_any(Rows x, const std::vector<Matrix>& by_slot);
  void find_slots();

  void use_state(const State& state, size_t width, const char* mismatch);
  void scan(int heads, int keys, int columns, const State& state, Rows out, std::function<Scan(int head)> of_head);
  void check_states(const Batch& batch) const;
  void order_sequences();

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<Stage> stages_, fused_;
  std::map<size_t, Band> bands_;  // by stage
  std::vector<double> seconds_;
  Batch batch_{};
  bool windowed_ = false;

  // A batch must stay within these limits.
  int max_tokens_ = INT_MAX, max_logit_rows_ = INT_MAX, max_positions_ = INT_MAX;
  int max_blocks_[2] = {INT_MAX, INT_MAX};  // in `tables`, and in `window_tables`
  int max_slots_ = INT_MAX, max_rotations_ = INT_MAX, max_states_ = INT_MAX;
  int64_t min_image_width_ = 0;
  int max_table_rows_[TABLES] = {INT_MAX, INT_MAX};

  std::vector<CacheLine> prepared_;  // the activations of the matmul that is running

  int threads_ = 0;
  std::map<int, std::vector<int>> edges_;  // for that many threads, where a matmul of so many strips is cut

  GroupedMatmul first_, second_;  // of the op that is running
  std::deque<std::vector<Matrix>> kept_;
  std::vector<int> picks_;  // [row, chosen]: experts
  std::vector<float> weights_;
  std::vector<int> slots_[2];  // of each token's adapter, and of each logit row's

  std::vector<int> by_length_;  // the sequences, for the recurrent ops

  int heads_ = 0, kv_heads_ = 0;  // the most that any attention op has
  int heads_per_kv_ = 1;
  std::vector<int> store_edges_;
  std::vector<QueryRun> runs_;
  std::vector<AttentionTask> attention_tasks_;
  std::vector<std::pair<int, int>> split_tokens_;  // a run whose spans are shared between tasks, and one of its tokens
  std::vector<Partial> partials_;
};

}  // namespace shardline
