// Weak definitions that refuse the call, so that the library links while a back end is absent.

#include "core/check.h"
#include "cuda/attention.h"

#define WEAK __attribute__((weak))

namespace warploom {
[[noreturn]] static void absent() { fail<Unsupported>("attention: this build lacks the back end"); }
namespace cuda {
WEAK Gpu describe_gpu(int) { absent(); }
WEAK Queue::Queue(int, const Context& context) : context_(context) { absent(); }
WEAK Queue::Queue(const Gpu&, const Context& context, Rehearsal&) : context_(context) { absent(); }
WEAK Queue::~Queue() {}
WEAK void attention_forward(Queue&, const AttentionProblem&, const AttentionResult&) { absent(); }
WEAK void attention_backward(Queue&, const AttentionProblem&, const AttentionResult&,
                             const AttentionGradients&) {
  absent();
}
}  // namespace cuda
}  // namespace warploom
