#include "core/check.h"
#include "cuda/attention/hopper.h"
#include "cuda/attention/mma.h"

namespace warploom::cuda {
[[gnu::weak]] bool hopper::serves_forward(const AttentionProblem&) { return false; }
[[gnu::weak]] bool hopper::serves_backward(const BackwardCall&) { return false; }
[[gnu::weak]] void hopper::forward(Queue&, const AttentionProblem&, const AttentionResult&) {}
[[gnu::weak]] void hopper::backward(Queue&, const BackwardCall&) {}
[[gnu::weak]] void mma::forward(Queue&, const AttentionProblem&, const AttentionResult&) { fail<Unsupported>("no mma forward kernel"); }
[[gnu::weak]] void mma::backward(Queue&, const BackwardCall&) { fail<Unsupported>("no mma backward kernel"); }
[[gnu::weak]] void mma::bias_gradient(Queue&, const BackwardCall&) { fail<Unsupported>("no bias gradient kernel"); }
}  // namespace warploom::cuda
