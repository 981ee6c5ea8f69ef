#include "cuda/runtime/disk_cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <utility>
#include <vector>

#include "core/check.h"
#include "cuda/runtime/files.h"

namespace warploom::cuda {
namespace {

namespace fs = std::filesystem;

// An entry is this line, the value's digest, the key, and then the value.
constexpr std::string_view kFormat = "warploom cache 1\n";
constexpr std::size_t kDigestSize = 32;
// After the key's digest. The folder may hold other files, which eviction must never touch.
constexpr std::string_view kExtension = ".warploom";
constexpr std::string_view kDraftExtension = ".XXXXXX";

std::string name_for(std::string_view key) { return digest(key).append(kExtension); }

std::string entry_for(std::string_view key, std::string_view value) {
  return std::string(kFormat).append(digest(value)).append(key).append(value);
}

/// Root is trusted so that it can fill the cache of a container image.
bool is_trusted(const struct stat& status) {
  return S_ISREG(status.st_mode) && (status.st_uid == geteuid() || status.st_uid == 0) &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

bool is_entry_or_draft(std::string_view name) {
  if (name.find_first_not_of("0123456789abcdef") != kDigestSize) return false;
  name.remove_prefix(kDigestSize);
  return name == kExtension || (name.starts_with(kExtension) &&
                                name.size() == kExtension.size() + kDraftExtension.size());
}

struct Stored {
  fs::path path;
  struct stat status;

  auto last_use() const { return std::pair(status.st_mtim.tv_sec, status.st_mtim.tv_nsec); }
};

/// With the drafts, so that those of killed writers are evicted in their turn.
std::vector<Stored> entries_in(const fs::path& folder) {
  std::vector<Stored> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; file != end; file.increment(error)) {
    Stored entry{file->path(), {}};
    if (is_entry_or_draft(entry.path.filename().native()) &&
        stat(entry.path.c_str(), &entry.status) == 0 && S_ISREG(entry.status.st_mode)) {
      entries.push_back(std::move(entry));
    }
  }
  return entries;
}

/// Listing the folder takes a small part of the time that compiling the new entry took.
void make_room(const fs::path& folder, std::int64_t allowed_bytes) {
  std::vector<Stored> entries = entries_in(folder);
  std::ranges::sort(entries, std::greater{}, &Stored::last_use);
  for (const Stored& entry : entries) {
    if (entry.status.st_uid != geteuid()) continue;
    allowed_bytes -= entry.status.st_size;
    if (allowed_bytes < 0) unlink(entry.path.c_str());
  }
}

/// Folders that exist keep their modes.
bool make_folders(const fs::path& folder, mode_t mode) {
  fs::path partial;
  for (const fs::path& part : folder) {
    partial /= part;
    if (access(partial.c_str(), F_OK) == 0) continue;
    if (mkdir(partial.c_str(), mode) == 0) {
      chmod(partial.c_str(), mode);  // Whatever the umask.
    } else if (errno != EEXIST) {
      return false;
    }
  }
  return true;
}

std::error_code last_error() { return {errno, std::generic_category()}; }

std::string chosen_folder() {
  if (std::string chosen = environment("WARPLOOM_CACHE_DIR"); !chosen.empty()) return chosen;
  if (std::string user = environment("XDG_CACHE_HOME"); !user.empty()) return user + "/warploom";
  if (std::string home = environment("HOME"); !home.empty()) return home + "/.cache/warploom";
  return "";
}

}  // namespace

std::string digest(std::string_view bytes) {
  // 128-bit FNV-1a.
  constexpr __uint128_t kPrime = __uint128_t{1} << 88 | 0x13b;
  __uint128_t hash = __uint128_t{0x6c62272e07bb0142} << 64 | 0x62b821756295c58d;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * kPrime;
  std::string digits(kDigestSize, '0');
  for (char& digit : digits) {
    digit = "0123456789abcdef"[static_cast<int>(hash >> 124)];
    hash <<= 4;
  }
  return digits;
}

DiskCache DiskCache::from_environment() {
  DiskCache cache{.folder = chosen_folder()};
  if (const std::string text = environment("WARPLOOM_CACHE_MB"); !text.empty()) {
    std::uint32_t megabytes = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), megabytes);
    require(error == std::errc{} && *end == '\0', "WARPLOOM_CACHE_MB is '", text,
            "', but needs to be a whole number of megabytes");
    cache.capacity = megabytes * kMegabyte;
  }
  return cache;
}

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (folder.empty()) return std::nullopt;
  const File file(folder / name_for(key), O_RDONLY);
  if (!is_trusted(file.status())) return std::nullopt;
  const std::string entry = file.read();
  const std::size_t header_size = kFormat.size() + kDigestSize + key.size();
  if (entry.size() < header_size) return std::nullopt;
  std::string value = entry.substr(header_size);
  if (entry != entry_for(key, value)) return std::nullopt;
  futimens(file.descriptor(), nullptr);  // Marks the use. Most disks keep no time of access.
  return value;
}

std::error_code DiskCache::store(std::string_view key, std::string_view value) const {
  if (folder.empty()) return std::make_error_code(std::errc::no_such_file_or_directory);
  const std::string entry = entry_for(key, value);
  if (std::cmp_greater(entry.size(), capacity)) {
    return std::make_error_code(std::errc::file_too_large);
  }
  if (!make_folders(folder, world_readable ? 0755 : 0700)) return last_error();
  make_room(folder, capacity - std::ssize(entry));

  // Readers see a whole entry or none, because it appears by a rename.
  const std::string path = folder / name_for(key);
  std::string draft = concat(path, kDraftExtension);
  File file(mkostemp(draft.data(), O_CLOEXEC));  // For its owner alone.
  if (!file) return last_error();
  if (file.write(entry) && (!world_readable || fchmod(file.descriptor(), 0644) == 0) &&
      file.close() && rename(draft.c_str(), path.c_str()) == 0) {
    return {};
  }
  const std::error_code error = last_error();
  unlink(draft.c_str());
  return error;
}

DiskCache::Usage DiskCache::usage() const {
  Usage total;
  for (const Stored& entry : entries_in(folder)) {
    total.entries += 1;
    total.bytes += entry.status.st_size;
    total.unusable += is_trusted(entry.status) && access(entry.path.c_str(), R_OK) == 0 ? 0 : 1;
  }
  return total;
}

}  // namespace warploom::cuda
