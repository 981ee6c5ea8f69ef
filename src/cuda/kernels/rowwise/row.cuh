#pragma once

#include "cuda/kernels/rowwise/activation.cuh"
#include "cuda/kernels/rowwise/params.h"
#include "cuda/kernels/rowwise/piece.cuh"
#include "cuda/kernels/rowwise/team.cuh"

namespace warploom {

/// The `Row` of core/portable/rowwise/ops.h. A team holds a segment of the row in its registers,
/// kPieces pieces in each thread. Unless the kernel streams, that is all of the row or strip, so
/// memory is read once, and all of a thread's loads are in flight together.
class DeviceRow {
  static constexpr int kPieceStep = kTeam * kLanes, kSegment = kPieces * kPieceStep;
  static constexpr int kFirstResult = kOut, kResults = kSlots - kOut;
  using Elements = Piece<kLanes>;

 public:
  using Value = float;
  using Math = DeviceMath<Either<kOutType != 0 && kOutXType != 0 && kOutYType != 0, Half, float>>;

  static WARPLOOM_INLINE float infinity() { return warploom::infinity(); }
  static WARPLOOM_INLINE float log(float x) { return fast_log(x); }
  static WARPLOOM_INLINE float inverse_root(float x) { return rsqrtf(x); }
  static WARPLOOM_INLINE float maximum(float x, float peak) { return fmaxf(x, peak); }
  static WARPLOOM_INLINE Activated<Math> activate(float x) {
    return activate_with<static_cast<Activation>(kActivation), Math>(x);
  }

  static WARPLOOM_INLINE constexpr RowVariant variant() {
    return {static_cast<RowOp>(kOp),
            static_cast<Activation>(kActivation),
            kCentred,
            kLogarithm,
            kCausal,
            kSmoothed,
            kDropout};
  }
  static WARPLOOM_INLINE constexpr int dtype(int slot) {
    constexpr int kTypes[kSlots] = {kXType,   kYType,    kGradType, kWeightType,     kBiasType,
                                    kOutType, kOutXType, kOutYType, kWeightSumsType, kBiasSumsType};
    return kTypes[slot];
  }
  static WARPLOOM_INLINE constexpr bool has(int slot) { return dtype(slot) != kAbsentOperand; }

  /// One element of a piece. Results wait here, until the piece can be stored whole.
  struct Place {
    DeviceRow& row;
    int piece, first_column, lane;
    Elements shared_rows[2];
    float results[kResults][kLanes];

    WARPLOOM_INLINE int column() const { return first_column + lane; }
    WARPLOOM_INLINE float read(Slot slot) const {
      if (slot >= kWeight) return shared_rows[slot - kWeight].get(dtype(slot), lane);
      return row.held_[slot][piece].get(dtype(slot), lane);
    }
    WARPLOOM_INLINE void write(Slot slot, float value) {
      results[slot - kFirstResult][lane] = value;
    }
    WARPLOOM_INLINE void add_to(Slot slot, float value) {
      if (kStreams) return write(slot, value);
      row.sums_[slot - kWeightGrad][piece][lane] += value;
    }
    static WARPLOOM_INLINE float inside(float value, float /*fill*/) { return value; }
    WARPLOOM_INLINE float& kept() const { return row.kept_[piece][lane]; }
    template <class Compute>
    WARPLOOM_INLINE float recall(const Compute& again) {
      return kStreams ? again(*this) : kept();
    }
    WARPLOOM_INLINE u32 random_bits() const {
      const u32 first = first_column;
      const DropoutStream::Draw draw =
          row.stream_.draw(row.number_, first / kColumnsPerDraw + lane / kColumnsPerDraw);
      const int within = kLanes == 1 ? first % kColumnsPerDraw : lane % kColumnsPerDraw;
      return (within < 2 ? draw.near : draw.far) >> within % 2 * 16 & 0xffff;
    }
    static WARPLOOM_INLINE float rounded(Slot slot, float value) {
      Piece<1> stored;
      stored.set(dtype(slot), {value});
      return stored.get(dtype(slot), 0);
    }
  };

  struct Segment {
    DeviceRow& row;

    template <class Visit>
    WARPLOOM_INLINE void for_each(const Visit& visit) const {
      row.visit_segment(visit, [](Place&) {});
    }
  };

  /// `first_row` is also this team's row of the partial sums.
  WARPLOOM_INLINE DeviceRow(const RowParams& params, int strip, int first_row)
      : params_(params), origin_(strip * kSegment), sums_row_(first_row) {
    if constexpr (kDropout) stream_ = DropoutStream(*problem().seed, 0, 0);
  }

  WARPLOOM_INLINE void move_to(int number) {
    number_ = number;
    coordinates_ = problem().locate(number, kAxes);
#pragma unroll
    for (int& outer : outers_) outer = coordinates_.along[0];
  }

  WARPLOOM_INLINE const RowProblem& problem() const { return params_.problem; }
  WARPLOOM_INLINE int number() const { return number_; }
  WARPLOOM_INLINE int outer() const { return coordinates_.along[0]; }
  WARPLOOM_INLINE bool leads() const { return team_.member() == 0; }
  WARPLOOM_INLINE void redirect(Slot slot, int outer) { outers_[slot] = outer; }

  WARPLOOM_INLINE void load() { load(problem().width); }
  WARPLOOM_INLINE void load(int end) {
    readable_ = kCausal ? lesser(end, problem().width) : problem().width;
    if constexpr (!kStreams) hold_segment();
    if constexpr (kPrefetches) prefetch_next_row();
  }
  WARPLOOM_INLINE float peek(Slot slot, int column) const {
    Piece<1> element;
    element.load(dtype(slot), address(slot, column));
    return element.get(dtype(slot), 0);
  }

  template <class Visit>
  WARPLOOM_INLINE void for_each_segment(const Visit& visit) {
    Segment segment{*this};
    if constexpr (kStreams) {
      for (origin_ = 0; origin_ < problem().width; origin_ += kSegment) {
        hold_segment();
        visit(segment);
      }
    } else {
      visit(segment);
    }
  }
  template <class Visit>
  WARPLOOM_INLINE void for_each(const Visit& visit) {
    for_each_segment([&](Segment& segment) { segment.for_each(visit); });
  }
  template <class Compute>
  WARPLOOM_INLINE void keep(const Compute& compute) {
    if constexpr (!kStreams) for_each([&](Place& at) { at.kept() = compute(at); });
  }
  template <class Visit>
  WARPLOOM_INLINE void produce(const Visit& visit) {
    for_each_segment([&](Segment&) { visit_segment(visit, [&](Place& at) { store(at); }); });
  }

  template <class... Values>
  WARPLOOM_INLINE Totals<sizeof...(Values)> sum(Values... values) {
    Totals<sizeof...(Values)> totals{{values...}};
    team_.reduce(totals, [](float a, float b) { return a + b; });
    return totals;
  }
  WARPLOOM_INLINE float max(float value) {
    Totals<1> peak{{value}};
    team_.reduce(peak, [](float a, float b) { return fmaxf(a, b); });
    return peak[0];
  }

  /// After the team's last row.
  WARPLOOM_INLINE void finish() {
#pragma unroll
    for (int slot = kWeightGrad; slot < kSlots; ++slot) {
      if (kStreams || !has(slot)) continue;
      for_each_piece(problem().width, [&](int piece, int column) {
        store_floats(partial_sums(slot, column), sums_[slot - kWeightGrad][piece]);
      });
    }
    team_.part();
  }

 private:
  template <class Visit>
  WARPLOOM_INLINE void for_each_piece(int end, const Visit& visit) const {
    const int first = origin_ + team_.member() * kLanes;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (first < end - piece * kPieceStep) visit(piece, first + piece * kPieceStep);
    }
  }

  WARPLOOM_INLINE char* address(int slot, i64 row_offset, int column) const {
    const RowOperand& operand = problem().operands[slot];
    const i64 offset = row_offset + (kAdjacent ? column : column * operand.step);
    return static_cast<char*>(operand.data) + offset * bytes_of(dtype(slot));
  }
  WARPLOOM_INLINE char* address(int slot, int column) const {
    return address(slot, problem().operands[slot].offset(kAxes, coordinates_, outers_[slot]),
                   column);
  }
  WARPLOOM_INLINE char* partial_sums(int slot, int column) const {
    float* sums = params_.partial_sums[slot - kWeightGrad];
    return reinterpret_cast<char*>(sums + i64{sums_row_} * problem().width + column);
  }

  WARPLOOM_INLINE void hold_segment() {
#pragma unroll
    for (int slot = 0; slot < kRowInputs; ++slot) {
      if (!has(slot)) continue;
#pragma unroll
      for (Elements& piece : held_[slot]) piece.clear();
      for_each_piece(readable_, [&](int piece, int column) {
        held_[slot][piece].load(dtype(slot), address(slot, column));
      });
    }
  }

  /// Keeps memory busy while the team works on this row, at no cost in registers.
  WARPLOOM_INLINE void prefetch_next_row() const {
    if (problem().rows - number_ <= params_.row_step) return;
    const RowCoordinates next = problem().locate(number_ + params_.row_step, kAxes);
#pragma unroll
    for (int slot = 0; slot < kRowInputs; ++slot) {
      if (!has(slot)) continue;
      const i64 offset = problem().operands[slot].offset(kAxes, next, next.along[0]);
      if (__CUDA_ARCH__ >= 900 && kLanes * bytes_of(dtype(slot)) >= 16) {
        const int columns = lesser(problem().width - origin_, +kSegment);
        if (leads())
          prefetch_to_l2(address(slot, offset, origin_), columns * bytes_of(dtype(slot)));
      } else {
        for_each_piece(problem().width,
                       [&](int, int column) { prefetch_to_l2(address(slot, offset, column)); });
      }
    }
  }

  template <class Visit, class Finish>
  WARPLOOM_INLINE void visit_segment(const Visit& visit, const Finish& finish) {
    for_each_piece(problem().width, [&](int piece, int column) {
      Place at{*this, piece, column};
#pragma unroll
      for (int slot = kWeight; slot < kOut; ++slot) {
        if (!has(slot)) continue;
        at.shared_rows[slot - kWeight].load_shared_row(dtype(slot), address(slot, 0, column));
      }
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        at.lane = lane;
        visit(at);
      }
      finish(at);
    });
  }

  static WARPLOOM_INLINE void store_floats(char* to, const float (&values)[kLanes], int type = 0) {
    Elements stored;
    stored.set(type, values);
    stored.store(type, to);
  }

  WARPLOOM_INLINE void store(Place& at) const {
#pragma unroll
    for (int slot = kOut; slot < kSlots; ++slot) {
      if (!has(slot)) continue;
      float(&values)[kLanes] = at.results[slot - kFirstResult];
      if (slot < kWeightGrad) {
        store_floats(address(slot, at.first_column), values, dtype(slot));
      } else if (kStreams) {
        Elements earlier;
        earlier.clear();
        if (number_ != sums_row_) earlier.load(0, partial_sums(slot, at.first_column));
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) values[lane] += earlier.get(0, lane);
        store_floats(partial_sums(slot, at.first_column), values);
      }
    }
  }

  const RowParams& params_;
  Team<kTeam, kCluster> team_;
  int origin_, sums_row_, number_, readable_;
  RowCoordinates coordinates_;
  int outers_[kSlots];
  DropoutStream stream_;
  Elements held_[kRowInputs][kPieces];
  float kept_[kPieces][kLanes];
  float sums_[kRowSums][kPieces][kLanes] = {};
};

}  // namespace warploom
