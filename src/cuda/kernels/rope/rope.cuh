// Rotates q and k, and stores k and v in the cache. A thread takes one strip of a few heads of one
// token, so threads share nothing, and a row may be rotated in place.
//
// Constants: kDType; kInterleaved; kWidth, which divides every row, its pairs and its alignment.

#include "cuda/kernels/ptx/element.cuh"
#include "cuda/kernels/rope/params.h"

namespace warploom {

using Element = TypeOf<kDType>;

struct alignas(sizeof(Element) * kWidth) Vector {
  Element items[kWidth];
};

struct Strip {
  Vector halves[2];

  /// `side` tells the two members of a pair apart.
  WARPLOOM_INLINE Element& member(int pair, int side) {
    const int index = kInterleaved ? 2 * pair + side : side * kWidth + pair;
    return halves[index / kWidth].items[index % kWidth];
  }
};

WARPLOOM_INLINE void rotate(Strip (&strips)[kRopeHeadsPerThread], const Phase* steps,
                            u64 position) {
#pragma unroll
  for (int pair = 0; pair < kWidth; ++pair) {
    float sine, cosine;
    sincospif(half_turns(position * steps[pair]), &sine, &cosine);
#pragma unroll
    for (Strip& strip : strips) {
      const float x = to_float(strip.member(pair, 0)), y = to_float(strip.member(pair, 1));
      strip.member(pair, 0) = from_float<Element>(x * cosine - y * sine);
      strip.member(pair, 1) = from_float<Element>(x * sine + y * cosine);
    }
  }
}

/// Calls `visit` with each vector of the strips that exists, and its place in `rows`.
template <class Visit>
WARPLOOM_INLINE void for_vectors(Strip (&strips)[kRopeHeadsPerThread], const RopeStream& stream,
                                 const HeadRows& rows, KeyPlace place, int first_head,
                                 const int (&columns)[2], const Visit& visit) {
#pragma unroll
  for (int head = 0; head < kRopeHeadsPerThread; ++head) {
    Element* row = rows.at<Element>(place, first_head + head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first_head + head >= stream.heads || columns[half] >= stream.columns) continue;
      const i64 offset = columns[half] * (kWidth == 1 ? rows.column_stride : 1);
      visit(strips[head].halves[half], *reinterpret_cast<Vector*>(row + offset));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kRopeThreads)
    rope(const __grid_constant__ RopeParams params) {
  const RopeProblem& problem = params.problem;
  const i64 thread = i64{blockIdx.x} * kRopeThreads + threadIdx.x;
  const i64 row_group = thread / params.strips, index = row_group / params.head_groups;
  if (index >= problem.tokens) return;
  const int own_strip = thread - row_group * params.strips;

  const RopeStream* stream = problem.streams;
  int first_head = (row_group - index * params.head_groups) * kRopeHeadsPerThread;
  for (; first_head >= stream->heads; ++stream) {
    first_head -= round_up(stream->heads, kRopeHeadsPerThread);
  }
  const RopeToken token = problem.token(index);
  if (stream->into_cache && !token.stored) return;

  const int pair = (params.first_strip + own_strip) * kWidth;
  const bool turns = pair < stream->pairs, apart = turns && !kInterleaved;
  const int columns[2] = {apart ? pair : 2 * pair,
                          apart ? pair + stream->pairs : 2 * pair + kWidth};
  Strip strips[kRopeHeadsPerThread] = {};
  for_vectors(strips, *stream, stream->source, token.own, first_head, columns,
              [](Vector& held, const Vector& stored) { held = stored; });
  if (turns) rotate(strips, params.steps + own_strip * kWidth, token.position);
  for_vectors(strips, *stream, stream->target, stream->into_cache ? token.slot : token.own,
              first_head, columns, [](const Vector& held, Vector& stored) { stored = held; });
}

}  // namespace warploom
