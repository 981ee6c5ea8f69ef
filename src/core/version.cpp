#include "warploom/version.h"

namespace warploom {

const char* version() { return WARPLOOM_VERSION; }

}  // namespace warploom
