#pragma once

#include <sys/stat.h>
#include <sys/types.h>

#include <filesystem>
#include <string>
#include <string_view>

namespace warploom::cuda {

/// Empty if the variable is not set.
std::string environment(const char* name);

/// Empty if the file cannot be read.
std::string read_file(const std::filesystem::path& path);

/// Owns a file descriptor. What returns false leaves the reason in errno.
class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  /// As open(2). Child programs do not inherit it, and opening a pipe does not wait.
  File(const std::filesystem::path& path, int flags, mode_t mode = 0);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

  /// All zero if the file is not open.
  struct stat status() const;
  /// Up to the end, or the first failure.
  std::string read() const;
  bool write(std::string_view bytes) const;
  /// A network file system may report a full disk only here.
  bool close();

 private:
  int descriptor_;
};

}  // namespace warploom::cuda
