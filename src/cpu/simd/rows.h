#pragma once

#include <cstddef>

#include "cpu/simd/elements.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// Rows of a user's tensor. Each has an address of its own, which covers strides, pages and
/// broadcasts alike.
struct Rows {
  static constexpr int kCapacity = 128;

  DType dtype;
  int count, width;
  i64 step;  ///< Between a row's elements.
  std::byte* starts[kCapacity];
};

/// Moves vectors in and out of rows whose elements are of type `Element`. It touches no memory
/// outside the rows, where it reads zeros.
template <class Element>
class RowAccess {
 public:
  using Stored = typename Element::Stored;

  explicit RowAccess(const Rows& rows)
      : starts_(rows.starts),
        step_(rows.step),
        count_(rows.count),
        width_(rows.width),
        adjacent_(rows.step == 1 ? rows.width : 0) {}

  WARPLOOM_INLINE Stored* at(int row, int column) const {
    return reinterpret_cast<Stored*>(starts_[row]) + column * step_;
  }

  WARPLOOM_INLINE Floats read(int row, int column) const {
    if (row >= count_ || column >= width_) return Floats{};
    if (column + kLanes <= adjacent_) [[likely]] {
      return Element::read(reinterpret_cast<Stored*>(starts_[row]) + column);
    }
    return gather(at(row, column), step_, lesser(width_ - column, kLanes));
  }

  WARPLOOM_INLINE void write(int row, int column, Floats values) const {
    if (column + kLanes <= adjacent_) [[likely]] {
      return Element::write(reinterpret_cast<Stored*>(starts_[row]) + column, values);
    }
    scatter(at(row, column), step_, lesser(width_ - column, kLanes), values);
  }

 private:
  [[gnu::noinline]] static Floats gather(const Stored* first, i64 step, int count) {
    Stored elements[kLanes] = {};
    for (int i = 0; i < count; ++i) elements[i] = first[i * step];
    return Element::read(elements);
  }

  [[gnu::noinline]] static void scatter(Stored* first, i64 step, int count, Floats values) {
    Stored elements[kLanes];
    Element::write(elements, values);
    for (int i = 0; i < count; ++i) first[i * step] = elements[i];
  }

  std::byte* const* starts_;
  i64 step_;
  int count_, width_;
  int adjacent_;  ///< How many of a row's elements whole vectors may cover.
};

/// Calls `visit` with the RowAccess for floating-point rows.
template <class Visit>
WARPLOOM_INLINE void visit_rows(const Rows& rows, const Visit& visit) {
  visit_element(rows.dtype, [&]<class Element>(Element) { visit(RowAccess<Element>(rows)); });
}

}  // namespace warploom::cpu::WARPLOOM_ISA
