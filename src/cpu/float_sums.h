#pragma once

#include "cpu/arena.h"
#include "warploom/tensor.h"

namespace warploom::cpu {

/// Fills a floating-point tensor of rank 4.
void fill_with_zeros(const TensorView& tensor);

/// A gradient of rank 4 to which many tiles add. The sums are float32: the tensor itself if that is
/// its dtype, or else scratch memory. Does nothing for an absent tensor.
class FloatSums {
 public:
  FloatSums(const TensorView& target, Arena& arena);

  const TensorView& view() const { return sums_; }
  void clear() const;
  void round_into_target() const;

 private:
  TensorView target_, sums_;
};

}  // namespace warploom::cpu
