#pragma once

#include <string>
#include <vector>

namespace warploom::cuda {

struct SourceFile {
  std::string name;  ///< As an include names it: the path under src/.
  std::string text;
};

/// The files of src/cuda/kernels and src/core/portable, as the build found them.
std::vector<SourceFile> embedded_sources();

/// Every header that a kernel may include, in order of name. If WARPLOOM_KERNEL_DIR names a
/// checkout's src/ folder, its files stand in for the embedded ones.
const std::vector<SourceFile>& device_sources();

}  // namespace warploom::cuda
