// The ops that are made of grouped matmuls: MoE and LoRA.
//
// Summation order. A token's experts are added from the likeliest down, after the shared one.
#include <algorithm>
#include <cmath>

#include "program.h"

namespace shardline {
namespace {

constexpr int MAX_EXPERTS = 1024;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Writes the indices of the `chosen` largest values, the largest first. Ties go to the lower index.
void top_k(const float* values, int count, int chosen, int* picks) {
  int held = 0;
  for (int index = 0; index < count; index++) {
    int place = held;
    while (place > 0 && values[index] > values[picks[place - 1]]) place--;
    if (place == chosen) continue;
    held = std::min(held + 1, chosen);
    std::copy_backward(picks + place, picks + held - 1, picks + held);
    picks[place] = index;
  }
}

// Ranks last the experts of every group but the best.
void drop_groups(float* ranks, int count, const RouterRule& rule) {
  int size = count / rule.groups, order[MAX_EXPERTS];
  float sums[MAX_EXPERTS];
  for (int group = 0; group < rule.groups; group++) {
    const float* own = ranks + group * size;
    top_k(own, size, rule.counted(), order);
    sums[group] = rule.counted() == 2 ? own[order[0]] + own[order[1]] : own[order[0]];
  }
  top_k(sums, rule.groups, rule.groups, order);
  for (int i = rule.kept_groups; i < rule.groups; i++) std::fill_n(ranks + order[i] * size, size, -__builtin_inff());
}

// Picks a token's top experts and their weights. A NaN score harms that row only.
void route(const float* scores, int count, const RouterRule& rule, int* picks, float* weights) {
  int chosen = rule.chosen;
  float ranks[MAX_EXPERTS], sum = 0;
  for (int i = 0; i < count; i++) ranks[i] = rule.bias.empty() ? scores[i] : sigmoid(scores[i]) + rule.bias[i];
  if (rule.groups > 1) drop_groups(ranks, count, rule);
  top_k(ranks, count, chosen, picks);
  if (rule.sigmoid) {
    for (int i = 0; i < chosen; i++) sum += weights[i] = sigmoid(scores[picks[i]]);
    for (int i = 0; rule.normalize && i < chosen; i++) weights[i] /= sum + 1e-20f;
  } else {
    float top = scores[picks[0]];
    for (int i = 0; i < (rule.normalize ? chosen : count); i++) sum += std::exp(scores[rule.normalize ? picks[i] : i] - top);
    for (int i = 0; i < chosen; i++) weights[i] = std::exp(scores[picks[i]] - top) / sum;
  }
  for (int i = 0; !rule.gains.empty() && i < chosen; i++) weights[i] *= rule.gains[picks[i]];
}

}  // namespace

const std::vector<Matrix>& Program::keep(std::vector<Matrix> matrices) { return kept_.emplace_back(std::move(matrices)); }

void Program::multiply(const char* op, GroupedMatmul& matmul, std::function<bool()> needed) {
  stages_.push_back({op, [=, this] { return needed() ? GroupedMatmul::tasks(threads_) : 0; }, [&matmul](int task) { matmul.multiply(task); }});
}

void Program::experts(Rows x, Rows scores, std::vector<Matrix> gate_up_list, std::vector<Matrix> down_list,
                      const RouterRule& rule, const Rows* shared, const Activation& activation, Rows out) {
  auto &gate_ups = keep(std::move(gate_up_list)), &downs = keep(std::move(down_list));
  int experts = gate_ups.size(), width = downs.at(0).columns, chosen = rule.chosen;
  bool gated = scores.width > experts, weighs_inputs = rule.weighs_inputs;
  require(chosen >= 1 && chosen <= experts && int(downs.size()) == experts, "experts: there are too few of them");
  require(experts <= MAX_EXPERTS, "experts: there are more than 1024 of them");
  for (size_t size : {rule.bias.size(), rule.gains.size()}) require(!size || int(size) == experts, "experts: the rule does not match them");
  require(rule.groups == 1 || (rule.groups > 1 && experts % rule.groups == 0 && experts >= rule.counted() * rule.groups &&
                               rule.kept_groups > 0),
          "experts: they do not fall into the rule's groups");
  require(scores.width == experts + (shared && gated) && out.width == x.width, "experts: the activations do not match");
  for (int e = 0; e < experts; e++)
    require(gate_ups[e].rows == activation.inputs(width) && gate_ups[e].columns == x.width && downs[e].rows == x.width && downs[e].columns == width,
            "experts: their shapes differ");
  Rows added = shared ? *shared : Rows{nullptr, out.capacity, out.width, out.selected};
  require(added.width == out.width, "experts: the shared one does not match");
  use({x, scores, added, out});
  picks_.resize(std::max(picks_.size(), size_t(x.capacity) * chosen));
  weights_.resize(picks_.size());

  auto any = [=, this] { return count(x) > 0; };
  each_row("route", scores, [=, this](int row) {
    route(scores[row], experts, rule, &picks_[row * chosen], &weights_[row * chosen]);
  });
  stages_.push_back({"route", any, [=, this, &gate_ups, &downs](int) {
                       std::span keys(picks_.data(), count(x) * chosen);
                       first_.plan(gate_ups, keys, threads_), second_.plan(downs, keys, threads_);
                     }});
  auto each_pair = [&](const char* op, std::function<void(int)> body) {
    each_item(op, [=, this] { return count(x) * chosen; }, 2 * x.width, std::move(body));
  };
  each_pair("prepare", [=, this](int pair) { first_.put(pair, x[pair / chosen]); });
  multiply("experts", first_, any);
  auto activate = find_activation(activation, width);
  int inputs = activation.inputs(width);
  each_pair("activation", [=, this](int pair) {
    float* inner = first_.result(pair);
    if (weighs_inputs) std::for_each_n(inner, inputs, [weight = weights_[pair]](float& each) { each *= weight; });
    activate(inner, inner);
    second_.put(pair, inner);
  });
  multiply("experts", second_, any);
  each_row("combine", out, [=, this](int row) {
    std::fill_n(out[row], out.width, 0.f);
    if (added.data) kernels_.add_scaled(added[row], gated ? sigmoid(scores[row][experts]) : 1, out.width, out[row]);
    for (int pair = row * chosen; pair < (row + 1) * chosen; pair++)
      kernels_.add_scaled(second_.result(pair), weighs_inputs ? 1 : weights_[pair], out.width, out[row]);
  });
}

// Expands the sequences' LoRA slots into a slot for each token, and one for each logit row.
void Program::find_slots() {
  for (auto& slots : slots_) slots.clear();
  if (max_slots_ == INT_MAX) return;
  for (size_t s = 0; s < batch_.adapters.size(); s++) slots_[0].resize(batch_.starts[s + 1], batch_.adapters[s]);
  for (int row : batch_.logit_rows) slots_[1].push_back(slots_[0][row]);
}

std::function<bool()> Program::takes_any(Rows x, const std::vector<Matrix>& matrices) {
  max_slots_ = std::min<int>(max_slots_, matrices.size());
  return [=, this, &matrices] { return std::ranges::any_of(slots_[x.selected], [&](int slot) { return matrices[slot].rows; }); };
}

void Program::adapt(Rows x, Rows out, std::vector<Matrix> down_list, std::vector<Matrix> up_list) {
  auto &downs = keep(std::move(down_list)), &ups = keep(std::move(up_list));
  require(downs.size() == ups.size(), "adapt: the lists differ in length");
  for (size_t s = 0; s < ups.size(); s++)
    require(!ups[s].rows || (downs[s].columns == x.width && downs[s].rows == ups[s].columns && ups[s].rows == out.width),
            "adapt: a change does not match the activations");
  use({x, out});
  auto any = takes_any(x, ups);
  auto each = [&](int width, std::function<void(int)> body) {
    each_item("adapters", [=, this] { return any() ? count(x) : 0; }, width, std::move(body));
  };
  stages_.push_back({"adapters", any, [=, this, &downs, &ups](int) {
                       first_.plan(downs, slots_[x.selected], threads_), second_.plan(ups, slots_[x.selected], threads_);
                     }});
  each(x.width, [=, this](int row) { first_.put(row, x[row]); });
  multiply("adapters", first_, any);
  each(1, [=, this](int row) { second_.put(row, first_.result(row)); });
  multiply("adapters", second_, any);
  each(out.width, [=, this](int row) { kernels_.add_scaled(second_.result(row), 1, second_.matrix(row).rows, out[row]); });
}

void Program::adapt_embedding(Rows x, std::vector<Matrix> table_list, std::vector<int> firsts) {
  auto& tables = keep(std::move(table_list));
  require(firsts.size() == tables.size() && !x.selected, "adapt_embedding: the arguments do not agree");
  for (auto& table : tables) require(!table.rows || table.columns == x.width, "adapt_embedding: a table does not match");
  use({x});
  max_slots_ = std::min<int>(max_slots_, tables.size());
  each_row("adapters", x, [=, this, &tables](int row) {
    int slot = slots_[0][row];
    int64_t index = int64_t(batch_.tokens[row]) - firsts[slot];
    if (index >= 0 && index < tables[slot].rows) kernels_.read_row(tables[slot], index, x[row]);
  });
}

void Program::adapt_logits(Rows x, Rows logits, std::vector<Matrix> head_list, std::vector<int> firsts, std::vector<int> ends,
                           Rows out) {
  auto& heads = keep(std::move(head_list));
  require(firsts.size() == heads.size() && ends.size() == heads.size(), "adapt_logits: the lists differ in length");
  for (size_t s = 0; s < heads.size(); s++)
    require((!heads[s].rows || heads[s].columns == x.width) && firsts[s] >= 0 && ends[s] >= 0 &&
                std::max({firsts[s] + heads[s].rows, ends[s], logits.width}) <= out.width,
            "adapt_logits: a head does not match the activations");
  use({x, logits, out});
  auto any = takes_any(x, heads);
  stages_.push_back({"adapters", any, [=, this, &heads](int) { first_.plan(heads, slots_[x.selected], threads_); }});
  each_item("adapters", [=, this] { return any() ? count(x) : 0; }, x.width, [=, this](int row) { first_.put(row, x[row]); });
  multiply("adapters", first_, any);
  each_row("adapters", out, [=, this, &heads](int row) {
    int slot = slots_[x.selected][row];
    std::copy_n(logits[row], logits.width, out[row]);
    if (heads[slot].rows) std::copy_n(first_.result(row), heads[slot].rows, out[row] + firsts[slot]);
    std::fill(out[row] + ends[slot], out[row] + out.width, ABSENT);
  });
}

}  // namespace shardline
