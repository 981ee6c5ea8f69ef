#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace warploom::cuda {

/// The part of the CUDA driver's interface that we use, declared here so that no toolkit is needed.
struct Driver {
  using Result = int;
  using Handle = void*;  ///< A context, module, function or stream.

  static constexpr int kMultiprocessorCount = 16, kL2Bytes = 38;
  static constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;
  static constexpr int kSharedBytesPerMultiprocessor = 81, kSharedBytesPerBlock = 97;
  static constexpr int kStaticSharedBytes = 1, kMaxDynamicSharedBytes = 8;
  static constexpr int kRelaxedCapture = 2;
  static constexpr int kProgrammaticSerialization = 6;
  static constexpr int kMapUint8 = 0, kMapInt32 = 3, kMapInt64 = 5;
  static constexpr int kMapFloat16 = 6, kMapFloat32 = 7, kMapBFloat16 = 9;
  static constexpr int kNoInterleave = 0, kSwizzle128 = 3, kPromote128 = 2, kFillZeros = 0;

  struct LaunchAttribute {
    int id;
    alignas(8) std::array<int, 16> value;
  };
  struct LaunchConfig {
    std::array<unsigned, 3> grid, block;
    unsigned shared_bytes;
    Handle stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
  };

  Result (*init)(unsigned flags);
  Result (*version)(int* version);
  Result (*error_text)(Result result, const char** text);
  Result (*device_count)(int* count);
  Result (*device)(int* device, int index);
  Result (*device_attribute)(int* value, int attribute, int device);
  Result (*retain_primary_context)(Handle* context, int device);
  Result (*current_context)(Handle* context);
  Result (*push_context)(Handle context);
  Result (*pop_context)(Handle* context);
  Result (*exchange_capture_mode)(int* mode);
  Result (*load_module)(Handle* module, const void* image);
  Result (*module_function)(Handle* function, Handle module, const char* name);
  Result (*function_attribute)(int* value, int attribute, Handle function);
  Result (*set_function_attribute)(Handle function, int attribute, int value);
  Result (*launch)(const LaunchConfig* config, Handle function, const void** arguments,
                   void** extra);
  Result (*fill_words)(void* words, unsigned value, std::size_t count, Handle stream);
  Result (*encode_tensor_map)(void* map, int dtype, std::uint32_t rank, void* data,
                              const std::uint64_t* sizes, const std::uint64_t* byte_strides,
                              const std::uint32_t* box, const std::uint32_t* steps, int interleave,
                              int swizzle, int promotion, int fill);

  /// Throws CudaError for a failure. The message reads "could not <action> <subject>".
  void check(Result result, const char* action, const char* subject = "") const {
    if (result != 0) report(result, action, subject);
  }

 private:
  [[noreturn]] void report(Result result, const char* action, const char* subject) const;
};

/// Opens and initialises the driver on first use. Throws CudaError where there is none.
const Driver& driver();

}  // namespace warploom::cuda
