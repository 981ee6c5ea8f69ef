#include "warploom/checkpoint.h"

#include <tvm/ffi/container/array.h>

#include <cstdint>
#include <vector>

#include "binding/ffi.h"

namespace warploom::binding {
namespace {

template <class T>
std::vector<T> read_list(Arguments& arguments) {
  std::vector<T> list;
  for (const T element : arguments.value<ffi::Array<T>>()) list.push_back(element);
  return list;
}

}  // namespace

WARPLOOM_BIND(solve_checkpoint) {
  CheckpointProblem problem{.times = read_list<double>(arguments),
                            .sizes = read_list<double>(arguments),
                            .capacity = arguments.value<double>(),
                            .kept = read_list<std::int64_t>(arguments),
                            .recomputed = read_list<std::int64_t>(arguments)};
  for (const auto& pair : arguments.value<ffi::Array<ffi::Array<std::int64_t>>>()) {
    problem.ties.push_back({pair[0], pair[1]});
  }
  const std::vector<std::int64_t> kept = solve_checkpoint(problem);
  return ffi::Array<std::int64_t>(kept.begin(), kept.end());
}

}  // namespace warploom::binding
