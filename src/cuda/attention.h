#pragma once

#include "core/attention_problem.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda {

// These take the caller's tensors, of any strides, and stage what the kernels cannot.

void attention_forward(Queue& queue, const AttentionProblem& given, const AttentionResult& target);
void attention_backward(Queue& queue, const AttentionProblem& given, const AttentionResult& saved,
                        const AttentionGradients& targets);

}  // namespace warploom::cuda
