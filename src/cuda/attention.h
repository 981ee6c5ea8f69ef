#pragma once

#include "core/attention_problem.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda {

void attention_forward(Queue& queue, const AttentionProblem& problem,
                       const AttentionResult& result);
void attention_backward(Queue& queue, const AttentionProblem& problem,
                        const AttentionResult& result, const AttentionGradients& gradients);

}  // namespace warploom::cuda
