// A row's context is cut into segments at fixed places. Each segment is attended to from nothing, and the segments are
// merged in ascending order, so threads can share a long context without changing a bit.
#include "latent_program.h"

#include <bit>
#include <cmath>

namespace shardline {
namespace {

constexpr int NO_POSITION = -1;             // as in latent.py
constexpr size_t SHARED_FLOATS = 16 << 20;  // the most that an op keeps between its two stages
constexpr int MIN_HEADS = 16;               // fewer would not repay widening the vectors
constexpr int BAND_ROWS = 4 * TILE_ROWS;    // in one task of head_linear

// Returns the end of the segment that begins at `first`. Segments grow, so that a long context has few of them.
int segment_end(int first) { return first + std::max<int>(2 * LATENT_SPAN, std::bit_floor(unsigned(first)) / 8); }

template <class T>
T* room_for(size_t count, std::vector<CacheLine>& lines) {
  lines.resize(std::max<size_t>(lines.size(), ceil_div(count * sizeof(T), sizeof(CacheLine)) + 1));
  return reinterpret_cast<T*>(lines.data());
}

// Returns this thread's own memory, which lasts until it asks again.
template <class T>
T* scratch(size_t count) {
  thread_local std::vector<CacheLine> lines;
  return room_for<T>(count, lines);
}

size_t padded_scores(int length) { return ceil_div(length, LATENT_TILE) * size_t(LATENT_TILE); }

// Writes the positions of the `count` highest of more than `count` scores, in ascending order.
void pick_highest(float* scores, int length, int count, float* spare, int32_t* out) {
  for (int i = 0; i < length; i++) spare[i] = scores[i] = std::isnan(scores[i]) ? -INFINITY : scores[i];
  std::nth_element(spare, spare + count - 1, spare + length, std::greater());
  float lowest = spare[count - 1];
  int ties = std::count(spare, spare + count, lowest);
  for (int i = 0; i < length; i++)
    if (scores[i] > lowest || (scores[i] == lowest && ties-- > 0)) *out++ = i;
}

}  // namespace

void LatentProgram::use(const Rotation& rotation, int width) {
  require(rotation.first >= 0 && rotation.first + rotation.rotary_dim <= width && rotation.rotary_dim % 2 == 0,
          "the rotated columns are odd in number, or outside the head");
  program_.max_positions_ = std::min(program_.max_positions_, rotation.positions);
  program_.max_rotations_ = std::min(program_.max_rotations_, rotation.tables);
}

void LatentProgram::use(const LatentCache& cache, std::initializer_list<Rows> buffers) {
  for (auto& x : buffers) require(!x.selected, "latent attention takes a row for each of the batch's tokens");
  program_.use(buffers);
  program_.max_blocks_[0] = std::min(program_.max_blocks_[0], cache.blocks);
}

int LatentProgram::sequence_of(int row) const {
  auto starts = program_.batch_.starts;
  return std::upper_bound(starts.begin(), starts.end(), row) - starts.begin() - 1;
}

size_t LatentProgram::slot_of(int row) const {
  int position = program_.batch_.positions[row];
  return size_t(program_.batch_.table(sequence_of(row), false)[position / BLOCK]) * BLOCK + position % BLOCK;
}

void LatentProgram::rotate(const Rotation& rotation, int row, float* head) const {
  const Batch& batch = program_.batch_;
  size_t entry = size_t(batch.rotations[sequence_of(row)]) * rotation.positions + batch.positions[row];
  float* x = head + rotation.first;
  int dim = rotation.rotary_dim;
  program_.kernels_.rotate(x, rotation.angles + entry * dim, dim / 2, rotation.interleaved, dim, x);
}

void LatentProgram::rotate_heads(Rows x, int heads, const Rotation& rotation) {
  require(heads > 0 && x.width % heads == 0 && !x.selected, "rotate_heads: the activations do not match the heads");
  use(rotation, x.width / heads);
  program_.use({x});
  program_.each_row("store_kv", x, [=, this](int row) {
    for (int head = 0; head < heads; head++) rotate(rotation, row, x[row] + head * (x.width / heads));
  });
}

void LatentProgram::store_latent(Rows x, int first, const LatentNorm& norm, const Rotation& rotation, const LatentCache& cache) {
  int size = norm.weight.size();
  require(first >= 0 && first + cache.width <= x.width, "store_latent: the columns are outside the activations");
  require(size <= cache.width && (norm.bias.empty() || int(norm.bias.size()) == size), "store_latent: the norm does not match the cache");
  use(rotation, cache.width);
  use(cache, {x});
  program_.each_row("store_kv", x, [=, this](int row) {
    float* vector = scratch<float>(cache.width);
    std::copy_n(x[row] + first, cache.width, vector);
    if (norm.bias.empty())
      program_.kernels_.add_norm(nullptr, vector, norm.weight.data(), norm.eps, size, vector);
    else
      kernels_.layer_norm(vector, norm.weight.data(), norm.bias.data(), norm.eps, size);
    rotate(rotation, row, vector);
    kernels_.store(cache, slot_of(row), vector, size);
  });
}

void LatentProgram::store_rows(Rows x, int first, const LatentCache& cache, bool ahead) {
  require(first >= 0 && first + cache.width <= x.width, "store_rows: the columns are outside the activations");
  require(cache.item_bytes > 1, "store_rows: the cache must be of floats");
  require(x.selected == ahead, "store_rows: it stores the logit rows ahead, and the batch's tokens otherwise");
  use(cache, {});
  program_.use({x});
  program_.each_row("store_kv", x, [=, this](int row) {
    size_t slot = ahead ? slot_of(program_.batch_.logit_rows[row]) + 1 : slot_of(row);
    if (!ahead || slot % BLOCK) kernels_.store(cache, slot, x[row] + first, cache.width);
  });
}

void LatentProgram::load_rows(const LatentCache& cache, int first, Rows out) {
  require(first >= 0 && first + cache.width <= out.width, "load_rows: the columns are outside the activations");
  require(cache.item_bytes > 1, "load_rows: the cache must be of floats");
  use(cache, {out});
  program_.each_row("embed", out, [=, this](int row) {
    std::fill_n(out[row], out.width, 0.f);
    kernels_.load(cache, slot_of(row), out[row] + first);
  });
}

// Each head's rows are multiplied as a matrix of their own. A matmul reads whole strips, so where those would pass the
// end of the weights, that matrix begins some panels early.
void LatentProgram::head_linear(Rows x, const Matrix& matrix, int heads, Rows out) {
  require(matrix.format <= Format::bf16 && !matrix.bias, "head_linear: the matrix must be of floats, with no bias");
  require(heads > 0 && x.width % heads == 0 && out.width % heads == 0, "head_linear: the activations do not match the heads");
  int head_dim = x.width / heads, outputs = out.width / heads, head_rows = ceil_div(outputs, PANEL) * PANEL;
  require(matrix.columns <= head_dim && matrix.rows == heads * head_rows, "head_linear: the activations do not match the matrix");
  program_.use({x, out});
  const Kernels& kernels = program_.kernels_;
  size_t weight_bytes = size_t(matrix.groups) * GROUP * (matrix.format == Format::f32 ? 4 : 2);  // of one row
  size_t prepared_floats = BAND_ROWS * kernels.prepared_bytes(matrix) / sizeof(float);
  int last_start = (ceil_div(matrix.rows, STRIP) - ceil_div(outputs, STRIP)) * STRIP;
  auto bands = [=, this] { return ceil_div(program_.count(x), BAND_ROWS); };
  program_.stages_.push_back({"linear", [=] { return heads * bands(); }, [=, this, &kernels](int task) {
    int head = task / bands(), first = task % bands() * BAND_ROWS, rows = std::min(BAND_ROWS, program_.count(x) - first);
    int start = std::min(head * head_rows, last_start), skipped = head * head_rows - start;
    Matrix own = matrix;
    own.data += start * weight_bytes, own.rows = skipped + outputs;
    float *memory = scratch<float>(prepared_floats + size_t(rows) * own.rows), *results = memory + prepared_floats;
    auto* prepared = reinterpret_cast<uint8_t*>(memory);
    for (int row = 0; row < rows; row++) kernels.prepare(own, x[first + row] + head * head_dim, row, prepared);
    kernels.multiply(own, prepared, rows, 0, ceil_div(own.rows, STRIP), results);
    for (int row = 0; row < rows; row++) std::copy_n(results + row * own.rows + skipped, outputs, out[first + row] + head * outputs);
  }});
}

// Returns the function that counts an op's tasks. The first op of each shape also makes the batch's schedule there.
std::function<int()> LatentProgram::scheduled(Shape shape) {
  auto [entry, is_first] = schedules_.try_emplace(shape);
  return [this, shape, &schedule = entry->second, is_first = is_first] {
    if (is_first) cut_tiles(shape, schedule), cut_tasks(shape, schedule);
    return int(schedule.tasks.size());
  };
}

// Tokens share a tile only if they read the same vectors. Tiles are smaller when the threads would be short of work.
void LatentProgram::cut_tiles(Shape shape, Schedule& schedule) const {
  const Batch& batch = program_.batch_;
  int heads = std::max(1, std::get<0>(shape)), most = std::get<2>(shape);
  bool alone = !std::get<0>(shape) || most < INT_MAX;
  auto length = [&](int row) { return std::min(most, batch.positions[row] + 1); };
  size_t pieces = 0;
  for (size_t row = 0; row < batch.tokens.size(); row++) pieces += size_t(heads) * ceil_div(length(row), segment_end(0));
  int size = std::clamp<size_t>(pieces / program_.pool_.threads(), MIN_HEADS, LATENT_QUERIES);
  schedule.tiles.clear();
  for (int sequence = 0; sequence + 1 < int(batch.starts.size()); sequence++) {
    for (int row = batch.starts[sequence], next; row < batch.starts[sequence + 1]; row = next) {
      next = alone ? row + 1 : batch.starts[sequence + 1];
      int first = row * heads, end = next * heads;
      for (int left = ceil_div(end - first, size); left; left--) {
        int count = ceil_div(end - first, left);
        schedule.tiles.push_back({sequence, first, count, length((first + count - 1) / heads), -1});
        first += count;
      }
    }
  }
}

// A tile that is a large part of the batch's work has its segments shared between tasks, as far as memory allows.
void LatentProgram::cut_tasks(Shape shape, Schedule& schedule) {
  auto work = [](const QueryTile& tile) { return size_t(tile.count) * tile.length; };
  std::sort(schedule.tiles.begin(), schedule.tiles.end(), [&](auto& a, auto& b) { return work(a) > work(b); });
  size_t total = 0, floats = 0;
  for (auto& tile : schedule.tiles) total += work(tile);
  int threads = program_.pool_.threads();
  size_t share = threads > 1 ? total / (8 * threads) : total;
  bool indexes = !std::get<0>(shape);
  schedule.tasks.clear(), schedule.split.clear();
  for (int i = 0; i < int(schedule.tiles.size()); i++) {
    QueryTile& tile = schedule.tiles[i];
    size_t each = indexes ? 0 : tile.count * partial_floats(std::get<1>(shape)), needed = indexes ? padded_scores(tile.length) : 0;
    for (int first = 0; first < tile.length; first = segment_end(first)) needed += each;
    if (work(tile) <= share || tile.length <= segment_end(0) || floats + needed > SHARED_FLOATS) {
      schedule.tasks.push_back({i, 0, tile.length, 0});
      continue;
    }
    tile.shared = floats;
    schedule.split.push_back(i);
    size_t place = floats;
    for (int first = 0; first < tile.length; first = segment_end(first), place += each) {
      int end = std::min(tile.length, segment_end(first));
      if (first && size_t(tile.count) * (end - schedule.tasks.back().first) <= share)
        schedule.tasks.back().end = end;
      else
        schedule.tasks.push_back({i, first, end, place});
    }
    floats += needed;
  }
  room_for<float>(floats, shared_);
}

void LatentProgram::pick_positions(Rows q, Rows weights, const LatentCache& cache, Rows out) {
  int heads = weights.width, count = out.width;
  require(heads > 0 && q.width == heads * cache.width, "pick_positions: the queries do not match the weights and the cache");
  require(count > 0, "pick_positions: at least one position must be picked");
  require(cache.item_bytes > 1, "pick_positions: the cache must be of floats");
  use(cache, {q, weights, out});
  Shape shape{0, 0, INT_MAX};
  auto tasks = scheduled(shape);
  const Schedule& schedule = schedules_[shape];
  auto shared = [this](const QueryTile& tile) { return reinterpret_cast<float*>(shared_.data()) + tile.shared; };
  auto pick = [=](const QueryTile& tile, float* scores, float* spare) {
    auto* picks = reinterpret_cast<int32_t*>(out[tile.first]);
    if (tile.length > count) return pick_highest(scores, tile.length, count, spare, picks);
    for (int i = 0; i < count; i++) picks[i] = i < tile.length ? i : NO_POSITION;
  };

  program_.stages_.push_back({"attention", tasks, [=, this, &schedule](int number) {
    const Task& task = schedule.tasks[number];
    const QueryTile& tile = schedule.tiles[task.tile];
    float* scores = tile.shared < 0 ? scratch<float>(2 * padded_scores(tile.length)) : shared(tile);
    LatentContext context{cache, program_.batch_.table(tile.sequence, false), nullptr};
    if (tile.length > count) kernels_.index(context, q[tile.first], weights[tile.first], heads, task.first, task.end, scores);
    if (tile.shared < 0) pick(tile, scores, scores + padded_scores(tile.length));
  }});
  program_.stages_.push_back({"attention", [&schedule] { return int(schedule.split.size()); }, [=, &schedule](int number) {
    const QueryTile& tile = schedule.tiles[schedule.split[number]];
    pick(tile, shared(tile), scratch<float>(tile.length));
  }});
}

void LatentProgram::attention(Rows absorbed, Rows q, int heads, const LatentCache& cache, float scale, const Rows* picks, Rows out) {
  require(heads > 0 && absorbed.width % heads == 0 && q.width % heads == 0 && out.width == absorbed.width,
          "latent_attention: the activations do not match the heads");
  int rank = absorbed.width / heads, head_dim = q.width / heads, rotated = cache.width - rank;
  require(rank > 0 && rotated >= 0 && rotated <= head_dim, "latent_attention: the queries do not match the cache");
  require(!picks || picks->width > 0, "latent_attention: at least one position must be picked");
  Rows picked = picks ? *picks : Rows{nullptr, out.capacity, INT_MAX, false};
  use(cache, {absorbed, q, picked, out});
  Shape shape{heads, rank, picked.width};
  auto tasks = scheduled(shape);
  const Schedule& schedule = schedules_[shape];
  size_t stride = partial_floats(rank);
  auto shared = [this](size_t place) { return reinterpret_cast<float*>(shared_.data()) + place; };
  auto visible = [=, this](int query) { return std::min(picked.width, program_.batch_.positions[query / heads] + 1); };
  auto finish = [=](int query, const float* partial) {
    float *own = out.data + size_t(query) * rank, factor = 1 / partial[PARTIAL_SUM];
    for (int i = 0; i < rank; i++) own[i] = partial[PARTIAL_VALUES + i] * factor;
  };

  program_.stages_.push_back({"attention", tasks, [=, this, &schedule](int number) {
    const Task& task = schedule.tasks[number];
    const QueryTile& tile = schedule.tiles[task.tile];
    LatentContext context{cache, program_.batch_.table(tile.sequence, false), nullptr};
    if (picked.data) {
      int row = tile.first / heads, position = program_.batch_.positions[row];
      context.picks = reinterpret_cast<const int32_t*>(picked[row]);
      require(std::all_of(context.picks + task.first, context.picks + task.end, [=](int pick) { return pick >= 0 && pick <= position; }),
              "latent_attention: a picked position is out of range");
    }
    LatentQuery queries[LATENT_QUERIES];
    for (int i = 0; i < tile.count; i++) {
      size_t query = tile.first + i;
      queries[i] = {absorbed.data + query * rank, q.data + (query + 1) * head_dim - rotated, visible(query)};
    }
    size_t floats = tile.count * stride;
    float *totals = tile.shared < 0 ? scratch<float>(2 * floats) : shared(task.shared), *partials = totals;
    for (int first = task.first; first < task.end; first = segment_end(first)) {
      kernels_.attend(context, queries, tile.count, rank, scale, first, std::min(task.end, segment_end(first)), partials);
      for (int i = 0; tile.shared < 0 && first && i < tile.count; i++)
        if (queries[i].visible > first) kernels_.merge(partials + i * stride, rank, totals + i * stride);
      partials = (tile.shared < 0 ? totals : partials) + floats;
    }
    for (int i = 0; tile.shared < 0 && i < tile.count; i++) finish(tile.first + i, totals + i * stride);
  }});

  constexpr int PARTS = 4;  // the tasks that merge one tile's queries
  program_.stages_.push_back({"attention", [&schedule] { return PARTS * int(schedule.split.size()); }, [=, this, &schedule](int number) {
    const QueryTile& tile = schedule.tiles[schedule.split[number / PARTS]];
    for (int i = number % PARTS; i < tile.count; i += PARTS) {
      float *total = shared(tile.shared + i * stride), *partial = total;
      for (int first = segment_end(0); first < visible(tile.first + i); first = segment_end(first))
        kernels_.merge(partial += tile.count * stride, rank, total);
      finish(tile.first + i, total);
    }
  }});
}

}  // namespace shardline
