// Runs matmuls on a processor that has no Python here. It writes the names of its instruction sets on one line. It then
// reads matrices with their activations, as test_emulated_arm.py lays them out, and writes each set's results.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "instruction_sets.h"

using namespace shardline;

namespace {

int number() {
  int32_t value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(2);
  return value;
}

// An empty array is null.
template <class T>
const T* array() {
  size_t bytes = number();
  void* data = bytes ? aligned_alloc(64, (bytes + 63) / 64 * 64) : nullptr;
  if (bytes && fread(data, bytes, 1, stdin) != 1) exit(2);
  return static_cast<const T*>(data);
}

Plane plane() { return {array<uint8_t>(), Item(number()), number(), number(), number()}; }

}  // namespace

int main() {
  for (auto* set = instruction_sets(); set->name; set++) printf("%s ", set->name);
  puts("");
  for (int cases = number(); cases; cases--) {
    Matrix m{Format(number()), array<uint8_t>(), array<float>(), number(), number(), number(), number(),
             plane(), plane(), plane(), plane(), plane(), array<int32_t>()};
    const int8_t* levels = array<int8_t>();
    m.has_levels = levels;
    for (int i = 0; levels && i < 16; i++) m.levels[i] = levels[i];
    int rows = number();
    const float* x = array<float>();
    for (auto* set = instruction_sets(); set->name; set++) {
      const Kernels& kernels = set->kernels;
      std::vector<uint8_t> prepared((rows + TILE_ROWS) * kernels.prepared_bytes(m));
      std::vector<float> out(rows * m.rows);
      for (int row = 0; row < rows; row++) kernels.prepare(m, x + row * m.columns, row, prepared.data());
      for (int strip = 0; strip * STRIP < m.rows; strip++) kernels.multiply(m, prepared.data(), rows, strip, strip + 1, out.data());
      fwrite(out.data(), sizeof(float), out.size(), stdout);
      if (kernels.multiply_only(m.format, 1) <= 0) return 3;
    }
  }
}
