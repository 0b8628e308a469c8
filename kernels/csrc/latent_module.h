// The part of the Python module that binds latent attention. module.cpp's rules on arrays hold here too.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "latent_program.h"

namespace shardline {

inline void bind_latent(nanobind::module_& m) {
  namespace nb = nanobind;
  using namespace nb::literals;

  nb::class_<LatentCache>(m, "LatentCache").def(
      "__init__",
      [](LatentCache* self, nb::ndarray<nb::ndim<3>, nb::c_contig, nb::device::cpu> data, int width) {
        int item_bytes = data.itemsize(), padded_width = data.shape(2) - (item_bytes == 1 ? LATENT_SCALE_BYTES : 0);
        require(width > 0 && data.shape(1) == BLOCK && padded_width == ceil_div(width, PANEL) * PANEL,
                "the latent cache's shape does not match its width");
        *self = {data.data(), item_bytes, int(data.shape(0)), width, padded_width};
      },
      "data"_a.noconvert(), "width"_a);

  nb::class_<Rotation>(m, "Rotation").def(
      "__init__",
      [](Rotation* self, nb::ndarray<const float, nb::ndim<3>, nb::c_contig, nb::device::cpu> rope, int first, bool interleaved) {
        *self = {rope.data(), int(rope.shape(0)), int(rope.shape(1)), int(rope.shape(2)), first, interleaved};
      },
      "rope"_a.noconvert(), "first"_a, "interleaved"_a);

  nb::class_<LatentNorm>(m, "LatentNorm").def(nb::init<std::vector<float>, std::vector<float>, float>());

  nb::class_<LatentProgram>(m, "LatentProgram")
      .def(nb::init<Program&>(), nb::keep_alive<1, 2>())
      .def("rotate_heads", &LatentProgram::rotate_heads)
      .def("store_latent", &LatentProgram::store_latent)
      .def("store_rows", &LatentProgram::store_rows)
      .def("load_rows", &LatentProgram::load_rows)
      .def("head_linear", &LatentProgram::head_linear)
      .def("pick_positions", &LatentProgram::pick_positions)
      .def("attention", &LatentProgram::attention, "absorbed"_a, "q"_a, "heads"_a, "cache"_a, "scale"_a, "picks"_a.none(), "out"_a);
}

}  // namespace shardline
