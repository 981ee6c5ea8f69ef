#pragma once

#include "cuda/kernels/attention/walk.cuh"

namespace warploom {

using BiasElement = TypeOf<kBiasDType>;

/// Reads the bias straight from global memory, whatever its type and strides.
struct GlobalBias {
  template <class Place, int kColumns>
  WARPLOOM_INLINE void add_to(Fragment<kColumns>& scores, const Place& place) const {
    const BiasTable& table = place.parts.bias;
    const Visibility lengths = place.visibility();
    scores.transform([&](float score, int i) {
      const int query = place.query(i), key = place.key(i);
      const bool inside = query < lengths.queries && key < lengths.keys;
      const BiasElement* at = static_cast<const BiasElement*>(table.data) +
                              table.origin(place.work.queries, place.work.keys, place.head(i)) +
                              query * table.query_stride + key * table.key_stride;
      return biased(score, inside ? *at : BiasElement{});
    });
  }

 private:
  WARPLOOM_INLINE static float biased(float score, bool visible) {
    return visible ? score : -infinity();
  }
  template <class T>
  WARPLOOM_INLINE static float biased(float score, T bias) {
    return score + to_float(bias);
  }
};

/// Turns products of queries and keys into scores, in the units of score_scale(). Returns the soft
/// cap's derivative.
template <class Place, int kColumns, class Bias>
WARPLOOM_INLINE Fragment<kColumns> modify_scores(Fragment<kColumns>& scores, const Place& place,
                                                 const Bias& bias) {
  const AttentionParts& parts = place.parts;
  Fragment<kColumns> cap_slopes{};
  if constexpr (kSoftcap) {
    const float inner_scale = parts.scale * fast_reciprocal(parts.softcap);
    scores.transform([&](float product, int i) {
      const float bent = kFloat32 ? tanhf(product * inner_scale) : fast_tanh(product * inner_scale);
      cap_slopes[i] = 1 - bent * bent;
      return __fmul_rn(bent, parts.softcap);
    });
  } else if constexpr (!kPlainScores) {
    scores.scale(parts.scale);
  }
  if constexpr (kBias) bias.add_to(scores, place);
  if constexpr (kAlibi) {
    constexpr int kColumnSign = Place::kRowSide == Side::kQueries ? -1 : 1;
    scores.transform([&](float score, int i) {
      // One conversion serves a row: floats count exactly up to 2^24.
      const int first = 2 * half_of(i);
      const float distance = place.query(first) + place.visibility().offset() - place.key(first);
      return fmaf(-place.alibi(i), fabsf(distance + kColumnSign * column_of(i)), score);
    });
  }
  return cap_slopes;
}

}  // namespace warploom
