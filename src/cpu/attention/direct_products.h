#pragma once

#include "cpu/attention/patch.h"
#include "cpu/attention/unit.h"
#include "cpu/simd/codes.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// The two products of the forward pass for a few rows to each kv head, where memory is the limit.
/// Keys and values are read once, a patch at a time, and never packed. A panel may span several kv
/// heads, so that a cache whose heads lie side by side is read in order.
class DirectProducts {
 public:
  using Format = Float32Format;

  /// What a panel keeps, [row][column].
  struct Held {
    Tile q, out;
  };

  DirectProducts(const AttentionProblem& problem, Arena& arena)
      : problem_(problem), stage_(take_stage(problem, kPatchKeys, arena)) {}

  Held take(Arena& arena) const {
    return {Tile::take(arena, kPanelRows, round_up(problem_.head_size(), kLanes)),
            Tile::take(arena, kPanelRows, round_up(problem_.value_size(), kLanes))};
  }

  /// Patches do their own prefetching.
  static Prefetcher* prefetcher() { return nullptr; }

  static void start(Held held, const Rows& q) {
    pack_along<Format>(held.q, q);
    held.out.clear(q.count);
  }

  void enter(const Unit& unit, Interval /*keys*/) { unit_ = &unit; }

  void score(Tile scores, Held held, const Panel& panel, Interval keys) const {
    // The softmax works on whole vectors, and should meet no leftovers in the last.
    const int last_vector = (panel.rows - 1) / kLanes * kLanes;
    for (int key = 0; key < keys.size(); ++key) scores.set(key, last_vector, Floats{});
    const float scale = problem_.parts.scale;
    sweep({problem_.k, problem_.cache_scales.k}, panel, keys,
          [=](const auto patch) { patch.score(scores, held.q, scale); });
  }

  void accumulate(Held held, Tile weights, const Panel& panel, Interval keys,
                  const float* shrink) const {
    for (int row = 0; row < panel.rows; ++row) {
      for (int column = 0; column < held.out.stride; column += kLanes) {
        held.out.set(row, column, held.out.get(row, column) * shrink[row]);
      }
    }
    sweep({problem_.v, problem_.cache_scales.v}, panel, keys,
          [=](const auto patch) { patch.accumulate(held.out, weights); });
  }

  static Tile finish(Held held, int /*rows*/) { return held.out; }

 private:
  static_assert(kTileKeys + kPatchKeys <= Rows::kCapacity && kTileKeys % kPatchKeys == 0);

  /// Covers a panel and a tile of keys with patches. Rows that are not whole vectors of floats go
  /// through the stage.
  template <class Visit>
  [[gnu::noinline]] void sweep(Cache cache, const Panel& panel, Interval keys,
                               const Visit& visit) const {
    const Rows rows = list_ahead(cache.elements, keys);
    const Rows scales = list_ahead(cache.scales, cache.scales ? keys : Interval{});
    const int width = round_up(static_cast<int>(elements_in_row(cache.elements)), kLanes);
    const bool in_place = !cache.scales && rows.step == 1 && rows.width == width;
    std::byte* staged[2 * kPatchKeys];
    for (int i = 0; i < 2 * kPatchKeys; ++i) {
      staged[i] = reinterpret_cast<std::byte*>(stage_.at(i % kPatchKeys));
    }

    const int head_rows = unit_->queries.length * unit_->grid.fold();
    visit_element(in_place ? rows.dtype : DType::kFloat32, [&]<class Element>(Element) {
      for (int key = 0; key < keys.size(); key += kPatchKeys) {
        const int count = lesser(keys.size() - key, kPatchKeys);
        for (int head = 0; head * head_rows < panel.rows; ++head) {
          const i64 offset = head * cache.elements.strides[2];
          PatchPlace place{rows.starts + key, offset, width, key, count, head * head_rows};
          if (!in_place) {
            const Rows patch = take_patch(rows, key, offset);
            if (cache.scales) {
              dequantize<Float32>(stage_, patch,
                                  take_patch(scales, key, head * cache.scales.strides[2]));
            } else {
              pack_along<Float32Format>(stage_, patch);
            }
            place.starts = staged;
            place.offset = 0;
          }
          cover_with_patches<Element>(place, head_rows, visit);
        }
      }
    });
  }

  /// Lists whole patches, and one more. The sequence's last key stands in for those beyond it.
  Rows list_ahead(const TensorView& tensor, Interval keys) const {
    const int listed = keys.size() > 0 ? round_up(keys.size(), kPatchKeys) + kPatchKeys : 0;
    Rows rows =
        unit_->key_rows(tensor, {keys.begin, lesser(keys.begin + listed, unit_->keys.length)});
    for (int key = rows.count; key < listed; ++key) rows.starts[key] = rows.starts[key - 1];
    return rows;
  }

  /// One patch of the list, `offset` elements on. Prefetches the next.
  static Rows take_patch(const Rows& list, int first, i64 offset) {
    const i64 size = size_of(list.dtype);
    Rows patch;
    patch.dtype = list.dtype;
    patch.count = kPatchKeys;
    patch.width = list.width;
    patch.step = list.step;
    for (int key = 0; key < kPatchKeys; ++key) {
      patch.starts[key] = list.starts[first + key] + offset * size;
      prefetch(list.starts[first + kPatchKeys + key] + offset * size, list.width * size);
    }
    return patch;
  }

  const AttentionProblem& problem_;
  const Tile stage_;
  const Unit* unit_ = nullptr;
};

}  // namespace warploom::cpu::WARPLOOM_ISA
