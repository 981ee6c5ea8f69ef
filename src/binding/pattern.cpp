#include "warploom/pattern.h"

#include <tvm/ffi/container/array.h>

#include <cstdint>
#include <memory>
#include <utility>

#include "binding/ffi.h"

namespace warploom::binding {
namespace {

/// Lends one of a pattern's tables to the FFI, and keeps the pattern alive meanwhile.
struct Loan {
  std::shared_ptr<const Pattern> owner;
  void* data;

  void AllocData(DLTensor* tensor) const { tensor->data = data; }  // NOLINT(*-identifier-naming)
  void FreeData(DLTensor* /*tensor*/) { owner.reset(); }           // NOLINT(*-identifier-naming)
};

/// (offsets, blocks, bits, queries, keys)
ffi::Any fields_of(Pattern pattern) {
  const auto owner = std::make_shared<const Pattern>(std::move(pattern));
  const auto lend = [&](const TensorView& table) {
    const ffi::ShapeView shape(table.shape.data(), table.rank);
    return ffi::Tensor::FromNDAlloc(Loan{owner, table.data}, shape, {kDLInt, 32, 1}, {kDLCPU, 0});
  };
  const PatternView view = owner->view();
  return ffi::Array<ffi::Any>{lend(view.offsets), lend(view.blocks), lend(view.bits), view.queries,
                              view.keys};
}

}  // namespace

WARPLOOM_BIND(pattern_from_mask) {
  return fields_of(Pattern::from_mask(arguments.tensor("Pattern.from_mask", "mask")));
}

WARPLOOM_BIND(pattern_from_layout) {
  const TensorView layout = arguments.tensor("Pattern.from_layout", "layout");
  return fields_of(Pattern::from_layout(layout, arguments.value<std::int64_t>()));
}

}  // namespace warploom::binding
