#pragma once

// The block's shared memory, and the two ends of the ring through which operands pass.

#include "cuda/kernels/matmul/schedule.cuh"
#include "cuda/kernels/ptx/tma.cuh"
#include "cuda/kernels/tile/group_product.cuh"
#include "cuda/kernels/tile/ring.cuh"

namespace warploom::matmul {

using Element = TypeOf<kDType>;
using Box = SwizzledTile<Element, kBoxSize, kBoxSize>;
using Sums = Fragment<kWidth>;

constexpr int kGroups = kBlockRows / kGroupRows, kConsumerWarps = kGroups * kGroupWarps;
constexpr int kBoxes = kWidth / kBoxSize;
constexpr Addend kAdded = Addend{kAddend};

/// One step of the depth.
struct Operands {
  Box a[kGroups], b[kBoxes];

  WARPLOOM_INLINE auto a_view(int group) const {
    if constexpr (kTransposedA) {
      return transposed(a[group].view());
    } else {
      return a[group].view();
    }
  }
  /// Neighbouring boxes are further rows of one tile, or further panels.
  WARPLOOM_INLINE auto b_view() const {
    return TileView<Element, kBoxSize, kWidth, sizeof(Box), kTransposedB>{b[0].panel(0)};
  }
};

/// A matrix that is added follows the tile's last step through the ring, in these portions.
struct AddendPortion {
  static constexpr int kWide = 2;
  Box boxes[kWide][kGroups];
};

constexpr int kAddendPortions =
    kAdded == Addend::kMatrix ? ceil_div(kBoxes, AddendPortion::kWide) : 0;

union Slot {
  Operands operands;
  AddendPortion addend;
};

using ParkedTile = SwizzledTile<Element, kFragmentRows, kParkedBoxes * kBoxSize>;
using ParkedTiles = SharedArray<ParkedTile, kConsumerWarps, RingBarriers>;
using Slots = Ring<Slot, kStages, BeforeRings<ParkedTiles>>;
static_assert(Slots::kEnd <= kSharedBytes);

/// One thread. It loads its block's rows of A, and half of B for both blocks of the cluster.
class Producer {
 public:
  WARPLOOM_INLINE explicit Producer(const Params& params) : params_(params) {}

  WARPLOOM_INLINE void run() {
    for (int ticket = first_ticket(); ticket < params_.tickets; ticket += ticket_step()) {
      const Corner corner = corner_of(params_, ticket);
#pragma unroll 1
      for (int part = 0; part < params_.depth.parts; ++part) load_part(ticket, corner, part);
      if constexpr (kAdded == Addend::kMatrix) load_addend(corner);
    }
    // The block must outlive the other one's last signals.
    for (int stage = 0; stage < kStages; ++stage) slots_.acquire(), slots_.skip();
  }

 private:
  /// `lower` moves down the box as it lies in memory.
  template <bool kDepthIsInner>
  WARPLOOM_INLINE static Coordinates<3> box_at(int batch, int across, int depth, int lower = 0) {
    if (kDepthIsInner) return {depth, across + lower, batch};
    return {across, depth + lower, batch};
  }

  WARPLOOM_INLINE void load_part(int ticket, const Corner& corner, int part) {
    constexpr int kSharedRows = shared_box_rows(kWidth);
    const TensorMap& a = params_.a[corner.row.part * params_.depth.parts + part];
    const TensorMap* b = &params_.b[corner.column.part * params_.depth.parts + part];
    const int bytes = sizeof(Operands) - (ticket < params_.whole_tickets ? 0 : sizeof(Box));
#pragma unroll 1
    for (int depth = 0; depth < params_.depth.sizes[part]; depth += kBoxSize) {
      slots_.acquire();
      const Operands& to = slots_.slot().operands;
      const Barrier& full = slots_.promise(bytes);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (sits_out(params_, ticket, group)) continue;
        const int row = corner.row.first + group * kGroupRows;
        load_box(to.a[group].panel(0), a, box_at<!kTransposedA>(corner.batch, row, depth), full);
      }
#pragma unroll
      for (u32 first = 0; first < kWidth; first += kClusterBlocks * kSharedRows) {
        const u32 line = first + rank_in_cluster() % u32{kClusterBlocks} * kSharedRows;
        const int box = line / kBoxSize, lower = line % kBoxSize;
        const int column = corner.column.first + box / kFactors * kBoxSize;
        broadcast_box<kClusterBlocks>(to.b[0].panel(0) + line * kPanelRowBytes, b[box % kFactors],
                                      box_at<kTransposedB>(corner.batch, column, depth, lower),
                                      full);
      }
    }
  }

  WARPLOOM_INLINE void load_addend(const Corner& corner) {
#pragma unroll
    for (int first = 0; first < kBoxes; first += AddendPortion::kWide) {
      const int count = lesser(+AddendPortion::kWide, kBoxes - first);
      slots_.acquire();
      const AddendPortion& to = slots_.slot().addend;
      const Barrier& full = slots_.promise(count * kGroups * sizeof(Box));
#pragma unroll
      for (int i = 0; i < count * kGroups; ++i) {
        const int box = i / kGroups, group = i % kGroups;
        const Coordinates<3> at{corner.column.first + (first + box) * kBoxSize,
                                corner.row.first + group * kGroupRows, corner.batch};
        load_box(to.boxes[box][group].panel(0), params_.addend, at, full);
      }
    }
  }

  const Params& params_;
  Slots slots_;
};

/// A consumer warp's end of the ring. It takes a slot before it gives the last one back.
class Inbox {
 public:
  WARPLOOM_INLINE const Slot& take() {
    taken_.wait();
    const Slot& slot = taken_.slot();
    taken_.skip();
    return slot;
  }
  WARPLOOM_INLINE void release_oldest() { released_.release_in_cluster<kClusterBlocks>(); }

 private:
  Slots taken_, released_;
};

}  // namespace warploom::matmul
