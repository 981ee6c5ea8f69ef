#pragma once

#include <filesystem>
#include <list>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/runtime/kernel.h"

// A kernel list is text: a header that names the format and the library's version, and then a line
// for each kernel, such as
//
//   sm_90 cuda/kernels/copy/copy.cuh strided_copy kFrom=2 kTo=0 kWide=true

namespace warploom::cuda {

/// A line of a list, read as data: it can name one of our files, and give numbers to constants.
class ListedKernel {
 public:
  /// Throws InvalidArgument for any other text.
  explicit ListedKernel(std::string_view line);
  ListedKernel(const ListedKernel&) = delete;
  ListedKernel& operator=(const ListedKernel&) = delete;

  int architecture() const { return architecture_; }
  /// Valid while this lives.
  const Kernel& kernel() const { return kernel_; }

 private:
  const char* keep(std::string_view name) { return names_.emplace_back(name).c_str(); }

  std::list<std::string> names_;
  int architecture_ = 0;
  Kernel kernel_{"", ""};
};

/// Adds the kernel to the list at `path`, unless it is there. Processes may share a list. Throws
/// InvalidArgument if the file cannot be written, or holds anything but a list of this version.
void record_kernel(const std::filesystem::path& path, const Kernel& kernel, int architecture);

/// The lines that name kernels, all of them checked. `name` is for error messages.
std::vector<std::string> kernel_lines(std::string_view list, std::string_view name);

}  // namespace warploom::cuda
