#include "cuda/runtime/sources.h"

#include <algorithm>
#include <filesystem>

#include "core/check.h"
#include "cuda/runtime/files.h"
#include "cuda/wgmma_source.h"

namespace warploom::cuda {
namespace {

namespace fs = std::filesystem;

std::vector<SourceFile> sources_under(const fs::path& root) {
  std::vector<SourceFile> files;
  for (const char* folder : {"cuda/kernels", "core/portable"}) {
    require(fs::is_directory(root / folder), "WARPLOOM_KERNEL_DIR is ", root, ", which has no ",
            folder, ": it must name the src folder of a checkout");
    for (const fs::path& path : fs::recursive_directory_iterator(root / folder)) {
      if (!fs::is_regular_file(path)) continue;
      files.push_back({path.lexically_relative(root).generic_string(), read_file(path)});
    }
  }
  return files;
}

/// It ignores conditions, and so may gather a file too many. A name that is none of ours is for the
/// host compiler, or else NVRTC reports it.
void gather(std::string_view name, std::vector<SourceFile>& gathered) {
  constexpr std::string_view kInclude = "#include \"";
  const auto file = std::ranges::find(device_sources(), name, &SourceFile::name);
  if (file == device_sources().end() || std::ranges::count(gathered, name, &SourceFile::name) > 0) {
    return;
  }
  gathered.push_back(*file);
  const std::string_view text = file->text;
  for (std::size_t at = text.find(kInclude); at != text.npos; at = text.find(kInclude, at)) {
    at += kInclude.size();
    gather(text.substr(at, text.find('"', at) - at), gathered);
  }
}

}  // namespace

const std::vector<SourceFile>& device_sources() {
  static const std::vector<SourceFile> sources = [] {
    const std::string root = environment("WARPLOOM_KERNEL_DIR");
    std::vector<SourceFile> files = root.empty() ? embedded_sources() : sources_under(root);
    files.push_back({"generated/wgmma.cuh", wgmma_instructions()});
    return files;
  }();
  return sources;
}

std::vector<SourceFile> sources_of(std::string_view name) {
  std::vector<SourceFile> gathered;
  gather(name, gathered);
  return gathered;
}

}  // namespace warploom::cuda
