#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "cuda/runtime/driver.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda {

/// What the process keeps for one GPU, until it ends. Safe to use from any thread.
class DeviceState {
 public:
  static DeviceState& of(int device);

  const Gpu& gpu() const { return gpu_; }
  /// The context that PyTorch and the CUDA runtime use too.
  Driver::Handle primary_context();
  /// Compiles and loads the kernel on its first use. The primary context must be current.
  Driver::Handle function(const Kernel& kernel);

 private:
  /// A kernel's strings are literals, so their addresses identify them. At worst two copies of a
  /// literal load one kernel twice.
  struct KernelIdentity {
    std::size_t operator()(const Kernel& kernel) const;
    bool operator()(const Kernel& a, const Kernel& b) const;
  };
  /// Has a lock of its own, so that a compilation holds up only the threads that need its result.
  struct Slot {
    std::atomic<Driver::Handle> function{nullptr};
    std::mutex loading;
  };

  explicit DeviceState(int device);
  Slot& slot_of(const Kernel& kernel);
  Driver::Handle load(const Kernel& kernel) const;

  int handle_ = 0;
  Gpu gpu_;
  std::atomic<Driver::Handle> context_{nullptr};
  std::shared_mutex slots_lock_;
  std::unordered_map<Kernel, Slot, KernelIdentity, KernelIdentity> slots_;
};

}  // namespace warploom::cuda
