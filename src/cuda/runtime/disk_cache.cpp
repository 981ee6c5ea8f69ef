#include "cuda/runtime/disk_cache.h"

#include <unistd.h>

#include <cstdlib>
#include <system_error>

#include "cuda/runtime/files.h"

namespace warploom::cuda {
namespace {

namespace fs = std::filesystem;

// An entry is this line, the value's digest, the key, and then the value.
constexpr std::string_view kFormat = "warploom cache 1\n";
constexpr std::size_t kDigestSize = 32;

std::string entry_for(std::string_view key, std::string_view value) {
  return std::string(kFormat).append(digest(value)).append(key).append(value);
}

bool write_all(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written <= 0) return false;
    bytes.remove_prefix(written);
  }
  return true;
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

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string entry = read_file(folder_ / digest(key));
  const std::size_t header_size = kFormat.size() + kDigestSize + key.size();
  if (entry.size() < header_size) return std::nullopt;
  std::string value = entry.substr(header_size);
  if (entry != entry_for(key, value)) return std::nullopt;
  return value;
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  // Readers see a whole entry or none, because it appears by a rename.
  const fs::path path = folder_ / digest(key);
  std::string draft = path.string() + ".XXXXXX";
  const int file = mkstemp(draft.data());
  if (file < 0) return;
  const bool written = write_all(file, entry_for(key, value));
  if (close(file) == 0 && written) {
    fs::rename(draft, path, error);
    if (!error) return;
  }
  fs::remove(draft, error);
}

std::string kernel_cache_folder() {
  if (std::string chosen = environment("WARPLOOM_CACHE_DIR"); !chosen.empty()) return chosen;
  if (std::string user = environment("XDG_CACHE_HOME"); !user.empty()) return user + "/warploom";
  if (std::string home = environment("HOME"); !home.empty()) return home + "/.cache/warploom";
  return "";
}

}  // namespace warploom::cuda
