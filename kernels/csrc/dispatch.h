// Which instruction sets this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

namespace shardline {

extern const Kernels portable, avx2, avx512, avx512_vnni, avx512_bf16;

// The best comes first.
inline std::vector<std::pair<std::string, const Kernels*>> instruction_sets() {
  std::vector<std::pair<std::string, const Kernels*>> found;
#if defined(__x86_64__)
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
#if defined(SHARDLINE_EMULATE_AVX512)
  has_avx512 = has_vnni = has_bf16 = has_avx2;
#endif
  if (has_bf16) found.emplace_back("avx512-bf16", &avx512_bf16);
  if (has_vnni) found.emplace_back("avx512-vnni", &avx512_vnni);
  if (has_avx512) found.emplace_back("avx512", &avx512);
  if (has_avx2) found.emplace_back("avx2", &avx2);
#endif
  found.emplace_back("portable", &portable);
  return found;
}

}  // namespace shardline
