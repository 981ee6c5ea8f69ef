#pragma once

// A warp's 16 rows of a finished tile, rounded, on their way through the epilogue.
//
// An epilogue never sees a fragment. It gets the same eight neighbouring elements of each factor,
// and a Spot from which it reads and writes any matrix of the result's shape:
//
//   struct Epilogue {
//     Epilogue(const Params&, const Spot&);   // Starts its loads, some steps ahead.
//     void finish(const Params&, const Spot&, const Run (&products)[kFactors]) const;
//   };

#include "cuda/kernels/matmul/pipeline.cuh"
#include "cuda/kernels/tile/global_rows.cuh"

namespace warploom::matmul {

/// Eight neighbouring elements of a row.
struct Run {
  static constexpr int kSize = 8;

  uint4 bits;

  /// Element i is value(i), rounded.
  template <class Value>
  WARPLOOM_INLINE static Run of(Value value) {
    const auto pair = [&](int i) { return pack<Element>(value(i), value(i + 1)); };
    return {{pair(0), pair(2), pair(4), pair(6)}};
  }
  WARPLOOM_INLINE float operator[](int i) const {
    const u32 pairs[] = {bits.x, bits.y, bits.z, bits.w};
    const float2 pair = unpack<Element>(pairs[i / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  }
};

/// Where a Run lies. Outside the result it loads zeros and stores nothing.
struct Spot {
  int matrix;  ///< In Params::out.
  int batch, row, column;
  bool exists;

  WARPLOOM_INLINE Element* in(const Rows& rows) const {
    return static_cast<Element*>(rows.data) + batch * rows.batch_stride + row * rows.row_stride +
           column;
  }
  WARPLOOM_INLINE Run load(const Rows& from) const { return {load_chunk_if(exists, in(from))}; }
  WARPLOOM_INLINE void store(const Rows& to, const Run& run) const {
    store_if(exists && to.data != nullptr, in(to), run.bits);
  }
};

template <class Epilogue>
class Outbox {
  static constexpr int kLanesPerRow = kBoxSize / Run::kSize, kPieceRows = kWarpSize / kLanesPerRow;
  static constexpr int kPiecesPerBox = kFragmentRows / kPieceRows;
  static constexpr int kParkedPairs = kParkedBoxes * kBoxSize / 4;
  static constexpr int kHeldPairs = kWidth / 4 - kParkedPairs;
  static_assert(kHeldPairs >= 0 && kParkedBoxes % kFactors == 0);
  static_assert(!kTransposedOut || (kFactors == 1 && !kSymmetric));

 public:
  /// In a piece, each lane has one Run of each factor.
  static constexpr int kPieces = kBoxes / kFactors * kPiecesPerBox;

  WARPLOOM_INLINE Outbox(const Params& params, int warp) : params_(params), warp_(warp) {}

  WARPLOOM_INLINE void address_to(const Corner& corner) {
    matrix_ = corner.row.part * params_.columns.parts + corner.column.part;
    batch_ = corner.batch;
    row_ = corner.row.first + warp_ * kFragmentRows, column_ = corner.column.first;
    rows_ = params_.rows.sizes[corner.row.part];
    columns_ = params_.columns.sizes[corner.column.part];
  }

  WARPLOOM_INLINE void fill(const Sums& sums) {
    const auto packed = rounded<Element>(sums);
    park<kParkedPairs>(packed.pairs);
#pragma unroll
    for (int i = 0; i < kHeldPairs; ++i) held_[i] = packed.pairs[kParkedPairs + i];
  }

  /// Calls meanwhile(piece) once a piece, between the epilogue's loads and their use.
  template <int kUnrolled = 1, class Meanwhile>
  WARPLOOM_INLINE void empty(Meanwhile meanwhile) {
#pragma unroll kUnrolled
    for (u32 piece = 0; piece < kPieces; ++piece) {
      const u32 box = piece / kPiecesPerBox, quarter = piece % kPiecesPerBox;
      const auto [row, column] = place_in_box(quarter);
      const Spot spot = spot_at(row, box * kBoxSize + column);
      const Epilogue epilogue(params_, spot);
      meanwhile(piece);

      if (kHeldPairs > 0 && piece != 0 && piece % (kParkedBoxes / kFactors * kPiecesPerBox) == 0) {
        park_held();
      }
      Run products[kFactors];
#pragma unroll
      for (int factor = 0; factor < kFactors; ++factor) {
        const u32 parked_box = (box * kFactors + factor) % kParkedBoxes;
        products[factor] = {parked().piece(row, parked_box * kBoxSize + column)};
      }
      epilogue.finish(params_, spot, products);
      if constexpr (kSymmetric) mirror(epilogue, box * kBoxSize + quarter * kFragmentRows);
    }
  }

 private:
  WARPLOOM_INLINE ParkedTile& parked() const { return ParkedTiles::at(warp_); }

  struct Place {
    u32 row, column;
  };

  /// Where the lane's Run of a piece is parked. A transposed piece is one square of 16, whose rows
  /// are dealt out so that eight lanes read from different banks.
  WARPLOOM_INLINE static Place place_in_box(u32 quarter) {
    const u32 self = lane();
    if constexpr (kTransposedOut) {
      return {self / 16 * 8 + self % 8 / 2 * 2 + self / 8 % 2,
              quarter * kFragmentRows + self % 2 * Run::kSize};
    }
    return {quarter * kPieceRows + self / kLanesPerRow, self % kLanesPerRow * Run::kSize};
  }

  /// With kTransposedOut, each square of 16 is transposed where it lies.
  template <int kPairs>
  WARPLOOM_INLINE void park(const u32* pairs) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPairs; i += 4) {
      if constexpr (kTransposedOut) {
        parked().store_block_transposed(0, 4 * i, pairs + i);
      } else {
        parked().store_block(0, 4 * i, pairs + i);
      }
    }
    __syncwarp();
  }

  /// What still does not fit moves up, since registers cannot be indexed.
  WARPLOOM_INLINE void park_held() {
    park<lesser(kHeldPairs, kParkedPairs)>(held_);
#pragma unroll
    for (int i = kParkedPairs; i < kHeldPairs; ++i) held_[i - kParkedPairs] = held_[i];
  }

  /// Of a symmetric result, each square of 16 above the diagonal is left to its mirror image.
  WARPLOOM_INLINE Spot spot_at(int row, int column) const {
    if constexpr (kTransposedOut) {
      const int in_square = column % kFragmentRows;
      const int to_row = column_ + column - in_square + row, to_column = row_ + in_square;
      return {matrix_, batch_, to_row, to_column, to_row < columns_ && to_column < rows_};
    }
    row += row_, column += column_;
    const bool mirrored = kSymmetric && column >= row_ + kFragmentRows;
    return {matrix_, batch_, row, column, row < rows_ && column < columns_ && !mirrored};
  }

  /// Sends off the transpose of the 16 x 16 square at `column`.
  WARPLOOM_INLINE void mirror(const Epilogue& epilogue, u32 column) const {
    u32 words[kQuad];
    parked().load_block_transposed(words, 0, column % (kParkedBoxes * kBoxSize));
    transpose_quad(words);
    const int first_row = column_ + column, to_column = row_ + lane() % kQuad / 2 * Run::kSize;
    const Spot spot{matrix_, batch_, first_row + lane_row() + lane() % 2 * 8, to_column,
                    first_row < row_ && to_column < columns_};
    const Run products[kFactors] = {{{words[0], words[1], words[2], words[3]}}};
    epilogue.finish(params_, spot, products);
  }

  const Params& params_;
  const int warp_;
  // Before the first tile, nothing exists.
  int matrix_ = 0, batch_ = 0, row_ = 0, column_ = 0, rows_ = 0, columns_ = 0;
  u32 held_[greater(kHeldPairs, 1)] = {};
};

}  // namespace warploom::matmul
