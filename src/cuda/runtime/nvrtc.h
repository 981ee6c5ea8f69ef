#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "cuda/runtime/sources.h"

namespace warploom::cuda {

struct Compiled {
  std::string binary;  ///< A cubin, or PTX for the driver to finish.
  std::string log;     ///< Warnings, and ptxas's report of registers and spills.
};

/// NVIDIA's run-time compiler. Several threads may compile at once.
class Nvrtc {
 public:
  /// Opens the first of `libraries` that loads. If none does, the CudaError says what to install.
  explicit Nvrtc(const std::vector<std::string>& libraries);

  /// Such as "13.0".
  const std::string& version() const { return version_; }
  const std::string& path() const { return path_; }
  /// Ascending; 90 for sm_90.
  const std::vector<int>& architectures() const { return architectures_; }

  /// Throws CudaError with the log if the source does not compile.
  Compiled compile(const SourceFile& source, const std::vector<SourceFile>& headers,
                   const std::vector<std::string>& options) const;

 private:
  using Program = void*;
  /// One of the texts that a program yields.
  struct Output {
    int (*size)(Program program, std::size_t* size);
    int (*get)(Program program, char* bytes);

    std::string read(Program program) const;
  };

  int (*create_)(Program* program, const char* source, const char* name, int header_count,
                 const char* const* headers, const char* const* header_names) = nullptr;
  int (*compile_)(Program program, int option_count, const char* const* options) = nullptr;
  int (*destroy_)(Program* program) = nullptr;
  const char* (*error_text_)(int result) = nullptr;
  Output log_{}, cubin_{}, ptx_{};
  std::string version_, path_;
  std::vector<int> architectures_;
};

/// The process's compiler, opened on first use: the file that WARPLOOM_NVRTC names; or else the one
/// in a preferred folder; or else the system's.
const Nvrtc& nvrtc();

/// Has an effect only before the first kernel is compiled. Python names PyTorch's folder.
void prefer_nvrtc_in(std::string folder);

/// The version and path, for people. Throws CudaError without NVRTC.
std::string describe_nvrtc();

}  // namespace warploom::cuda
