#pragma once

#include <string>

namespace warploom::cuda {

/// The text of "generated/wgmma.cuh": Wgmma<N> for every width N. Inline assembly must name each
/// accumulator register, which no template can do.
std::string wgmma_instructions();

}  // namespace warploom::cuda
