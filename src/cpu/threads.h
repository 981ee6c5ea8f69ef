#pragma once

#include <functional>

#include "warploom/context.h"

namespace warploom::cpu {

/// The threads that a call may use: one in a forked child, where GNU OpenMP would hang.
int thread_count(const Context& context);

/// Runs `work(thread)`, which must not throw, on at most `threads` threads. OpenMP may grant fewer,
/// so they must draw their work from a common pool.
void run_on_threads(int threads, const std::function<void(int thread)>& work);

}  // namespace warploom::cpu
