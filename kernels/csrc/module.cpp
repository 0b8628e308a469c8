// The Python module. Arrays are numpy views and are never converted, because a write to a copy would be lost.
// A Program keeps raw pointers: the Python side keeps their owners alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "instruction_sets.h"
#include "interleave.h"
#include "latent_module.h"
#include "program.h"
#include "sampling.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace shardline;

namespace {

template <class T, int DIMENSIONS>
using Array = nb::ndarray<T, nb::ndim<DIMENSIONS>, nb::c_contig, nb::device::cpu>;
using Indices = Array<const int32_t, 1>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

const Kernels& find_kernels(const std::string& name) {
  for (auto* set = instruction_sets(); set->name; set++)
    if (set->name == name) return set->kernels;
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

// One instruction set's kernels, and the threads that run them.
struct Processor {
  Processor(const std::string& instruction_set, int threads, bool spin)
      : kernels(find_kernels(instruction_set)), pool(threads, spin) {}
  const Kernels& kernels;
  ThreadPool pool;
};

// A stack that owns the list of its parts.
struct Stack : Matrix {
  explicit Stack(std::vector<Matrix> matrices) : Matrix{}, held(std::move(matrices)) {
    require(!held.empty(), "a stack needs parts");
    format = Format::stack, columns = held[0].columns, parts = held.data(), part_count = held.size();
    for (auto& part : held) {
      require(part.columns == columns && part.format != Format::stack, "a stack's parts do not fit together");
      rows += part.rows;
    }
  }
  std::vector<Matrix> held;
};

void bind_operands(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("any_int4", Format::any_int4)
      .value("any_int4_halves", Format::any_int4_halves)
      .value("any_int5", Format::any_int5)
      .value("any_int6", Format::any_int6)
      .value("any_int8", Format::any_int8)
      .value("k2", Format::k2)
      .value("k3", Format::k3)
      .value("k4", Format::k4)
      .value("k5", Format::k5)
      .value("k6", Format::k6)
      .value("levels", Format::levels)
      .value("k_levels", Format::k_levels)
      .value("mxfp4", Format::mxfp4)
      .value("nvfp4", Format::nvfp4)
      .value("fp8", Format::fp8);
  nb::enum_<Item>(m, "Item")
      .value("i8", Item::i8)
      .value("f16", Item::f16)
      .value("bf16", Item::bf16)
      .value("f32", Item::f32)
      .value("exponent", Item::exponent)
      .value("fp8", Item::fp8);

  nb::class_<Plane>(m, "Plane").def(
      "__init__",
      [](Plane* self, nb::ndarray<nb::ndim<3>, nb::c_contig, nb::device::cpu> data, Item item, int phase, int shift) {
        *self = {static_cast<const uint8_t*>(data.data()), item, int(data.shape(1)), phase, shift};
      },
      "data"_a.noconvert(), "item"_a, "phase"_a, "shift"_a);

  nb::class_<Matrix>(m, "Matrix").def(
      "__init__",
      [](Matrix* self, Format format, Array<const uint8_t, 3> data, std::optional<Array<const float, 1>> bias, int rows,
         int columns, int lead, std::map<std::string, Plane> planes, std::optional<Indices> sources,
         std::vector<int8_t> levels) {
        require(levels.empty() || levels.size() == sizeof self->levels, "a table has 16 levels");
        *self = {.format = format,
                 .data = data.data(),
                 .bias = bias ? bias->data() : nullptr,
                 .rows = rows,
                 .columns = columns,
                 .lead = lead,
                 .groups = int(data.shape(1)),
                 .scales = planes["scales"],
                 .zeros = planes["zeros"],
                 .minimums = planes["minimums"],
                 .scale_units = planes["scale_units"],
                 .minimum_units = planes["minimum_units"],
                 .sources = sources ? sources->data() : nullptr,
                 .has_levels = !levels.empty()};
        std::copy(levels.begin(), levels.end(), self->levels);
      },
      "format"_a, "data"_a.noconvert(), "bias"_a.noconvert().none(), "rows"_a, "columns"_a, "lead"_a, "planes"_a,
      "sources"_a.noconvert().none(), "levels"_a);
  nb::class_<Stack, Matrix>(m, "Stack").def(nb::init<std::vector<Matrix>>(), "parts"_a);

  nb::class_<Cache>(m, "Cache").def(
      "__init__",
      [](Cache* self, nb::ndarray<nb::ndim<5>, nb::c_contig, nb::device::cpu> data, int head_dim) {
        require(head_dim <= MAX_HEAD_DIM && head_dim % 2 == 0, "the head size must be even and at most 512");
        int item_bytes = data.itemsize(), padded_dim = data.shape(4) - (item_bytes == 1 ? SCALE_BYTES : 0);
        *self = {data.data(), item_bytes, int(data.shape(1)), int(data.shape(0)), head_dim, padded_dim};
      },
      "data"_a.noconvert(), "head_dim"_a);

  nb::class_<Scoring>(m, "Scoring").def(nb::init<float, int, bool, float, bool, int>());
  nb::class_<Activation>(m, "Activation").def(nb::init<std::string, bool, float, float>());
  using Floats = std::vector<float>;
  nb::class_<DeltaRule>(m, "DeltaRule").def(nb::init<int, int, int, Floats, Floats>());
  nb::class_<Ssm>(m, "Ssm").def(nb::init<int, int, int, Floats, Floats, Floats, std::tuple<float, float>>());
  nb::class_<State>(m, "State").def(
      "__init__", [](State* self, Array<float, 2> data) { *self = {data.data(), int(data.shape(0)), data.shape(1)}; },
      "data"_a.noconvert());
  nb::class_<RouterRule>(m, "RouterRule").def(nb::init<int, bool, bool, Floats, int, int, Floats, bool>());

  nb::class_<Rows>(m, "Rows").def(
      "__init__",
      [](Rows* self, Array<float, 2> data, bool selected) {
        *self = {data.data(), int(data.shape(0)), int(data.shape(1)), selected};
      },
      "data"_a.noconvert(), "selected"_a);
}

template <class Lane>
void bind_interleave(nb::module_& m) {
  m.def(
      "interleave",
      [](const nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu>& rows, const Array<Lane, 3>& panels,
         size_t first) {
        size_t count = rows.shape(0), lanes = panels.shape(1);
        require(rows.shape(1) == lanes * sizeof(Lane) && rows.stride(1) == 1, "interleave: the rows' bytes do not fit");
        require(panels.shape(2) == PANEL && first + count <= panels.shape(0) * PANEL, "interleave: too many rows");
        Interleaver<Lane>::copy(rows.data(), rows.stride(0), count, lanes, first, panels.data());
      },
      "rows"_a.noconvert(), "panels"_a.noconvert(), "first"_a, Unlocked());
}

void bind_processor(nb::module_& m) {
  nb::class_<Processor>(m, "Processor")
      .def(nb::init<const std::string&, int, bool>(), "instruction_set"_a, "threads"_a, "spin"_a)
      .def(
          "resize", [](Processor& self, int threads, bool spin) { self.pool.resize(threads, spin); }, "threads"_a,
          "spin"_a, Unlocked())
      .def(
          "sample",
          [](Processor& self, Array<const float, 2> logits,
             std::vector<std::tuple<float, int, double, float, uint64_t>> specs) {
            require(specs.size() == logits.shape(0), "sample: one SampleSpec is needed for each row");
            std::vector<int> tokens(specs.size());
            self.pool.parallel_for(specs.size(), [&](int row) {
              auto [temperature, top_k, top_p, min_p, key] = specs[row];
              tokens[row] = sample(self.kernels, &logits(row, 0), logits.shape(1), {temperature, top_k, top_p, min_p, key});
            });
            return tokens;
          },
          "logits"_a.noconvert(), "specs"_a, Unlocked())
      .def(
          "log_sum_exp",
          [](Processor& self, Array<const float, 2> logits) {
            std::vector<double> sums(logits.shape(0));
            self.pool.parallel_for(sums.size(), [&](int row) {
              sums[row] = log_sum_exp(self.kernels, &logits(row, 0), logits.shape(1));
            });
            return sums;
          },
          "logits"_a.noconvert(), Unlocked())
      .def(
          "read_memory",
          [](Processor& self, Array<const uint8_t, 1> memory, int streams, bool prefetch) {
            constexpr size_t TASK = 4 << 20;
            self.pool.parallel_for(memory.size() / TASK, [&](int task) {
              self.kernels.read_memory(memory.data() + task * TASK, TASK, streams, prefetch);
            });
            return memory.size() / TASK * TASK;
          },
          "memory"_a.noconvert(), "streams"_a, "prefetch"_a, Unlocked())
      .def(
          "multiply_only",
          [](Processor& self, Format format, int rounds) {
            std::atomic<double> operations = 0;
            self.pool.parallel_for(self.pool.threads(), [&](int) { operations += self.kernels.multiply_only(format, rounds); });
            return operations.load();
          },
          "format"_a, "rounds"_a, Unlocked())
      .def(
          "quantize",
          [](Processor& self, Array<const float, 2> weights, int bits, int group, Array<int8_t, 2> values,
             Array<uint16_t, 2> scales) {
            require((bits == 4 || bits == 8) && (group == 32 || group == 64 || group == 128), "quantize: unknown scheme");
            self.pool.parallel_for(weights.shape(0), [&](int row) {
              self.kernels.quantize(&weights(row, 0), weights.shape(1), bits, group, &values(row, 0), &scales(row, 0));
            });
          },
          "weights"_a.noconvert(), "bits"_a, "group"_a, "values"_a.noconvert(), "scales"_a.noconvert(), Unlocked());
}

void bind_group(nb::module_& m) {
  nb::exception<PeerLost>(m, "PeerLost", PyExc_ConnectionError);
  nb::class_<Group>(m, "Group")
      .def_static("bytes", &Group::bytes, "size"_a)
      .def(
          "__init__",
          [](Group* self, Array<uint8_t, 1> memory, int rank, int size, double timeout_seconds, bool spin) {
            require(rank >= 0 && rank < size && memory.size() >= Group::bytes(size), "the mapping does not fit the group");
            new (self) Group(memory.data(), rank, size, timeout_seconds, spin);
          },
          "memory"_a.noconvert(), "rank"_a, "size"_a, "timeout_seconds"_a, "spin"_a, nb::keep_alive<1, 2>())
      .def(
          "all_reduce", [](Group& self, Array<float, 2> x) { self.all_reduce(x.data(), x.size()); }, "x"_a.noconvert(),
          Unlocked())
      .def(
          "gather",
          [](Group& self, Array<const float, 2> x, std::vector<int> widths, Array<float, 2> out) {
            self.gather(x.data(), x.shape(0), widths, out.data());
          },
          "x"_a.noconvert(), "widths"_a, "out"_a.noconvert(), Unlocked())
      .def("abort", &Group::abort)
      .def_prop_ro("rounds", &Group::rounds)
      .def_rw("spin", &Group::spin);
}

void bind_program(nb::module_& m) {
  using Norm = Array<const float, 1>;
  m.attr("NO_MATRIX") = Matrix{};
  nb::class_<Program>(m, "Program")
      .def(
          "__init__", [](Program* self, Processor& processor) { new (self) Program(processor.kernels, processor.pool); },
          "processor"_a, nb::keep_alive<1, 2>())
      .def("embed", &Program::embed)
      .def("embed_images", &Program::embed_images)
      .def(
          "add_norm",
          [](Program& self, const Rows* x, Rows residual, Array<const float, 1> weight, float eps, Rows out) {
            require(int(weight.size()) == out.width, "add_norm: the weight does not match the activations");
            self.add_norm(x, residual, weight.data(), eps, out);
          },
          "x"_a.none(), "residual"_a, "weight"_a.noconvert(), "eps"_a, "out"_a)
      .def(
          "add_layer_norm",
          [](Program& self, const Rows* x, Rows residual, Norm weight, std::optional<Norm> bias, float eps, Rows out) {
            require(int(weight.size()) == out.width && (!bias || bias->size() == weight.size()),
                    "add_layer_norm: the weight or the bias does not match the activations");
            self.add_layer_norm(x, residual, weight.data(), bias ? bias->data() : nullptr, eps, out);
          },
          "x"_a.none(), "residual"_a, "weight"_a.noconvert(), "bias"_a.noconvert().none(), "eps"_a, "out"_a)
      .def(
          "add_table_rows",
          [](Program& self, Rows x, Array<const float, 2> table, int column) {
            require(int(table.shape(1)) == x.width, "add_table_rows: the table does not match the activations");
            self.add_table_rows(x, {table.data(), table.size()}, column);
          },
          "x"_a, "table"_a.noconvert(), "column"_a)
      .def("linear", &Program::linear)
      .def("scale", &Program::scale)
      .def(
          "scale_by_position",
          [](Program& self, Rows x, Array<const float, 1> factors) { self.scale_by_position(x, {factors.data(), factors.size()}); },
          "x"_a, "factors"_a.noconvert())
      .def("softcap", &Program::softcap)
      .def("copy_columns", &Program::copy_columns)
      .def("add", &Program::add)
      .def("qk_squares", &Program::qk_squares)
      .def(
          "norm_columns",
          [](Program& self, Rows x, int first, Norm weight, Rows squares, int column, int count, float eps) {
            self.norm_columns(x, first, {weight.data(), weight.size()}, squares, column, count, eps);
          },
          "x"_a, "first"_a, "weight"_a.noconvert(), "squares"_a, "column"_a, "count"_a, "eps"_a)
      .def(
          "store_kv",
          [](Program& self, Rows qkv, Array<const float, 3> rope, std::vector<int> axes, const Cache& cache,
             std::optional<Norm> query, std::optional<Norm> key, float eps, bool value_norm, bool interleaved, int kv_parts, Rows q) {
            require(!query || (key && int(query->size()) == cache.head_dim && key->size() == query->size()),
                    "store_kv: the norms do not match the cache");
            Rotary rotary{rope.data(), int(rope.shape(0)), int(rope.shape(1)), int(rope.shape(2)),
                          query ? query->data() : nullptr, query ? key->data() : nullptr, eps, value_norm, interleaved, axes};
            self.store_kv(qkv, rotary, cache, kv_parts, q);
          },
          "qkv"_a, "rope"_a.noconvert(), "axes"_a, "cache"_a, "query"_a.noconvert().none(), "key"_a.noconvert().none(),
          "eps"_a, "value_norm"_a, "interleaved"_a, "kv_parts"_a, "q"_a)
      .def("use_window_tables", &Program::use_window_tables)
      .def("attention", &Program::attention)
      .def("act_and_mul", &Program::act_and_mul)
      .def("experts", &Program::experts, "x"_a, "scores"_a, "gate_ups"_a, "downs"_a, "rule"_a,
           "shared"_a.none(), "activation"_a, "out"_a)
      .def(
          "causal_conv",
          [](Program& self, Rows x, Array<const float, 2> weights, std::optional<Norm> bias, bool silu, const State& state, Rows out) {
            require(int(weights.shape(1)) == out.width && (!bias || bias->size() == weights.shape(1)),
                    "causal_conv: the weight, the bias and the output differ in their channels");
            self.causal_conv(x, {weights.data(), bias ? bias->data() : nullptr, int(weights.shape(0)), silu}, state, out);
          },
          "x"_a, "weights"_a.noconvert(), "bias"_a.noconvert().none(), "silu"_a, "state"_a, "out"_a)
      .def("gated_delta", &Program::gated_delta)
      .def("selective_scan", &Program::selective_scan)
      .def("gate", &Program::gate)
      .def(
          "group_norm",
          [](Program& self, Rows x, Norm weight, int size, float eps) { self.group_norm(x, {weight.data(), weight.size()}, size, eps); },
          "x"_a, "weight"_a.noconvert(), "size"_a, "eps"_a)
      .def("adapt", &Program::adapt)
      .def("adapt_embedding", &Program::adapt_embedding)
      .def("adapt_logits", &Program::adapt_logits)
      .def("select", &Program::select)
      .def("all_reduce", &Program::all_reduce, nb::keep_alive<1, 2>())
      .def("gather", &Program::gather, nb::keep_alive<1, 2>())
      .def("collective", &Program::collective)
      .def(
          "run",
          [](Program& self, Indices tokens, Indices positions, Indices starts, Array<const int32_t, 2> tables,
             Indices logit_rows, Indices adapters, Indices rotations, std::optional<Array<const int32_t, 2>> windows,
             std::optional<Indices> sources, std::optional<Indices> targets, std::optional<Array<const int32_t, 2>> rope_positions,
             std::optional<Indices> horizons, std::optional<Indices> image_rows, std::optional<Array<const float, 2>> images,
             std::optional<Array<const int32_t, 2>> table_rows) {
            auto span = [](auto& array) { return std::span(array.data(), array.size()); };
            auto given = [&](auto& array) { return array ? span(*array) : decltype(span(*array))(); };
            self.run({span(tokens), span(positions), span(starts), span(tables), span(logit_rows), span(adapters),
                      span(rotations), given(windows), given(sources), given(targets), given(rope_positions), given(horizons),
                      given(image_rows), given(table_rows), given(images), int(tables.shape(1)), images ? int(images->shape(1)) : 0});
          },
          "tokens"_a.noconvert(), "positions"_a.noconvert(), "starts"_a.noconvert(), "tables"_a.noconvert(),
          "logit_rows"_a.noconvert(), "adapters"_a.noconvert(), "rotations"_a.noconvert(),
          "window_tables"_a.noconvert().none(), "state_sources"_a.noconvert().none(), "state_targets"_a.noconvert().none(),
          "rope_positions"_a.noconvert().none(), "horizons"_a.noconvert().none(), "image_rows"_a.noconvert().none(),
          "image_embeddings"_a.noconvert().none(),
          "table_rows"_a.noconvert().none(), Unlocked())
      .def("profile", &Program::profile, "on"_a);
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a rank exits with its threads still inside a step
  m.attr("PANEL") = PANEL;
  m.attr("STRIP") = STRIP;
  m.attr("GROUP") = GROUP;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (auto* set = instruction_sets(); set->name; set++) names.push_back(set->name);
    return names;
  });
  bind_operands(m);
  bind_interleave<uint32_t>(m);
  bind_interleave<uint16_t>(m);
  bind_interleave<uint8_t>(m);
  bind_processor(m);
  bind_group(m);
  bind_program(m);
  bind_latent(m);
}
