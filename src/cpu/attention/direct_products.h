#pragma once

#include "cpu/attention/unit.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// The two products of the forward pass for a few rows to each kv head, where memory is the limit.
/// Keys and values are read once, where they lie, with a head's columns along the lanes. A panel
/// may span several kv heads, so that a cache whose heads lie side by side is read in order.
class DirectProducts {
 public:
  using Format = Float32Format;

  /// What a panel keeps, [row][column].
  struct Held {
    Tile q, out;
  };

  DirectProducts(const AttentionProblem& problem, Arena& /*arena*/) : problem_(problem) {}

  Held take(Arena& arena) const {
    return {Tile::take(arena, kPanelRows, problem_.head_size()),
            Tile::take(arena, kPanelRows, problem_.value_size())};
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
    sweep(problem_.k, panel, keys, [&]<class Element, int kRows>(Patch<Element, kRows> patch) {
      for (int key = 0; key < patch.keys; key += kLanes / kRows) {
        patch.dot(scores, held.q, key, scale);
      }
    });
  }

  void accumulate(Held held, Tile weights, const Panel& panel, Interval keys,
                  const float* shrink) const {
    const int width = problem_.value_size();
    for (int row = 0; row < panel.rows; ++row) {
      for (int column = 0; column < width; column += kLanes) {
        held.out.set(row, column, held.out.get(row, column) * shrink[row]);
      }
    }
    sweep(problem_.v, panel, keys, [&]<class Element, int kRows>(Patch<Element, kRows> patch) {
      int column = 0;
      for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
        patch.template weigh<kVectors>(held.out, weights, column);
      }
      for (; column < width; column += kLanes) patch.template weigh<1>(held.out, weights, column);
    });
  }

  static Tile finish(Held held, int /*rows*/) { return held.out; }

 private:
  static constexpr int kPatchKeys = 16, kVectors = kLanes == 16 ? 4 : 2;
  static_assert(kTileKeys + kPatchKeys <= Rows::kCapacity && kTileKeys % kPatchKeys == 0);

  struct Place {
    std::byte* const* starts;  ///< Of its keys, at the unit's first kv head.
    i64 head_offset;
    int first_row, first_key, keys, width;
  };

  /// kRows adjacent rows of a panel, and up to kPatchKeys keys of the kv head that they share.
  template <class Element, int kRows>
  struct Patch : Place {
    /// Also fetches the same place in the next patch, which spreads the requests among the
    /// arithmetic.
    WARPLOOM_INLINE Floats read(int key, i64 column) const {
      using Stored = typename Element::Stored;
      const i64 offset = head_offset + column;
      prefetch(reinterpret_cast<const Stored*>(starts[key + kPatchKeys]) + offset);
      return Element::read(reinterpret_cast<const Stored*>(starts[key]) + offset);
    }

    /// The scores of as many keys, from `first` on, as make one vector.
    WARPLOOM_INLINE void dot(Tile scores, Tile q, int first, float scale) const {
      constexpr int kKeys = kLanes / kRows;
      Square sums = {};
      for (int column = 0; column < width; column += kLanes) {
        WARPLOOM_UNROLL
        for (int key = 0; key < kKeys; ++key) {
          const Floats k = read(first + key, column);
          WARPLOOM_UNROLL
          for (int row = 0; row < kRows; ++row) {
            Floats& sum = sums[key * kRows + row];
            sum = multiply_add(q.get(first_row + row, column), k, sum);
          }
        }
      }
      float totals[kKeys][kRows];
      store(&totals[0][0], row_sums(sums) * scale);
      WARPLOOM_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        std::memcpy(scores.at(first_key + first + key, first_row), totals[key], sizeof totals[key]);
      }
    }

    /// Adds the weighted values to kCount vectors of each row.
    template <int kCount>
    WARPLOOM_INLINE void weigh(Tile out, Tile weights, int column) const {
      Floats sums[kCount][kRows] = {};
      for (int key = 0; key < keys; ++key) {
        const float* weight = weights.at(first_key + key, first_row);
        WARPLOOM_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const Floats v = read(key, column + i * kLanes);
          WARPLOOM_UNROLL
          for (int row = 0; row < kRows; ++row) {
            sums[i][row] = multiply_add(splat(weight[row]), v, sums[i][row]);
          }
        }
      }
      WARPLOOM_UNROLL
      for (int i = 0; i < kCount * kRows; ++i) {
        float* target = out.at(first_row + i % kRows, column + i / kRows * kLanes);
        store(target, load(target) + sums[i / kRows][i % kRows]);
      }
    }
  };

  /// Covers a panel and a tile of keys with patches.
  template <class Visit>
  [[gnu::noinline]] void sweep(const TensorView& cache, const Panel& panel, Interval keys,
                               const Visit& visit) const {
    // Patches look past the tile's end, where the sequence's last key stands in for missing ones.
    const int listed = round_up(keys.size(), kPatchKeys) + kPatchKeys;
    Rows rows =
        unit_->key_rows(cache, {keys.begin, lesser(keys.begin + listed, unit_->keys.length)});
    for (int key = rows.count; key < listed; ++key) rows.starts[key] = rows.starts[key - 1];

    const int head_rows = unit_->queries.length * unit_->grid.fold();
    visit_element(cache.dtype, [&]<class Element>(Element) {
      for (int key = 0; key < keys.size(); key += kPatchKeys) {
        const int count = lesser(keys.size() - key, kPatchKeys);
        for (int kv_head = 0; kv_head * head_rows < panel.rows; ++kv_head) {
          const Place place{
              rows.starts + key, kv_head * cache.strides[2], kv_head * head_rows, key, count,
              rows.width};
          cover<Element, 4>(place, head_rows, visit);
        }
      }
    });
  }

  /// Covers `rows` rows, from `place` on, with ever smaller patches.
  template <class Element, int kRows, class Visit>
  static WARPLOOM_INLINE void cover(Place place, int rows, const Visit& visit) {
    for (; rows >= kRows; rows -= kRows, place.first_row += kRows) {
      visit(Patch<Element, kRows>{place});
    }
    if constexpr (kRows > 1) cover<Element, kRows / 2>(place, rows, visit);
  }

  const AttentionProblem& problem_;
  const Unit* unit_ = nullptr;
};

}  // namespace warploom::cpu::WARPLOOM_ISA
