#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace warploom::cuda {

/// 32 hexadecimal digits. It guards against accidents, not against forgery.
std::string digest(std::string_view bytes);

/// Values stored under keys, one file each, which any number of processes may share. It never
/// fails: a damaged entry is a miss, and a value that cannot be written is forgotten.
class DiskCache {
 public:
  /// With an empty path, nothing is stored.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view value) const;

 private:
  std::filesystem::path folder_;
};

/// WARPLOOM_CACHE_DIR, or else warploom/ in the user's cache folder. Empty if there is neither.
std::string kernel_cache_folder();

}  // namespace warploom::cuda
