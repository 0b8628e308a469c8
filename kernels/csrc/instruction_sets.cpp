#include "instruction_sets.h"

#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <vector>

namespace shardline {
namespace {

[[maybe_unused]] Kernels with_matmuls(Kernels kernels, const Matmuls& matmuls) {
  kernels.multiply = matmuls.multiply, kernels.multiply_only = matmuls.multiply_only;
  return kernels;
}

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
  bool has_amx = has_bf16 && __builtin_cpu_supports("amx-tile") && __builtin_cpu_supports("amx-int8") && __builtin_cpu_supports("amx-bf16");
  // A process must ask for the tile registers. Linux refuses before 5.16, in some sandboxes, and if a thread has a
  // signal stack that is too small for them. The answer holds for all of the process's threads.
  constexpr long REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  if (has_amx && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0)
    found.push_back({"avx512-amx", with_matmuls(avx512_bf16, avx512_amx)});
  if (has_bf16) found.push_back({"avx512-bf16", avx512_bf16});
  if (has_vnni) found.push_back({"avx512-vnni", avx512_vnni});
  if (has_avx512) found.push_back({"avx512", avx512});
  if (has_avx2) found.push_back({"avx2", avx2});
#elif defined(__aarch64__)
  constexpr unsigned long DOTPROD = 1 << 20, I8MM = 1 << 13;  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack
  bool has_dotprod = getauxval(AT_HWCAP) & DOTPROD;
  if (has_dotprod && getauxval(AT_HWCAP2) & I8MM) found.push_back({"arm-i8mm", with_matmuls(arm_dotprod, arm_i8mm)});
  if (has_dotprod) found.push_back({"arm-dotprod", arm_dotprod});
#endif
  found.push_back({"portable", portable});
  found.push_back({});
  return found;
}

}  // namespace

const InstructionSet* instruction_sets() {
  static auto* found = new std::vector(detect());  // never freed: a rank exits with its threads still inside a step
  return found->data();
}

}  // namespace shardline
