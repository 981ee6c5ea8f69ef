#pragma once

#include <vector>

#include "warploom/context.h"

namespace warploom::cpu {

/// What this host can run, best first.
std::vector<InstructionSet> host_instruction_sets();

/// "baseline", "avx2", "avx512" or "avx512_bf16".
const char* name_of(InstructionSet set);

/// The best set, or the one that `settings` forces. Throws if the host lacks it.
InstructionSet choose_instruction_set(const Settings& settings);

/// A table of functions. The sources that are compiled once for each set define its members.
template <class Table, InstructionSet kSet>
const Table& compiled_for();

template <class Table>
const Table& compiled_for(InstructionSet set) {
  switch (set) {
#ifdef __x86_64__
    case InstructionSet::kAvx512Bf16:
      return compiled_for<Table, InstructionSet::kAvx512Bf16>();
    case InstructionSet::kAvx512:
      return compiled_for<Table, InstructionSet::kAvx512>();
    case InstructionSet::kAvx2:
      return compiled_for<Table, InstructionSet::kAvx2>();
#endif
    default:
      return compiled_for<Table, InstructionSet::kBaseline>();
  }
}

}  // namespace warploom::cpu
