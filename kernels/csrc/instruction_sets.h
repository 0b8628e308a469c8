// Chooses among the builds of the kernels at run time. Like kernels.h, this header holds only plain data.
#pragma once

#include "kernels.h"

namespace shardline {

// The matmuls of an instruction set that takes all of its other kernels from an older one's build.
struct Matmuls {
  decltype(Kernels::multiply) multiply;
  decltype(Kernels::multiply_only) multiply_only;
};

struct InstructionSet {
  const char* name;
  Kernels kernels;
};

// Returns the instruction sets that this process can run, the best first, and then one whose name is null.
const InstructionSet* instruction_sets();

// Each processor's builds exist only there.
extern const Kernels portable;
extern const Kernels avx2, avx512, avx512_vnni, avx512_bf16;
extern const Matmuls avx512_amx;
extern const Kernels arm_dotprod;
extern const Matmuls arm_i8mm;

}  // namespace shardline
