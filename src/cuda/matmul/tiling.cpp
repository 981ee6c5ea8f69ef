#include "cuda/matmul/tiling.h"

#include <numeric>

namespace warploom::cuda {
namespace {

using namespace matmul;

constexpr int kElementBytes = 2, kBarrierBytes = 1024;

struct Width {
  int columns;
  double rate;  ///< A narrow tile moves more bytes for each operation.
};
constexpr std::array<Width, 3> kWidths{{{256, 1.0}, {192, 0.975}, {128, 0.92}}};
constexpr int kWidestFloat8 = 192;      ///< It has two sets of sums.
constexpr double kHalfTileTime = 0.65;  ///< It loads as much of B as a whole tile.

template <class SizeOf>
Axis cut(int parts, int tile_size, SizeOf size_of_part) {
  Axis axis{.parts = parts, .tiles = 0, .sizes = {}};
  for (int part = 0; part < parts; ++part) {
    axis.sizes[part] = static_cast<int>(size_of_part(part));
    axis.tiles += ceil_div(axis.sizes[part], tile_size);
  }
  return axis;
}

double length(const Axis& axis) { return std::accumulate(axis.sizes, axis.sizes + axis.parts, 0.); }

std::int64_t count_tiles(const ProductTiling& tiling, bool symmetric) {
  if (!symmetric) return std::int64_t{tiling.rows.tiles} * tiling.columns.tiles;
  std::int64_t count = 0;
  for (int band = 0; band < tiling.rows.tiles; ++band) {
    count += tiles_up_to_diagonal(band, tiling.rows.sizes[0], tiling.width);
  }
  return count;
}

int bytes_of_stage(OperandKind kind, int width) {
  constexpr int kRowBytes = kBoxSize * kElementBytes;
  const int of_a = kind == OperandKind::kSparse
                       ? sparse24::kPanelValues * kElementBytes + sparse24::kPanelPositionBytes
                       : kBlockRows * kRowBytes;
  // A slot also has room for a portion of an added matrix.
  return greater(of_a + width * kRowBytes, 2 * kBlockRows * kRowBytes);
}

/// Of the finished tile, so many boxes a warpgroup wait in shared memory, and the rest in
/// registers.
int count_parked_boxes(OperandKind kind, int width) {
  if (kind == OperandKind::kFloat8) return width / kBoxSize;  // Its sums fill the registers.
  // A sparse step is short, so room for a fifth stage is worth more.
  return kind == OperandKind::kSparse && width == 256 ? 1 : 2;
}

ProductTiling tile_with(const Gpu& gpu, const Product& product, Width width) {
  const int parked_boxes = count_parked_boxes(product.kind, width.columns);
  const int fixed_bytes = kBarrierBytes + kBlockRows * parked_boxes * kBoxSize * kElementBytes;
  const int stage_bytes = bytes_of_stage(product.kind, width.columns);
  const int stages = (gpu.shared_bytes - fixed_bytes) / stage_bytes;
  ProductTiling tiling{
      .width = width.columns,
      .stages = stages,
      .parked_boxes = parked_boxes,
      .shared_bytes = fixed_bytes + stages * stage_bytes,
      .rows = cut(product.row_parts(), kBandRows,
                  [&](int part) { return product.a[part * product.depth_parts].rows; }),
      .columns = cut(product.column_parts(), width.columns / product.factors(),
                     [&](int part) { return product.b[part].columns; }),
      .depth = cut(product.depth_parts, step_depth(product.kind),
                   [&](int part) { return product.a[part].columns; }),
  };
  tiling.tiles_per_matrix = count_tiles(tiling, product.symmetric);

  const std::int64_t tiles = product.batch * tiling.tiles_per_matrix;
  const int at_once = gpu.multiprocessors / kClusterBlocks;
  const std::int64_t full_waves = tiles / at_once, rest = tiles % at_once;
  tiling.halved_tiles = 2 * rest <= at_once ? rest : 0;
  tiling.clusters = lesser<std::int64_t>(tiles + tiling.halved_tiles, at_once);
  const double last_wave = tiling.halved_tiles != 0 ? kHalfTileTime : rest != 0 ? 1 : 0;
  const double wanted =
      length(tiling.rows) * length(tiling.columns) * product.factors() * product.batch;
  const double paid_for = (full_waves + last_wave) * at_once * kBandRows * width.columns;
  tiling.efficiency = width.rate * wanted / paid_for;
  return tiling;
}

}  // namespace

ProductTiling choose_tiling(const Gpu& gpu, const Product& product) {
  ProductTiling best;
  for (const Width width : kWidths) {
    if (width.columns % (product.factors() * kBoxSize) != 0) continue;
    if (product.kind == OperandKind::kFloat8 && width.columns > kWidestFloat8) continue;
    const ProductTiling tiling = tile_with(gpu, product, width);
    if (tiling.efficiency > best.efficiency) best = tiling;
  }
  return best;
}

}  // namespace warploom::cuda
