#pragma once

#include "warploom/export.h"

namespace warploom {

/// The version of the library that is loaded, as "major.minor.patch".
WARPLOOM_API const char* version();

}  // namespace warploom
