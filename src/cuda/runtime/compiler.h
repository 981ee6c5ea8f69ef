#pragma once

#include <string>

#include "cuda/runtime/kernel.h"
#include "cuda/runtime/nvrtc.h"

namespace warploom::cuda {

/// The kernel's entry and constants, without the flags that are off.
std::string describe(const Kernel& kernel);

/// Needs no GPU. An architecture that NVRTC does not know gets PTX for the newest one before it.
Compiled compile(const Kernel& kernel, int architecture);

/// compile()'s binary, by way of the disk cache.
std::string cached_binary(const Kernel& kernel, int architecture);

}  // namespace warploom::cuda
