#include "cuda/runtime/device_state.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/check.h"
#include "cuda/runtime/compiler.h"
#include "cuda/runtime/gpu.h"

namespace warploom::cuda {
namespace {

/// While any stream is being captured into a graph, the driver refuses calls that might allocate,
/// and spoils the capture, unless the calling thread declares them harmless.
class RelaxedCapture {
 public:
  RelaxedCapture() { api_.exchange_capture_mode(&mode_); }
  ~RelaxedCapture() { api_.exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Driver& api_ = driver();
  int mode_ = Driver::kRelaxedCapture;
};

int device_count() {
  int count = 0;
  driver().check(driver().device_count(&count), "count the GPUs");
  return count;
}

}  // namespace

int count_gpus() {
  try {
    return device_count();
  } catch (const CudaError&) {
    return 0;
  }
}

Gpu describe_gpu(int device) { return DeviceState::of(device).gpu(); }

DeviceState& DeviceState::of(int device) {
  // Never destroyed: other threads may still be launching while the process exits.
  static const auto& states = *[] {
    auto found = std::make_unique<std::vector<std::unique_ptr<DeviceState>>>(device_count());
    for (int index = 0; auto& state : *found) state.reset(new DeviceState(index++));
    return found.release();
  }();
  const int count = static_cast<int>(states.size());
  require(device >= 0 && device < count, "there is no GPU ", device, ": this process sees ", count);
  return *states[device];
}

DeviceState::DeviceState(int device) {
  const Driver& api = driver();
  api.check(api.device(&handle_, device), "find the GPU");
  const auto attribute = [&](int which) {
    int value = 0;
    api.check(api.device_attribute(&value, which, handle_), "describe the GPU");
    return value;
  };
  gpu_ = {
      .architecture =
          10 * attribute(Driver::kCapabilityMajor) + attribute(Driver::kCapabilityMinor),
      .multiprocessors = attribute(Driver::kMultiprocessorCount),
      .shared_bytes = attribute(Driver::kSharedBytesPerBlock),
      .shared_bytes_per_multiprocessor = attribute(Driver::kSharedBytesPerMultiprocessor),
      .l2_bytes = attribute(Driver::kL2Bytes),
  };
}

Driver::Handle DeviceState::primary_context() {
  Driver::Handle context = context_.load(std::memory_order_acquire);
  if (context == nullptr) {
    // Threads that race here get the same context.
    const RelaxedCapture relaxed;
    driver().check(driver().retain_primary_context(&context, handle_), "open the GPU's context");
    context_.store(context, std::memory_order_release);
  }
  return context;
}

Driver::Handle DeviceState::function(const Kernel& kernel) {
  Slot& slot = slot_of(kernel);
  if (Driver::Handle loaded = slot.function.load(std::memory_order_acquire)) return loaded;
  const std::lock_guard lock(slot.loading);
  if (slot.function == nullptr) slot.function = load(kernel);
  return slot.function;
}

DeviceState::Slot& DeviceState::slot_of(const Kernel& kernel) {
  {
    const std::shared_lock lock(slots_lock_);
    if (const auto found = slots_.find(kernel); found != slots_.end()) return found->second;
  }
  const std::lock_guard lock(slots_lock_);
  return slots_[kernel];
}

Driver::Handle DeviceState::load(const Kernel& kernel) const {
  const std::string binary = cached_binary(kernel, gpu_.architecture);
  const Driver& api = driver();
  const RelaxedCapture relaxed;
  Driver::Handle module = nullptr;
  Driver::Handle function = nullptr;
  int static_bytes = 0;
  api.check(api.load_module(&module, binary.c_str()), "load", kernel.entry());
  api.check(api.module_function(&function, module, kernel.entry()), "find", kernel.entry());
  api.check(api.function_attribute(&static_bytes, Driver::kStaticSharedBytes, function), "inspect",
            kernel.entry());
  api.check(api.set_function_attribute(function, Driver::kMaxDynamicSharedBytes,
                                       gpu_.shared_bytes - static_bytes),
            "grant shared memory to", kernel.entry());
  return function;
}

std::size_t DeviceState::KernelIdentity::operator()(const Kernel& kernel) const {
  std::size_t hash = reinterpret_cast<std::uintptr_t>(kernel.entry());
  for (const Constant& constant : kernel.constants()) {
    hash = hash * 1000003 + static_cast<unsigned>(constant.value);
  }
  return hash;
}

bool DeviceState::KernelIdentity::operator()(const Kernel& a, const Kernel& b) const {
  const auto same = [](const Constant& x, const Constant& y) {
    return x.name == y.name && x.value == y.value;
  };
  return a.file() == b.file() && a.entry() == b.entry() &&
         std::ranges::equal(a.constants(), b.constants(), same);
}

}  // namespace warploom::cuda
