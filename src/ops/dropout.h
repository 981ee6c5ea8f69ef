#pragma once

#include "core/portable/dropout.h"
#include "ops/argument.h"
#include "warploom/dropout.h"

namespace warploom {

/// Sets `rate`, and returns the seed's address, or null if nothing is dropped.
const u64* lower_dropout(const Operation& op, const Dropout& dropout, DropoutRate& rate);

}  // namespace warploom
