#pragma once

#include "cpu/simd/vector.h"
#include "warploom/tensor.h"

// Each type below reads and writes kLanes adjacent elements of one dtype, as float32.

namespace warploom::cpu::WARPLOOM_ISA {

// GCC 12 turns a plain conversion into several instructions where one would do.

WARPLOOM_INLINE Words zero_extend(Halves halves) {
#if WARPLOOM_VECTOR_BYTES == 64
  return as<Words>(_mm512_cvtepu16_epi32(as<__m256i>(halves)));
#elif WARPLOOM_VECTOR_BYTES == 32
  return as<Words>(_mm256_cvtepu16_epi32(as<__m128i>(halves)));
#else
  return to<Words>(halves);
#endif
}

WARPLOOM_INLINE Words load_widened(const u16* source) { return zero_extend(load<Halves>(source)); }

WARPLOOM_INLINE Ints load_signed(const u8* source) {
#if WARPLOOM_VECTOR_BYTES == 64
  return as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(source)));
#elif WARPLOOM_VECTOR_BYTES == 32
  return as<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
#else
  using Bytes = signed char __attribute__((vector_size(kLanes)));
  return to<Ints>(load<Bytes>(source));
#endif
}

struct Float32 {
  using Stored = float;
  static constexpr DType kDType = DType::kFloat32;

  static WARPLOOM_INLINE Floats read(const float* source) { return load(source); }
  static WARPLOOM_INLINE void write(float* target, Floats values) { store(target, values); }
};

struct BFloat16 {
  using Stored = u16;
  static constexpr DType kDType = DType::kBFloat16;

  static WARPLOOM_INLINE Floats read(const u16* source) {
    return as<Floats>(load_widened(source) << 16);
  }
  static WARPLOOM_INLINE void write(u16* target, Floats values) {
#ifdef WARPLOOM_FOR_AVX512_BF16
    store(target, _mm512_cvtneps_pbh(values));
#else
    const auto bits = as<Words>(values);
    const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    store(target, to<Halves>(magnitude(values) <= kInfinity ? nearest_even : 0x7fc0));
#endif
  }
};

struct Float16 {
  using Stored = u16;
  static constexpr DType kDType = DType::kFloat16;

  static WARPLOOM_INLINE Floats read(const u16* source) { return widen(load<Halves>(source)); }

#if WARPLOOM_VECTOR_BYTES == 64
  static WARPLOOM_INLINE Floats widen(Halves halves) {
    return _mm512_cvtph_ps(as<__m256i>(halves));
  }
  static WARPLOOM_INLINE void write(u16* target, Floats values) {
    store(target, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
#elif WARPLOOM_VECTOR_BYTES == 32
  static WARPLOOM_INLINE Floats widen(Halves halves) {
    return _mm256_cvtph_ps(as<__m128i>(halves));
  }
  static WARPLOOM_INLINE void write(u16* target, Floats values) {
    store(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static constexpr u32 kRebias = (127 - 15) << 23, kInfinite = 0x7c00, kNormal = 0x400;

  static WARPLOOM_INLINE Floats widen(Halves halves) {
    const Words bits = zero_extend(halves), size = bits & 0x7fff;
    const Words normal = (size << 13) + kRebias;
    const auto subnormal = as<Words>(to<Floats>(as<Ints>(size)) * 0x1p-24F);
    const Words wide = size < kNormal ? subnormal : size < kInfinite ? normal : normal + kRebias;
    return as<Floats>(wide | (bits & 0x8000) << 16);
  }
  static WARPLOOM_INLINE void write(u16* target, Floats values) {
    const Floats size = magnitude(values);
    const auto bits = as<Words>(size);
    const Words normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    // The last place of a half is worth 2^-24, so the addition does the rounding.
    const Words subnormal = as<Words>(size + 0.5F) - as<u32>(0.5F);
    const Words special = size <= kInfinity ? Words{} + kInfinite : 0x7e00;
    const Words narrow = size < 0x1p-14F ? subnormal : size < 0x1p16F ? normal : special;
    store(target, to<Halves>(narrow | (as<Words>(values) >> 16 & 0x8000)));
  }
#endif
};

/// 1 for true and 0 for false.
struct Bool {
  using Stored = u8;

  static WARPLOOM_INLINE Floats read(const u8* source) {
    return load_signed(source) != 0 ? splat(1) : splat(0);
  }
};

/// Calls `visit` with the type above that stands for a floating-point dtype.
template <class Visit>
WARPLOOM_INLINE void visit_element(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kBFloat16:
      return visit(BFloat16{});
    case DType::kFloat16:
      return visit(Float16{});
    default:
      return visit(Float32{});
  }
}

}  // namespace warploom::cpu::WARPLOOM_ISA
