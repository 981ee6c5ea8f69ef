#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

namespace warploom::cuda {

/// 32 hexadecimal digits. It guards against accidents, not against forgery.
std::string digest(std::string_view bytes);

/// Values stored under keys, one file each, which any number of processes may share. A damaged
/// entry is a miss. So is one that another user could have written, since values are run as code.
struct DiskCache {
  static constexpr std::int64_t kMegabyte = 1 << 20;

  struct Usage {
    std::int64_t entries = 0;
    std::int64_t bytes = 0;
    std::int64_t unusable = 0;  ///< Of the entries: unreadable, or not to be trusted.
  };

  /// With an empty path, nothing is stored.
  std::filesystem::path folder;
  /// Past this many bytes, a store removes the entries that were used longest ago.
  std::int64_t capacity = 1024 * kMegabyte;
  /// Lets every user read the entries and folders that a store makes.
  bool world_readable = false;

  /// The cache that WARPLOOM_CACHE_DIR and WARPLOOM_CACHE_MB describe. By default it is warploom/
  /// in the user's cache folder.
  static DiskCache from_environment();

  std::optional<std::string> find(std::string_view key) const;
  /// A failure leaves no part of the entry behind.
  std::error_code store(std::string_view key, std::string_view value) const;
  Usage usage() const;
};

}  // namespace warploom::cuda
