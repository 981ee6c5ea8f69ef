#include "cpu/threads.h"

#include <omp.h>
#include <pthread.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace warploom::cpu {
namespace {

bool forked = false;

// At load time, since a pool that PyTorch started before our first call is as dead in a child.
[[gnu::constructor]] void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

/// Gives every thread the same arithmetic, whatever the caller's: it rounds to nearest, and flushes
/// subnormal results to zero. Softmax makes many of those, and x86 cores take a slow path for them.
class FloatingPointMode {
#ifdef __x86_64__
 public:
  FloatingPointMode() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  FloatingPointMode(const FloatingPointMode&) = delete;
  FloatingPointMode& operator=(const FloatingPointMode&) = delete;
  ~FloatingPointMode() { _mm_setcsr(callers_); }

 private:
  unsigned callers_ = _mm_getcsr();
#endif
};

}  // namespace

int thread_count(const Context& context) {
  if (forked) return 1;
  return context.threads > 0 ? context.threads : omp_get_max_threads();
}

void run_on_threads(int threads, const std::function<void(int thread)>& work) {
  const auto run = [&](int thread) {
    [[maybe_unused]] const FloatingPointMode mode;
    work(thread);
  };
  if (threads <= 1) return run(0);
#pragma omp parallel num_threads(threads)
  run(omp_get_thread_num());
}

}  // namespace warploom::cpu
