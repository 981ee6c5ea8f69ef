#pragma once

#include <cstddef>

#include "cpu/simd/elements.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// Rows of a user's tensor. Each has an address of its own, which covers strides, pages and
/// broadcasts alike.
struct Rows {
  static constexpr int kCapacity = 192;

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

  /// The vector's worth of bytes from `column` on, if all are adjacent elements of the row.
  WARPLOOM_INLINE const Stored* find_vector(int row, int column) const {
    constexpr int kElements = sizeof(Floats) / sizeof(Stored);
    const bool whole = row < count_ && column + kElements <= adjacent_;
    return whole ? reinterpret_cast<const Stored*>(starts_[row]) + column : nullptr;
  }

  WARPLOOM_INLINE void write(int row, int column, Floats values) const {
    if (column + kLanes <= adjacent_) [[likely]] {
      return Element::write(reinterpret_cast<Stored*>(starts_[row]) + column, values);
    }
    scatter(at(row, column), step_, lesser(width_ - column, kLanes), values);
  }

 private:
  static constexpr u64 byte_mask(int count) { return ~u64{0} >> (64 - count * sizeof(Stored)); }

  [[gnu::noinline]] static Floats gather(const Stored* first, i64 step, int count) {
    Stored elements[kLanes] = {};
#if WARPLOOM_VECTOR_BYTES == 64
    if (step == 1) {
      const __m512i bytes = _mm512_maskz_loadu_epi8(byte_mask(count), first);
      std::memcpy(elements, &bytes, sizeof elements);
      return Element::read(elements);
    }
#endif
    for (int i = 0; i < count; ++i) elements[i] = first[i * step];
    return Element::read(elements);
  }

  [[gnu::noinline]] static void scatter(Stored* first, i64 step, int count, Floats values) {
    Stored elements[kLanes];
    Element::write(elements, values);
#if WARPLOOM_VECTOR_BYTES == 64
    if (step == 1) {
      __m512i bytes{};
      std::memcpy(&bytes, elements, sizeof elements);
      return _mm512_mask_storeu_epi8(first, byte_mask(count), bytes);
    }
#endif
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
