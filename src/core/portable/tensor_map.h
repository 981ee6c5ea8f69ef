#pragma once

#include "core/portable/base.h"

namespace warploom {

/// The driver's CUtensorMap: how TMA finds a box of a tensor.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace warploom
