#include "cpu/instruction_set.h"

#include <algorithm>

#include "core/check.h"

namespace warploom::cpu {

std::vector<InstructionSet> host_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  // Every CPU with these two has F16C, whose name not every compiler accepts here.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) sets.push_back(InstructionSet::kAvx512Bf16);
  if (avx512) sets.push_back(InstructionSet::kAvx512);
  if (avx2) sets.push_back(InstructionSet::kAvx2);
#endif
  sets.push_back(InstructionSet::kBaseline);
  return sets;
}

const char* name_of(InstructionSet set) {
  switch (set) {
    case InstructionSet::kBaseline:
      return "baseline";
    case InstructionSet::kAvx2:
      return "avx2";
    case InstructionSet::kAvx512:
      return "avx512";
    case InstructionSet::kAvx512Bf16:
      return "avx512_bf16";
    default:
      return "automatic";
  }
}

InstructionSet choose_instruction_set(const Settings& settings) {
  static const std::vector<InstructionSet> kHost = host_instruction_sets();
  const InstructionSet forced = settings.instruction_set;
  if (forced == InstructionSet::kAutomatic) return kHost.front();
  require(std::find(kHost.begin(), kHost.end(), forced) != kHost.end(),
          "the instruction set is forced to ", name_of(forced), ", but the best this CPU runs is ",
          name_of(kHost.front()));
  return forced;
}

}  // namespace warploom::cpu
