#include "warploom/checkpoint.h"

#include <cmath>
#include <cstddef>
#include <numeric>

#include "core/check.h"
#include "ops/knapsack.h"

namespace warploom {
namespace {

constexpr const char* kOp = "solve_checkpoint: ";
constexpr double kTolerance = 1e-4;

void check(const CheckpointProblem& problem) {
  const std::int64_t count = std::ssize(problem.times);
  require(std::ssize(problem.sizes) == count, kOp, "there are ", count, " times, but ",
          problem.sizes.size(), " sizes");
  require(problem.capacity >= 0, kOp, "capacity is ", problem.capacity, ", but needs 0 or more");
  for (std::int64_t i = 0; i < count; ++i) {
    const double time = problem.times[i], size = problem.sizes[i];
    require(std::isfinite(time + size) && time >= 0 && size >= 0, kOp, "operator ", i, " has time ",
            time, " and size ", size, ", but both must be finite and not negative");
  }
  const auto check_index = [&](std::int64_t index) {
    require(index >= 0 && index < count, kOp, "a constraint names operator ", index,
            ", but there are ", count);
  };
  for (const std::int64_t index : problem.kept) check_index(index);
  for (const std::int64_t index : problem.recomputed) check_index(index);
  for (const auto& [first, second] : problem.ties) {
    check_index(first);
    check_index(second);
  }
}

/// For each operator, the one that stands for all that are tied to it.
std::vector<std::int64_t> leaders_of(const CheckpointProblem& problem) {
  std::vector<std::int64_t> leaders(problem.times.size());
  std::iota(leaders.begin(), leaders.end(), 0);
  const auto find = [&](std::int64_t at) {
    while (leaders[at] != at) at = leaders[at] = leaders[leaders[at]];
    return at;
  };
  for (const auto& [first, second] : problem.ties) leaders[find(first)] = find(second);
  for (std::int64_t i = 0; i < std::ssize(leaders); ++i) leaders[i] = find(i);
  return leaders;
}

}  // namespace

std::vector<std::int64_t> solve_checkpoint(const CheckpointProblem& problem) {
  check(problem);
  const std::vector<std::int64_t> leaders = leaders_of(problem);
  std::vector<KnapsackItem> groups(leaders.size());
  for (std::size_t i = 0; i < leaders.size(); ++i) {
    groups[leaders[i]].value += problem.times[i];
    groups[leaders[i]].weight += problem.sizes[i];
  }

  // A group that leaves no choice is emptied, and so never taken.
  std::vector<bool> must_keep(leaders.size());
  double committed = 0;
  for (const std::int64_t index : problem.kept) {
    must_keep[leaders[index]] = true;
    committed += groups[leaders[index]].weight;
    groups[leaders[index]] = {};
  }
  for (const std::int64_t index : problem.recomputed) {
    require(!must_keep[leaders[index]], kOp, "operator ", index,
            " must be both kept and recomputed");
    groups[leaders[index]] = {};
  }
  require(committed <= problem.capacity, kOp, "the operators that must be kept take ", committed,
          ", but the capacity is ", problem.capacity);

  const std::vector<bool> taken = solve_knapsack(groups, problem.capacity - committed, kTolerance);
  std::vector<std::int64_t> kept;
  for (std::int64_t i = 0; i < std::ssize(leaders); ++i) {
    if (must_keep[leaders[i]] || taken[leaders[i]]) kept.push_back(i);
  }
  return kept;
}

}  // namespace warploom
