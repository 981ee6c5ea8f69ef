#pragma once

#include "cuda/runtime/queue.h"

namespace warploom::cuda {

/// 0 where there is no usable driver.
int count_gpus();

/// Creates no context. Throws CudaError without a driver, and InvalidArgument for a wrong index.
Gpu describe_gpu(int device);

}  // namespace warploom::cuda
