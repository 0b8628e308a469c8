// The ops of recurrent layers. A task takes some columns of one sequence through all of its rows, so no task waits for
// another, and a sequence's last row can overwrite the state that it started from.
#include <algorithm>

#include "program.h"

namespace shardline {
namespace {

constexpr int MAX_TAPS = 32;
constexpr int CHANNEL_RUN = 512;  // the most channels in one task of a convolution
constexpr float ZEROS[CHANNEL_RUN] = {};

void prefetch(const float* x, int width) {
  for (int i = 0; i < width; i += sizeof(CacheLine) / sizeof(float)) __builtin_prefetch(x + i, 0, 2);
}

}  // namespace

void Program::use_state(const State& state, size_t width, const char* mismatch) {
  require(state.width == width, mismatch);
  max_states_ = std::min(max_states_, state.slots);
}

// A slot holds the earlier inputs as [taps - 1, channels], the oldest first.
void Program::causal_conv(Rows x, const Convolution& conv, const State& state, Rows out) {
  int channels = out.width, taps = conv.taps;
  require(taps >= 1 && taps <= MAX_TAPS, "causal_conv: a convolution has 1 to 32 taps");
  require(channels <= x.width && !x.selected, "causal_conv: the weight does not match the activations");
  use_state(state, size_t(channels) * (taps - 1), "causal_conv: the state does not match the weight");
  use({x, out});
  int runs = ceil_div(channels, CHANNEL_RUN);
  stages_.push_back({"conv", [=, this] { return int(by_length_.size()) * runs; }, [=, this](int task) {
    int sequence = by_length_[task / runs], start = batch_.starts[sequence], source = batch_.source(sequence);
    int first = task % runs * CHANNEL_RUN, width = std::min(CHANNEL_RUN, channels - first);
    const float* inputs[MAX_TAPS];
    for (int tap = 0; tap < taps - 1; tap++) inputs[tap] = source == NO_STATE ? ZEROS : state[source] + tap * channels + first;
    // In a decode these come from memory, in runs that are too short for the processor's own prefetching.
    for (int tap = 0; tap < taps; tap++) prefetch(conv.weights + tap * channels + first, width);
    for (int tap = 0; tap < taps - 1; tap++) prefetch(inputs[tap], width);
    for (int row = start; row < batch_.starts[sequence + 1]; row++) {
      inputs[taps - 1] = x[row] + first;
      kernels_.convolve(inputs, conv.weights + first, channels, taps, conv.bias ? conv.bias + first : nullptr, conv.silu,
                        width, out[row] + first);
      std::copy(inputs + 1, inputs + taps, inputs);
      if (batch_.target(row) == NO_STATE) continue;
      for (int tap = 0; tap < taps - 1; tap++) std::copy_n(inputs[tap], width, state[batch_.target(row)] + tap * channels + first);
    }
  }});
}

// Appends the stage that runs a recurrence. `of_head` says where a head's numbers are in the batch's first row.
void Program::scan(int heads, int keys, int columns, const State& state, Rows out, std::function<Scan(int head)> of_head) {
  require(keys >= 1 && keys <= MAX_HEAD_DIM && columns >= 1, "a recurrent head's state has 1 to 512 keys, and a column at least");
  require(out.width == heads * columns && !out.selected, "a recurrence's output does not match its heads");
  use_state(state, size_t(heads) * keys * columns, "a recurrence's state does not match its heads");
  std::vector<Scan> scans;
  for (int head = 0; head < heads; head++) scans.push_back(of_head(head));

  // A head is cut into runs of columns if it is too large for one task, or if threads would have nothing to do.
  int units = ceil_div(columns, SCAN_COLUMNS), most_units = SCAN_STATE / SCAN_COLUMNS / keys;
  auto run_columns = [=, this] {
    int wanted = threads_ > 1 ? ceil_div(4 * threads_, heads) : 1;
    return std::min(ceil_div(units, wanted), most_units) * SCAN_COLUMNS;
  };
  auto tasks = [=, this] { return int(by_length_.size()) * heads * ceil_div(columns, run_columns()); };
  stages_.push_back({"recurrence", tasks, [=, this](int task) {
    int each = run_columns(), runs = ceil_div(columns, each), first = task % runs * each, head = task / runs % heads;
    int sequence = by_length_[task / runs / heads], source = batch_.source(sequence);
    size_t row = batch_.starts[sequence], offset = (size_t(head) * columns + first) * keys;
    Scan own = scans[head];
    own.query += row * own.stride, own.key += row * own.stride, own.value += row * own.stride + first;
    own.step += row * own.gate_stride;
    if (own.strength) own.strength += row * own.gate_stride;
    own.rows = batch_.starts[sequence + 1] - row, own.keys = keys, own.columns = std::min(each, columns - first);
    own.source = source == NO_STATE ? nullptr : state[source] + offset;
    own.targets = batch_.state_targets.empty() ? nullptr : &batch_.state_targets[row];
    own.slots = state.data + offset, own.slot_width = state.width;
    own.out = out[row] + head * columns + first, own.out_stride = out.width;
    kernels_.scan(own);
  }});
}

void Program::gated_delta(Rows qkv, Rows gates, const DeltaRule& rule, const State& state, Rows out) {
  int heads = rule.rates.size(), keys = rule.key_heads * rule.key_dim;
  if (!heads) return;
  require(rule.key_heads > 0 && heads % rule.key_heads == 0 && rule.step_bias.size() == rule.rates.size(),
          "gated_delta: the rule's heads do not agree");
  require(qkv.width == 2 * keys + heads * rule.value_dim && gates.width == 2 * heads && !gates.selected,
          "gated_delta: the activations do not match the rule");
  use({qkv, gates, out});
  scan(heads, rule.key_dim, rule.value_dim, state, out, [&](int head) {
    Scan own{};
    own.query = qkv.data + head / (heads / rule.key_heads) * rule.key_dim, own.key = own.query + keys;
    own.value = qkv.data + 2 * keys + head * rule.value_dim, own.stride = qkv.width;
    own.strength = gates.data + head, own.step = own.strength + heads, own.gate_stride = gates.width;
    own.rate = rule.rates[head], own.step_bias = rule.step_bias[head];
    return own;
  });
}

void Program::selective_scan(Rows xbc, Rows steps, const Ssm& ssm, const State& state, Rows out) {
  int heads = ssm.rates.size(), shared = ssm.groups * ssm.state_dim;
  if (!heads) return;
  require(ssm.groups > 0 && heads % ssm.groups == 0 && int(ssm.step_bias.size()) == heads && int(ssm.skips.size()) == heads,
          "selective_scan: the layer's heads do not agree");
  require(xbc.width == heads * ssm.head_dim + 2 * shared && steps.width >= heads && !steps.selected,
          "selective_scan: the activations do not match the layer");
  use({xbc, steps, out});
  scan(heads, ssm.state_dim, ssm.head_dim, state, out, [&](int head) {
    Scan own{};
    own.key = xbc.data + heads * ssm.head_dim + head / (heads / ssm.groups) * ssm.state_dim, own.query = own.key + shared;
    own.value = xbc.data + head * ssm.head_dim, own.stride = xbc.width;
    own.step = steps.data + steps.width - heads + head, own.gate_stride = steps.width;
    own.rate = ssm.rates[head], own.step_bias = ssm.step_bias[head], own.skip = ssm.skips[head];
    std::tie(own.least_step, own.most_step) = ssm.step_limits;
    return own;
  });
}

void Program::gate(Rows x, Rows gates, int first, const std::string& activation) {
  Gate kernel = kernels_.find_gate(activation.c_str());
  require(kernel, ("gate: there is no activation named " + activation).c_str());
  require(first >= 0 && first + x.width <= gates.width && x.selected == gates.selected, "gate: the columns are outside the gates");
  use({x, gates});
  each_row("activation", x, [=](int row) { kernel(gates[row] + first, x.width, x[row]); });
}

void Program::group_norm(Rows x, std::span<const float> weight, int size, float eps) {
  require(int(weight.size()) == x.width && (!x.width || (size > 0 && x.width % size == 0)),
          "group_norm: the weight or the size does not match the activations");
  use({x});
  each_row("norm", x, [=, this](int row) {
    for (int i = 0; i < x.width; i += size) kernels_.add_norm(nullptr, x[row] + i, &weight[i], eps, size, x[row] + i);
  });
}

// Refuses slots that are outside the caches, or that two tasks would race for.
void Program::check_states(const Batch& b) const {
  size_t sequences = b.starts.size() - 1;
  require((b.state_sources.empty() || b.state_sources.size() == sequences) &&
              (b.state_targets.empty() || b.state_targets.size() == b.tokens.size()),
          "the batch's arrays do not agree");
  for (auto slots : {b.state_sources, b.state_targets})
    for (int slot : slots) require(slot >= NO_STATE && slot < max_states_, "a state's slot is outside the cache");
  std::vector<int> sources, targets;
  for (size_t s = 0; !b.state_targets.empty() && s < sequences; s++) {
    int end = b.starts[s + 1];
    if (end == b.starts[s] || b.target(end - 1) != b.source(s)) sources.push_back(b.source(s));
  }
  std::ranges::copy_if(b.state_targets, std::back_inserter(targets), [](int slot) { return slot != NO_STATE; });
  std::ranges::sort(targets);
  require(std::ranges::adjacent_find(targets) == targets.end(), "a state's slot is the target of two rows");
  for (int slot : sources) require(!std::ranges::binary_search(targets, slot), "a state's slot is overwritten while it is a source");
}

// Lists the sequences that have rows, the longest first, so that the threads end together.
void Program::order_sequences() {
  by_length_.clear();
  if (max_states_ == INT_MAX) return;
  auto length = [&](int sequence) { return batch_.starts[sequence + 1] - batch_.starts[sequence]; };
  for (size_t s = 0; s + 1 < batch_.starts.size(); s++)
    if (length(s)) by_length_.push_back(s);
  std::ranges::stable_sort(by_length_, std::greater(), length);
}

}  // namespace shardline
