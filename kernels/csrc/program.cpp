#include "program.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace shardline {
namespace {

constexpr int ROPE_AXES = 3;
constexpr int SHORT_CHUNK = 16;         // the most tokens of a sequence that count as a decode with drafts
constexpr int MAX_PARTIALS = 1 << 14;  // past so many, only runs of one token have their spans shared
constexpr int STORED_ROWS = BLOCK + 4;  // the most that one task of `store_kv` takes
constexpr int BAND_TILES = 6, LEAST_BAND_TILES = 4;  // the usual and the least size of a band of fused stages

void clear(Partial& partial, int padded_dim) {
  std::fill_n(partial.values, padded_dim, 0.f);
  partial.max = -__builtin_inff();
  partial.sum = 0;
}

void finish(const Partial& partial, const float* sink, int dim, float* out) {
  float factor = 1 / (sink ? partial.sum + std::exp(*sink - partial.max) : partial.sum);
  for (int i = 0; i < dim; i++) out[i] = partial.values[i] * factor;
}

}  // namespace

// Lowers the batch limits to what these buffers hold.
void Program::use(std::initializer_list<Rows> buffers) {
  for (auto& x : buffers) {
    int& limit = x.selected ? max_logit_rows_ : max_tokens_;
    limit = std::min(limit, x.capacity);
  }
}

// Appends a stage that calls `body` for each item. Narrow items are batched, so that a task is worth its overhead.
void Program::each_item(const char* op, std::function<int()> items, int width, std::function<void(int)> body) {
  int each = std::clamp(8192 / std::max(width, 1), 1, 16);
  stages_.push_back({op, [=] { return ceil_div(items(), each); }, [=](int task) {
                       for (int i = task * each, end = std::min(items(), i + each); i < end; i++) body(i);
                     }});
}

void Program::each_row(const char* op, Rows x, std::function<void(int)> body) {
  each_item(op, [=, this] { return count(x); }, x.width, std::move(body));
}

// Does as `each_row` does, for a body that touches no other row, and so may be fused with its neighbours.
void Program::each_row_alone(const char* op, Rows x, std::function<void(int)> body) {
  bands_[stages_.size()] = {x, [=](int first, int end) {
    for (int row = first; row < end; row++) body(row);
  }};
  each_row(op, x, body);
}

// Joins each run of stages that treat rows alone into one, whose task takes a band of rows through all of them. The
// band's activations then stay in one core's cache, and no thread waits for another until the run's end.
void Program::fuse() {
  for (size_t s = 0; s < stages_.size();) {
    if (!bands_.contains(s)) {
      fused_.push_back(stages_[s++]);
      continue;
    }
    Rows x = bands_[s].rows;
    std::vector<std::function<void(int, int)>> bodies;
    for (; bands_.contains(s) && bands_[s].rows.selected == x.selected; s++) bodies.push_back(bands_[s].run);
    auto tasks = [=, this] { return ceil_div(ceil_div(count(x), TILE_ROWS), BAND_TILES * threads_) * threads_; };
    fused_.push_back({"fused", tasks, [=, this](int task) {
      auto edge = [&](int band) { return int(int64_t(ceil_div(count(x), TILE_ROWS)) * band / tasks()) * TILE_ROWS; };
      if (int first = edge(task), end = std::min(edge(task + 1), count(x)); first < end)
        for (auto& body : bodies) body(first, end);
    }});
  }
}

void Program::embed(const Matrix& table, int first_token, Rows out) {
  require(out.width == table.columns, "embed: the output does not match the table");
  use({out});
  each_row_alone("embed", out, [=, this](int row) {
    int64_t index = int64_t(batch_.tokens[row]) - first_token;
    if (index >= 0 && index < table.rows) return kernels_.read_row(table, index, out[row]);
    std::fill_n(out[row], out.width, 0.f);
  });
}

void Program::embed_images(Rows x, int level) {
  require(level >= 0 && !x.selected, "embed_images: the level is negative, or the rows are not the batch's tokens");
  use({x});
  min_image_width_ = std::max(min_image_width_, (int64_t(level) + 1) * x.width);
  each_item("embed", [this] { return int(batch_.image_rows.size()); }, x.width, [=, this](int index) {
    const float* own = batch_.image_embeddings.data() + size_t(index) * batch_.image_width + level * x.width;
    if (level) return kernels_.add_scaled(own, 1, x.width, x[batch_.image_rows[index]]);
    std::copy_n(own, x.width, x[batch_.image_rows[index]]);
  });
}

void Program::add_norm(const Rows* x, Rows residual, const float* weight, float eps, Rows out) {
  Rows added = x ? *x : Rows{nullptr, residual.capacity, residual.width, residual.selected};
  require(added.width == residual.width && out.width == residual.width, "add_norm: the widths differ");
  use({added, residual, out});
  each_row_alone("norm", out, [=, this](int row) {
    kernels_.add_norm(added.data ? added[row] : nullptr, residual[row], weight, eps, out.width, out[row]);
  });
}

void Program::add_layer_norm(const Rows* x, Rows residual, const float* weight, const float* bias, float eps, Rows out) {
  Rows added = x ? *x : Rows{nullptr, residual.capacity, residual.width, residual.selected};
  require(added.width == residual.width && out.width == residual.width, "add_layer_norm: the widths differ");
  use({added, residual, out});
  each_row_alone("norm", out, [=, this](int row) {
    kernels_.add_layer_norm(added.data ? added[row] : nullptr, residual[row], weight, bias, eps, out.width, out[row]);
  });
}

void Program::add_table_rows(Rows x, std::span<const float> table, int column) {
  require(!x.selected && column >= 0 && column < TABLES && !table.empty(), "add_table_rows: the rows or the table do not fit");
  use({x});
  max_table_rows_[column] = std::min<int>(max_table_rows_[column], table.size() / x.width);
  each_row_alone("embed", x, [=, this](int row) {
    size_t index = batch_.table_rows.empty() ? 0 : batch_.table_rows[row * TABLES + column];
    kernels_.add_scaled(table.data() + index * x.width, 1, x.width, x[row]);
  });
}

void Program::linear(Rows x, const Matrix& matrix, Rows out) {
  require(x.width == matrix.columns && out.width == matrix.rows, "linear: the activations do not match the matrix");
  use({x, out});
  size_t row_bytes = kernels_.prepared_bytes(matrix);
  prepared_.resize(std::max<size_t>(prepared_.size(), ceil_div((x.capacity + TILE_ROWS) * row_bytes, sizeof(CacheLine)) + 1));
  bands_[stages_.size()] = {x, [](int, int) {}};  // a band prepares its own rows
  each_row("prepare", x, [=, this](int row) { kernels_.prepare(matrix, x[row], row, prepared_[0].bytes); });

  int strips = ceil_div(matrix.rows, STRIP);
  std::vector<int>& edges = edges_[strips] = strip_edges(strips, pool_.threads());
  auto tasks = [=, this, &edges] { return ceil_div(count(x), band_rows(count(x), row_bytes)) * int(edges.size() - 1); };
  bands_[stages_.size()] = {x, [=, this](int first, int end) {
    static thread_local std::vector<CacheLine> own;
    own.resize(std::max<size_t>(own.size(), ceil_div((end - first + TILE_ROWS) * row_bytes, sizeof(CacheLine)) + 1));
    for (int row = first; row < end; row++) kernels_.prepare(matrix, x[row], row - first, own[0].bytes);
    kernels_.multiply(matrix, own[0].bytes, end - first, 0, strips, out[first]);
  }};
  stages_.push_back({"linear", tasks, [=, this, &edges](int task) {
                       int runs = edges.size() - 1, band = band_rows(count(x), row_bytes), row = task / runs * band;
                       kernels_.multiply(matrix, prepared_[0].bytes + row * row_bytes, std::min(band, count(x) - row),
                                         edges[task % runs], edges[task % runs + 1], out[row]);
                     }});
}

void Program::scale(Rows x, float factor) {
  use({x});
  each_row("norm", x, [=](int row) {
    for (int i = 0; i < x.width; i++) x[row][i] *= factor;
  });
}

void Program::scale_by_position(Rows x, std::span<const float> factors) {
  require(!x.selected, "scale_by_position: the rows are not the batch's tokens");
  use({x});
  max_positions_ = std::min<int>(max_positions_, factors.size());
  each_row("norm", x, [=, this](int row) {
    float factor = factors[batch_.positions[row]];
    for (int i = 0; i < x.width; i++) x[row][i] *= factor;
  });
}

// A vocabulary is wide enough for the threads to share one row.
void Program::softcap(Rows x, float cap) {
  constexpr int RUN = 16384;
  use({x});
  int runs = ceil_div(x.width, RUN);
  each_item("softcap", [=, this] { return count(x) * runs; }, std::min(x.width, RUN), [=, this](int item) {
    int first = item % runs * RUN;
    kernels_.softcap(x[item / runs] + first, std::min(RUN, x.width - first), cap);
  });
}

void Program::copy_columns(Rows x, int first, int width, Rows out, int to) {
  require(std::min({first, width, to}) >= 0 && first + width <= x.width && to + width <= out.width && x.selected == out.selected,
          "copy_columns: the columns are outside the activations");
  use({x, out});
  each_item("select", [=, this] { return count(x); }, width, [=](int row) { std::copy_n(x[row] + first, width, out[row] + to); });
}

void Program::add(Rows x, Rows residual) {
  require(x.width == residual.width, "add: the widths differ");
  use({x, residual});
  each_row("norm", x, [=, this](int row) { kernels_.add_scaled(x[row], 1, x.width, residual[row]); });
}

void Program::qk_squares(Rows qkv, int queries, int keys, Rows out) {
  require(queries + keys <= qkv.width && out.width == 2, "qk_squares: the widths do not match the activations");
  use({qkv, out});
  each_row("norm", qkv, [=, this](int row) {
    out[row][0] = kernels_.sum_squares(qkv[row], queries);
    out[row][1] = kernels_.sum_squares(qkv[row] + queries, keys);
  });
}

// Applies RMSNorm to x's columns from `first` on. One column of `squares` holds the sum of `count` squares for each row.
void Program::norm_columns(Rows x, int first, std::span<const float> weight, Rows squares, int column, int count, float eps) {
  require(first + int(weight.size()) <= x.width && column < squares.width, "qk_norm: the weight does not match the activations");
  use({x, squares});
  each_row("norm", x, [=](int row) {
    float *own = x[row] + first, factor = 1 / __builtin_sqrtf(squares[row][column] / count + eps);
    for (size_t i = 0; i < weight.size(); i++) own[i] = own[i] * factor * weight[i];
  });
}

void Program::store_kv(Rows qkv, const Rotary& rotary, const Cache& cache, int kv_parts, Rows q) {
  require(qkv.width == q.width + kv_parts * cache.kv_heads * cache.head_dim, "store_kv: the activations do not match the cache");
  require(rotary.rotary_dim <= cache.head_dim && rotary.rotary_dim % 2 == 0, "store_kv: the rotary table does not match the cache");
  int pairs = rotary.rotary_dim / 2;
  require(rotary.axes.empty() || int(rotary.axes.size()) == pairs, "store_kv: the axes do not match the rotary table");
  for (int axis : rotary.axes) require(axis >= 0 && axis < ROPE_AXES, "store_kv: an axis is not time, height or width");
  use({qkv, q});
  max_positions_ = std::min(max_positions_, rotary.positions);
  max_rotations_ = std::min(max_rotations_, rotary.tables);
  bool windowed = windowed_;
  max_blocks_[windowed] = std::min(max_blocks_[windowed], cache.blocks);
  stages_.push_back({"store_kv", [this] { return int(store_edges_.size()) - 1; }, [=, this](int task) {
    int first_row = store_edges_[task], rows = store_edges_[task + 1] - first_row, dim = cache.head_dim, slots[STORED_ROWS];
    const float* angles[STORED_ROWS];
    float mixed[STORED_ROWS][MAX_HEAD_DIM];
    for (int r = 0, row = first_row; r < rows; r++, row++) {
      size_t sequence = std::upper_bound(batch_.starts.begin(), batch_.starts.end(), row) - batch_.starts.begin() - 1;
      int position = batch_.positions[row];
      slots[r] = batch_.table(sequence, windowed)[position / BLOCK] * BLOCK + position % BLOCK;
      const float* table = rotary.angles + size_t(batch_.rotations[sequence]) * rotary.positions * rotary.rotary_dim;
      angles[r] = table + size_t(position) * rotary.rotary_dim;
      if (rotary.axes.empty() || batch_.rope_positions.empty()) continue;
      for (int i = 0; i < pairs; i++) {
        const float* own = table + size_t(batch_.rope_positions[row * ROPE_AXES + rotary.axes[i]]) * rotary.rotary_dim;
        mixed[r][i] = own[i], mixed[r][pairs + i] = own[pairs + i];
      }
      angles[r] = mixed[r];
    }
    auto rotate = [&](int r, float* x, const float* norm, float* out) {
      if (norm) kernels_.add_norm(nullptr, x, norm, rotary.eps, dim, x);
      kernels_.rotate(x, angles[r], pairs, rotary.interleaved, dim, out);
      if (cache.item_bytes == 1) kernels_.hadamard(out, dim);
    };
    bool unchanged = !pairs && !rotary.query_norm && !rotary.value_norm && cache.item_bytes > 1;
    for (int r = 0, row = first_row; r < rows; r++, row++) {
      if (unchanged) std::copy_n(qkv[row], q.width, q[row]);
      for (int first = 0; !unchanged && first < q.width; first += dim) rotate(r, qkv[row] + first, rotary.query_norm, q[row] + first);
    }
    for (int head = 0; kv_parts && head < cache.kv_heads; head++) {
      for (int r = 0; r < rows; r++) {
        float key[MAX_HEAD_DIM], value[MAX_HEAD_DIM], *raw_key = qkv[first_row + r] + q.width + head * dim;
        const float* raw_value = raw_key + (kv_parts - 1) * cache.kv_heads * dim;
        if (unchanged) {
          kernels_.store_kv(cache, head, slots[r], raw_key, raw_value);
          continue;
        }
        std::copy_n(raw_value, dim, value);
        if (rotary.value_norm) kernels_.add_norm(nullptr, value, nullptr, rotary.eps, dim, value);
        rotate(r, raw_key, rotary.key_norm, key);
        kernels_.store_kv(cache, head, slots[r], key, value);
      }
    }
  }});
}

// Cuts the batch for `store_kv` between blocks. A block's keys share their cache lines, which two threads would fight over.
void Program::plan_stores() {
  int tokens = batch_.tokens.size();
  store_edges_.assign(1, 0);
  for (int row = 1, sequence = 0; row < tokens; row++) {
    while (batch_.starts[sequence] < row) sequence++;
    bool begins = batch_.starts[sequence] == row || batch_.positions[row] % BLOCK == 0;
    if (begins && row - store_edges_.back() >= STORED_ROWS - BLOCK) store_edges_.push_back(row);
  }
  if (tokens) store_edges_.push_back(tokens);
}

// Cuts the batch into runs of tokens. When there are too few to keep the threads even, their spans become tasks too.
void Program::plan_attention() {
  runs_.clear(), attention_tasks_.clear(), split_tokens_.clear();
  if (!kv_heads_) return;
  int most = std::max(1, MAX_QUERIES / heads_per_kv_), partials = 0;
  for (size_t s = 0; s + 1 < batch_.starts.size(); s++) {
    for (int row = batch_.starts[s]; row < batch_.starts[s + 1]; row += most) {
      int tokens = std::min(most, batch_.starts[s + 1] - row);
      int last = (batch_.horizons.empty() ? batch_.positions : batch_.horizons)[row + tokens - 1];
      runs_.push_back({int(s), row, tokens, last / SPAN + 1, -1});
    }
  }
  std::stable_sort(runs_.begin(), runs_.end(), [](auto& a, auto& b) { return a.tokens * a.spans > b.tokens * b.spans; });
  bool few = pool_.threads() > 1 && int(runs_.size()) * kv_heads_ < 8 * pool_.threads();
  for (int i = 0; i < int(runs_.size()); i++) {
    QueryRun& run = runs_[i];
    int chunk = batch_.starts[run.sequence + 1] - batch_.starts[run.sequence], needed = run.spans * heads_ * run.tokens;
    if (few && run.spans > 1 && (run.tokens == 1 || (chunk <= SHORT_CHUNK && partials + needed <= MAX_PARTIALS))) {
      run.first_partial = partials;
      partials += needed;
      for (int token = 0; token < run.tokens; token++) split_tokens_.emplace_back(i, token);
      int each = ceil_div(run.spans * kv_heads_, 8 * pool_.threads());
      for (int span = 0; span < run.spans; span += each) attention_tasks_.push_back({i, span, std::min(span + each, run.spans)});
    } else {
      attention_tasks_.push_back({i, 0, run.spans});
    }
  }
  partials_.resize(std::max<size_t>(partials_.size(), partials));
}

void Program::attention(Rows q, const Cache& cache, Scoring scoring, std::vector<float> sinks, Rows out) {
  require(out.width == q.width, "attention: the widths differ");
  if (!cache.kv_heads) return;
  scoring.window = scoring.window > 0 ? std::min(scoring.window, 1 << 30) : 1 << 30;
  scoring.ahead = scoring.ahead > 0 ? scoring.ahead : 1 << 30;
  int dim = cache.head_dim, heads = q.width / dim, shared = heads / cache.kv_heads;
  require(shared * cache.kv_heads * dim == q.width, "attention: the queries do not match the cache");
  require(shared <= MAX_QUERIES, "attention: more than 96 query heads share a KV head");
  require(sinks.empty() || int(sinks.size()) == heads, "attention: the sinks do not match the queries");
  auto sink = [=](int head) { return sinks.empty() ? nullptr : &sinks[head]; };
  use({q, out});
  bool windowed = windowed_;
  max_blocks_[windowed] = std::min(max_blocks_[windowed], cache.blocks);
  heads_ = std::max(heads_, heads);
  kv_heads_ = std::max(kv_heads_, cache.kv_heads);
  heads_per_kv_ = std::max(heads_per_kv_, shared);
  auto horizons = [=, this](int row) { return scoring.bidirectional && !batch_.horizons.empty() ? &batch_.horizons[row] : nullptr; };
  auto partials_of = [=, this](const QueryRun& run, int span, int kv_head) {
    return &partials_[run.first_partial + (span * cache.kv_heads + kv_head) * run.tokens * shared];
  };

  stages_.push_back({"attention", [=, this] { return int(attention_tasks_.size()) * cache.kv_heads; }, [=, this](int task) {
    auto [index, first_span, end_span] = attention_tasks_[task / cache.kv_heads];
    const QueryRun& run = runs_[index];
    int kv_head = task % cache.kv_heads, head = kv_head * shared;
    Queries queries{q[run.row] + head * dim, q.width, run.tokens, shared, batch_.positions[run.row], kv_head,
                    batch_.table(run.sequence, windowed), scoring, horizons(run.row)};
    if (run.first_partial >= 0) {
      for (int span = first_span; span < end_span; span++) {
        Partial* partials = partials_of(run, span, kv_head);
        for (int i = 0; i < run.tokens * shared; i++) clear(partials[i], cache.padded_dim);
        kernels_.attend(cache, queries, span, partials);
      }
      return;
    }
    Partial partials[MAX_QUERIES];
    for (int i = 0; i < run.tokens * shared; i++) clear(partials[i], cache.padded_dim);
    for (int span = first_span; span < end_span; span++) kernels_.attend(cache, queries, span, partials);
    for (int i = 0; i < run.tokens * shared; i++)
      finish(partials[i], sink(head + i % shared), dim, out[run.row + i / shared] + (head + i % shared) * dim);
  }});

  stages_.push_back({"attention", [this] { return int(split_tokens_.size()); }, [=, this](int task) {
    const QueryRun& run = runs_[split_tokens_[task].first];
    int token = split_tokens_[task].second, row = run.row + token, position = batch_.positions[row];
    int lead = horizons(row) ? std::min(*horizons(row) - position, scoring.ahead) : 0;
    int first = std::max(0, first_seen(scoring, position)) / SPAN, last = (position + lead) / SPAN;
    for (int head = 0; head < heads; head++) {
      auto of_span = [&](int span) -> Partial& { return partials_of(run, span, head / shared)[token * shared + head % shared]; };
      for (int span = first + 1; span <= last; span++) kernels_.merge(of_span(span), cache.padded_dim, of_span(first));
      finish(of_span(first), sink(head), dim, out[row] + head * dim);
    }
  }});
}

std::function<void(const float*, float*)> Program::find_activation(const Activation& activation, int width) const {
  float alpha = activation.alpha, limit = activation.limit;
  ActAndMul kernel = kernels_.find_activation(activation.name.c_str());
  require(kernel, ("there is no activation named " + activation.name).c_str());
  return [=](const float* gate_up, float* out) { kernel(gate_up, width, alpha, limit, out); };
}

void Program::act_and_mul(Rows gate_up, const Activation& activation, Rows out) {
  require(gate_up.width == activation.inputs(out.width), "act_and_mul: the input does not match the output");
  use({gate_up, out});
  auto activate = find_activation(activation, out.width);
  each_row_alone("activation", gate_up, [=](int row) { activate(gate_up[row], out[row]); });
}

void Program::select(Rows x, Rows out) {
  require(out.width == x.width && !x.selected && out.selected, "select: the output does not match the input");
  use({x, out});
  each_row("select", out, [=, this](int row) { std::copy_n(x[batch_.logit_rows[row]], x.width, out[row]); });
}

void Program::all_reduce(Group& group, Rows x) {
  use({x});
  stages_.push_back({"all_reduce", [] { return 1; },
                     [=, this, &group](int) { group.all_reduce(x.data, size_t(count(x)) * x.width); }});
}

void Program::gather(Group& group, Rows x, std::vector<int> widths, Rows out) {
  use({x, out});
  stages_.push_back({"gather", [] { return 1; },
                     [=, this, &group](int) { group.gather(x.data, count(x), widths, out.data); }});
}

void Program::collective(Rows x, std::function<void(int)> body) {
  use({x});
  stages_.push_back({"all_reduce", [] { return 1; }, [=, this](int) { body(count(x)); }});
}

void Program::check(const Batch& b) const {
  int tokens = b.tokens.size();
  require(tokens <= max_tokens_, "the batch has more tokens than were recorded");
  require(int(b.logit_rows.size()) <= max_logit_rows_, "the batch has more logit rows than were recorded");
  require(b.positions.size() == b.tokens.size() && !b.starts.empty() && b.starts.front() == 0 &&
              b.starts.back() == tokens && std::is_sorted(b.starts.begin(), b.starts.end()) &&
              b.tables.size() == (b.starts.size() - 1) * b.table_width && b.adapters.size() == b.starts.size() - 1 &&
              b.rotations.size() == b.adapters.size() && (b.window_tables.empty() || b.window_tables.size() == b.tables.size()),
          "the batch's arrays do not agree");
  for (int row : b.logit_rows) require(row >= 0 && row < tokens, "a logit row is outside the batch");
  require(b.table_rows.empty() || b.table_rows.size() == b.tokens.size() * TABLES, "the batch's arrays do not agree");
  for (size_t i = 0; i < b.table_rows.size(); i++)
    require(b.table_rows[i] >= 0 && b.table_rows[i] < max_table_rows_[i % TABLES], "a row is outside its table");
  for (int slot : b.adapters) require(slot >= 0 && slot < max_slots_, "an adapter's slot is out of range");
  for (int table : b.rotations) require(table >= 0 && table < max_rotations_, "a rotary table is out of range");
  int blocks = b.window_tables.empty() ? std::min(max_blocks_[0], max_blocks_[1]) : max_blocks_[0];
  for (int block : b.tables) require(block >= 0 && block < blocks, "a block is outside the cache");
  for (int block : b.window_tables) require(block >= 0 && block < max_blocks_[1], "a block is outside the cache");
  for (size_t s = 0; s + 1 < b.starts.size(); s++) {
    for (int row = b.starts[s]; row < b.starts[s + 1]; row++) {
      int position = b.positions[row];
      require(position >= 0 && position < max_positions_ && position / BLOCK < b.table_width, "a position is out of range");
      require(row == b.starts[s] || position == b.positions[row - 1] + 1, "a sequence's positions are not consecutive");
    }
  }
}

void Program::check_images(const Batch& b) const {
  int tokens = b.tokens.size(), previous = -1;
  require((b.rope_positions.empty() || b.rope_positions.size() == b.tokens.size() * ROPE_AXES) &&
              (b.horizons.empty() || b.horizons.size() == b.tokens.size()) &&
              b.image_embeddings.size() == b.image_rows.size() * b.image_width,
          "the batch's arrays do not agree");
  require(b.image_rows.empty() || b.image_width >= min_image_width_, "the image embeddings are narrower than the model's levels");
  for (int row : b.image_rows)
    require(row > std::exchange(previous, row) && row < tokens, "the image rows are not ascending rows of the batch");
  for (int position : b.rope_positions) require(position >= 0 && position < max_positions_, "a position is out of range");
  for (size_t s = 0; !b.horizons.empty() && s + 1 < b.starts.size(); s++) {
    for (int row = b.starts[s], last = b.starts[s + 1] - 1; row <= last; row++)
      require(b.horizons[row] >= b.positions[row] && b.horizons[row] <= (row < last ? b.horizons[row + 1] : b.positions[row]),
              "a horizon is before its row, after the next row's, or outside its chunk");
  }
}

void Program::run(const Batch& batch) {
  check(batch), check_images(batch), check_states(batch);
  batch_ = batch;
  if (std::exchange(threads_, pool_.threads()) != pool_.threads())
    for (auto& [strips, edges] : edges_) edges = strip_edges(strips, threads_);
  plan_stores();
  plan_attention();
  find_slots();
  order_sequences();
  if (!seconds_.empty()) return pool_.run(stages_, seconds_.data());  // fused ops could not be timed apart
  // Every band reads all of a layer's weights, which pays only where they are as small as an encoder's.
  bool fusing = !batch.table_rows.empty() && int(batch.tokens.size()) >= LEAST_BAND_TILES * TILE_ROWS * threads_;
  if (fusing && fused_.empty()) fuse();
  pool_.run(fusing ? fused_ : stages_);
}

std::map<std::string, double> Program::profile(bool on) {
  std::map<std::string, double> totals;
  for (size_t s = 0; s < seconds_.size(); s++) totals[stages_[s].op] += seconds_[s];
  seconds_.assign(on ? stages_.size() : 0, 0);
  return totals;
}

}  // namespace shardline
