#pragma once

#include <span>
#include <vector>

namespace warploom {

struct KnapsackItem {
  double value = 0, weight = 0;
};

/// Whether to take each item, for a value within the share `tolerance` of the best that fits.
std::vector<bool> solve_knapsack(std::span<const KnapsackItem> items, double capacity,
                                 double tolerance);

}  // namespace warploom
