#pragma once

#include "core/portable/band.h"
#include "core/portable/dropout.h"
#include "core/portable/pattern.h"
#include "core/portable/sequences.h"

namespace warploom {

/// The bias, or its gradient. Strides are in elements, and 0 along a broadcast axis.
struct BiasTable {
  void* data = nullptr;
  i64 batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;

  /// The element for the first query and key of a sequence.
  WARPLOOM_INLINE constexpr i64 origin(Span queries, Span keys, int head) const {
    return queries.batch * batch_stride + head * head_stride + queries.start * query_stride +
           keys.start * key_stride;
  }
};

/// Everything about an attention call but q, k and v, as every kernel reads it. A null pointer or a
/// zero marks a part that is not in use.
struct AttentionParts {
  int sequences = 0, heads = 0, kv_heads = 0;
  SpanTable queries{}, keys{};
  PageTable pages{};

  Band band{};
  PatternTable pattern{};

  float scale = 0, softcap = 0;
  BiasTable bias{};
  const float* alibi = nullptr;  ///< [sequence * alibi_stride + head]
  int alibi_stride = 0;
  const float* sinks = nullptr;

  DropoutRate dropout{};
  const u64* seed = nullptr;

  WARPLOOM_INLINE constexpr int heads_per_kv() const { return heads / kv_heads; }
  WARPLOOM_INLINE constexpr bool dense() const {
    return queries.dense() && keys.dense() && pages.entries == nullptr;
  }
  /// Where a sequence's first query lies in the LSE.
  WARPLOOM_INLINE constexpr i64 lse_origin(Span span, int head) const {
    return (static_cast<i64>(span.batch) * heads + head) * queries.rows + span.start;
  }
};

}  // namespace warploom
