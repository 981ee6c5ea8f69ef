#include "cuda/runtime/nvrtc.h"

#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "cuda/runtime/driver.h"
#include "cuda/runtime/files.h"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/shared_library.h"

namespace warploom::cuda {
namespace {

/// The oldest that is known to compile every kernel. 12.0 and 12.1 do not.
constexpr std::pair kOldestVersion{12, 6};
constexpr const char* kHowToInstall =
    "Install it with `pip install nvidia-cuda-nvrtc` (CUDA 13) or `pip install "
    "nvidia-cuda-nvrtc-cu12`, or with the CUDA toolkit, or set WARPLOOM_NVRTC to the path of "
    "libnvrtc.so.";

std::mutex preferred_lock;
std::vector<std::string> preferred_folders;

/// A driver runs only code from its own major version of CUDA, or an older one.
bool driver_predates_cuda_13() {
  int version = 0;
  return count_gpus() > 0 && driver().version(&version) == 0 && version < 13000;
}

std::vector<std::string> candidate_libraries() {
  if (std::string chosen = environment("WARPLOOM_NVRTC"); !chosen.empty()) return {chosen};
  const std::lock_guard lock(preferred_lock);
  std::vector<std::string> folders = preferred_folders;
  folders.insert(folders.end(), {"", "/usr/local/cuda/lib64"});  // "" is the loader's own search.
  const int newest = driver_predates_cuda_13() ? 12 : 13;
  std::vector<std::string> libraries;
  for (const std::filesystem::path folder : folders) {
    for (int major = newest; major >= 12; --major) {
      libraries.push_back(folder / concat("libnvrtc.so.", major));
    }
  }
  return libraries;
}

SharedLibrary open_first(const std::vector<std::string>& libraries) {
  std::string tried;
  for (const std::string& name : libraries) {
    if (SharedLibrary library(name); library) return library;
    tried += concat(tried.empty() ? "" : ", ", name);
  }
  fail<CudaError>("GPU kernels are compiled by NVRTC, which was not found. ", kHowToInstall,
                  " Tried: ", tried);
}

template <class Range, class Text>
std::vector<const char*> pointers_to(const Range& range, Text text) {
  std::vector<const char*> pointers;
  pointers.reserve(range.size());
  for (const auto& item : range) pointers.push_back(text(item).c_str());
  return pointers;
}

}  // namespace

Nvrtc::Nvrtc(const std::vector<std::string>& libraries) {
  const SharedLibrary library = open_first(libraries);
  int (*read_version)(int* major, int* minor) = nullptr;
  int (*count_architectures)(int* count) = nullptr;
  int (*list_architectures)(int* architectures) = nullptr;
  library.bind(read_version, "nvrtcVersion");
  library.bind(count_architectures, "nvrtcGetNumSupportedArchs");
  library.bind(list_architectures, "nvrtcGetSupportedArchs");
  library.bind(create_, "nvrtcCreateProgram");
  library.bind(compile_, "nvrtcCompileProgram");
  library.bind(destroy_, "nvrtcDestroyProgram");
  library.bind(error_text_, "nvrtcGetErrorString");
  library.bind(log_.size, "nvrtcGetProgramLogSize");
  library.bind(log_.get, "nvrtcGetProgramLog");
  library.bind(cubin_.size, "nvrtcGetCUBINSize");
  library.bind(cubin_.get, "nvrtcGetCUBIN");
  library.bind(ptx_.size, "nvrtcGetPTXSize");
  library.bind(ptx_.get, "nvrtcGetPTX");

  int major = 0, minor = 0, count = 0;
  read_version(&major, &minor);
  version_ = concat(major, '.', minor);
  Dl_info origin{};
  if (dladdr(reinterpret_cast<void*>(read_version), &origin) != 0) path_ = origin.dli_fname;
  if (std::pair(major, minor) < kOldestVersion) {
    fail<CudaError>(path_, " is NVRTC ", version_, ", but warploom needs ", kOldestVersion.first,
                    '.', kOldestVersion.second, " or newer. ", kHowToInstall);
  }
  count_architectures(&count);
  architectures_.resize(count);
  list_architectures(architectures_.data());

  // NVRTC opens this library by its bare name, and some wheels do not lead the loader to it. Once
  // it is loaded, the name resolves.
  const SharedLibrary builtins(
      std::filesystem::path(path_).replace_filename("libnvrtc-builtins.so." + version_));
}

std::string Nvrtc::Output::read(Program program) const {
  std::size_t count = 0;
  if (size(program, &count) != 0 || count == 0) return "";
  std::string bytes(count, '\0');
  return get(program, bytes.data()) == 0 ? bytes : "";
}

Compiled Nvrtc::compile(const SourceFile& source, const std::vector<SourceFile>& headers,
                        const std::vector<std::string>& options) const {
  const auto texts = pointers_to(headers, std::mem_fn(&SourceFile::text));
  const auto names = pointers_to(headers, std::mem_fn(&SourceFile::name));
  const auto flags = pointers_to(options, std::identity{});
  Program program = nullptr;
  int result = create_(&program, source.text.c_str(), source.name.c_str(),
                       static_cast<int>(headers.size()), texts.data(), names.data());
  if (result != 0) fail<CudaError>("NVRTC could not start: ", error_text_(result));
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, destroy_);

  result = compile_(program, static_cast<int>(flags.size()), flags.data());
  Compiled compiled{.binary = cubin_.read(program), .log = log_.read(program)};
  std::erase(compiled.log, '\0');
  if (compiled.binary.empty()) compiled.binary = ptx_.read(program);
  if (result != 0 || compiled.binary.empty()) {
    fail<CudaError>("NVRTC ", version_, " could not compile ", source.name, " (",
                    error_text_(result), "):\n", compiled.log, source.text);
  }
  return compiled;
}

const Nvrtc& nvrtc() {
  static const Nvrtc compiler(candidate_libraries());
  return compiler;
}

void prefer_nvrtc_in(std::string folder) {
  const std::lock_guard lock(preferred_lock);
  preferred_folders.push_back(std::move(folder));
}

std::string describe_nvrtc() { return concat(nvrtc().version(), " (", nvrtc().path(), ")"); }

}  // namespace warploom::cuda
