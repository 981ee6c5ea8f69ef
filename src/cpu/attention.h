#pragma once

#include "core/attention_problem.h"
#include "warploom/context.h"

namespace warploom::cpu {

void attention_forward(const AttentionProblem& problem, const AttentionResult& result,
                       const Context& context);
void attention_backward(const AttentionProblem& problem, const AttentionResult& result,
                        const AttentionGradients& gradients, const Context& context);

Explanation explain_attention_forward(const AttentionProblem& problem,
                                      const AttentionResult& result, const Context& context);
Explanation explain_attention_backward(const AttentionProblem& problem,
                                       const AttentionGradients& gradients, const Context& context);

}  // namespace warploom::cpu
