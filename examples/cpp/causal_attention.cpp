// Causal attention and its gradients on the CPU, with no Python.

#include <warploom/attention.h>

#include <cstdint>
#include <exception>
#include <iostream>
#include <numeric>
#include <vector>

namespace {

constexpr std::int64_t kTokens = 4, kHeadSize = 1;

/// [batch, tokens, heads, head size]
warploom::TensorView rows(std::vector<float>& numbers) {
  return warploom::TensorView::contiguous(numbers.data(), warploom::DType::kFloat32,
                                          {1, kTokens, 1, kHeadSize});
}

void print(const char* name, const std::vector<float>& numbers) {
  std::cout << name << ':';
  for (const float number : numbers) std::cout << ' ' << number;
  std::cout << '\n';
}

void run() {
  // All scores are equal, so each token gets the mean of the values up to its own.
  std::vector<float> q(kTokens, 1), k(kTokens, 1), v(kTokens), out(kTokens), lse(kTokens);
  std::iota(v.begin(), v.end(), 1.0F);

  const warploom::Attention call{.q = rows(q), .k = rows(k), .v = rows(v), .mask = {.right = 0}};
  const warploom::AttentionResult result{
      .out = rows(out),
      .lse = warploom::TensorView::contiguous(lse.data(), call.q.dtype, {1, 1, kTokens})};
  warploom::attention_forward(call, result);

  std::vector<float> dout(kTokens, 1), dq(kTokens), dk(kTokens), dv(kTokens);
  warploom::attention_backward(call, result,
                               {.out = rows(dout), .q = rows(dq), .k = rows(dk), .v = rows(dv)});

  std::cout << "back end: " << warploom::explain_attention_forward(call, result).backend << '\n';
  print("out", out);
  print("gradient of v", dv);
}

}  // namespace

int main() {
  try {
    run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
