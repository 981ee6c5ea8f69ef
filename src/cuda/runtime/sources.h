#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace warploom::cuda {

struct SourceFile {
  std::string name;  ///< As an include names it: the path under src/.
  std::string text;
};

/// The files of src/cuda/kernels and src/core/portable, as the build found them.
std::vector<SourceFile> embedded_sources();

/// Every header that a kernel may include. If WARPLOOM_KERNEL_DIR names a
/// checkout's src/ folder, its files stand in for the embedded ones.
const std::vector<SourceFile>& device_sources();

/// The device source of this name, and all that it includes at any depth. Empty if there is none.
std::vector<SourceFile> sources_of(std::string_view name);

}  // namespace warploom::cuda
