#include "warploom/merge.h"

#include <cstddef>
#include <vector>

#include "binding/ffi.h"

namespace warploom::binding {
namespace {

PartialAttention read_part(Arguments& from) {
  return {.out = from.tensor("merge_attention", "out"),
          .lse = from.tensor("merge_attention", "lse")};
}

/// A count, then each part.
std::vector<PartialAttention> read_parts(Arguments& from) {
  std::vector<PartialAttention> parts(from.value<std::size_t>());
  for (PartialAttention& part : parts) part = read_part(from);
  return parts;
}

}  // namespace

WARPLOOM_BIND(merge_attention_forward) {
  const PartialAttention merged = read_part(arguments);
  const std::vector<PartialAttention> parts = read_parts(arguments);
  merge_attention_forward(parts, merged, arguments.context(merged.out.device));
  return {};
}

WARPLOOM_BIND(merge_attention_backward) {
  const PartialAttention merged_gradient = read_part(arguments);
  const std::vector<PartialAttention> parts = read_parts(arguments);
  const std::vector<PartialAttention> gradients = read_parts(arguments);
  merge_attention_backward(parts, merged_gradient, gradients,
                           arguments.context(merged_gradient.out.device));
  return {};
}

}  // namespace warploom::binding
