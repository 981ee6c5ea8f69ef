#include "cuda/runtime/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <utility>

namespace warploom::cuda {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string read_file(const std::filesystem::path& path) { return File(path, O_RDONLY).read(); }

File::File(const std::filesystem::path& path, int flags, mode_t mode)
    : descriptor_(open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, mode)) {}

File::~File() { close(); }

struct stat File::status() const {
  struct stat found {};
  fstat(descriptor_, &found);
  return found;
}

std::string File::read() const {
  std::string bytes;
  std::array<char, 16384> piece{};
  for (;;) {
    const ssize_t count = ::read(descriptor_, piece.data(), piece.size());
    if (count > 0) {
      bytes.append(piece.data(), count);
    } else if (count == 0 || errno != EINTR) {
      return bytes;
    }
  }
}

bool File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count > 0) {
      bytes.remove_prefix(count);
    } else if (count == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

bool File::close() { return descriptor_ < 0 || ::close(std::exchange(descriptor_, -1)) == 0; }

}  // namespace warploom::cuda
