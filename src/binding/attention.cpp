#include "warploom/attention.h"

#include "binding/ffi.h"
#include "binding/sequences.h"
#include "ops/attention_lowering.h"

namespace warploom::binding {
namespace {

TensorView tensor(Arguments& from, const char* name) { return from.tensor("attention", name); }

Attention read_operands(Arguments& from) {
  return {.q = tensor(from, "q"), .k = tensor(from, "k"), .v = tensor(from, "v")};
}

Mask read_band(Arguments& from) {
  return {.left = from.optional<std::int64_t>(),
          .right = from.optional<std::int64_t>(),
          .chunk = from.optional<std::int64_t>(),
          .alignment = from.value<bool>() ? Alignment::kTopLeft : Alignment::kBottomRight};
}

/// Reads the fields of Python's `Call`, in their order.
Attention read_call(Arguments& from) {
  Attention call = read_operands(from);
  call.score.bias = tensor(from, "bias");
  call.score.sinks = tensor(from, "sinks");
  call.score.alibi = tensor(from, "alibi");
  call.score.scale = from.optional<float>();
  call.score.softcap = from.optional<float>();
  call.dropout = {.rate = from.value<float>(), .seed = tensor(from, "seed")};
  call.deterministic = from.value<bool>();
  call.allow_fp8 = from.value<bool>();
  from.value<bool>();  // heads_first, which shows in the strides of out.
  call.cache_scales = {.k = tensor(from, "cache_scales.k"), .v = tensor(from, "cache_scales.v")};
  call.mask = read_band(from);
  call.mask.pattern = {.offsets = tensor(from, "pattern.offsets"),
                       .blocks = tensor(from, "pattern.blocks"),
                       .bits = tensor(from, "pattern.bits"),
                       .queries = from.value<std::int64_t>(),
                       .keys = from.value<std::int64_t>()};
  call.sequences = read_sequences(from, "attention");
  return call;
}

AttentionResult read_result(Arguments& from) {
  return {.out = tensor(from, "out"),
          .lse = tensor(from, "lse"),
          .lse_residual = tensor(from, "lse_residual")};
}

AttentionGradients read_gradients(Arguments& from) {
  return {.out = tensor(from, "the gradient of out"),
          .lse = tensor(from, "the gradient of lse"),
          .q = tensor(from, "the gradient of q"),
          .k = tensor(from, "the gradient of k"),
          .v = tensor(from, "the gradient of v"),
          .bias = tensor(from, "the gradient of bias"),
          .sinks = tensor(from, "the gradient of sinks")};
}

template <class Pass>
auto forward(Arguments& from, Pass pass) {
  const Attention call = read_call(from);
  const AttentionResult result = read_result(from);
  return pass(call, result, from.context(call.q.device));
}

template <class Pass>
auto backward(Arguments& from, Pass pass) {
  const Attention call = read_call(from);
  const AttentionResult result = read_result(from);
  const AttentionGradients gradients = read_gradients(from);
  return pass(call, result, gradients, from.context(call.q.device));
}

}  // namespace

WARPLOOM_BIND(attention_forward) {
  forward(arguments, attention_forward);
  return {};
}

/// The commonest call. A third of the arguments saves the host a microsecond.
WARPLOOM_BIND(dense_attention_forward) {
  Attention call = read_operands(arguments);
  const AttentionResult result{.out = tensor(arguments, "out")};
  call.score.scale = arguments.optional<float>();
  call.mask = read_band(arguments);
  attention_forward(call, result, arguments.context(call.q.device));
  return {};
}

WARPLOOM_BIND(attention_backward) {
  backward(arguments, attention_backward);
  return {};
}

WARPLOOM_BIND(explain_attention_forward) {
  return to_python(forward(arguments, explain_attention_forward));
}

WARPLOOM_BIND(explain_attention_backward) {
  return to_python(backward(arguments, explain_attention_backward));
}

/// Checks a call, and runs nothing. Its last argument says whether the tables hold real entries.
WARPLOOM_BIND(check_attention) {
  const Attention call = read_call(arguments);
  const auto& shape = call.q.shape;
  const TensorView out = TensorView::contiguous(
      call.q.data, call.q.dtype, {shape[0], shape[1], shape[2], elements_in_row(call.v)});
  const Purpose purpose = arguments.value<bool>() ? Purpose::kRun : Purpose::kExplain;
  lower_attention_forward(call, {.out = out}, purpose);
  return {};
}

}  // namespace warploom::binding
