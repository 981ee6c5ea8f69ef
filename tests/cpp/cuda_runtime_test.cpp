#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "cuda/runtime/gpu.h"
#include "cuda/runtime/nvrtc.h"
#include "warploom/error.h"

namespace warploom::cuda {
namespace {

TEST(Sources, OfAKernelAreWhatItIncludesAtAnyDepth) {
  const std::vector<SourceFile> files = sources_of("cuda/kernels/copy/copy.cuh");
  const auto count = [&](const char* name) {
    return std::ranges::count(files, name, &SourceFile::name);
  };
  EXPECT_EQ(count("cuda/kernels/copy/copy.cuh"), 1);
  EXPECT_EQ(count("core/portable/base.h"), 1);
  EXPECT_EQ(count("generated/wgmma.cuh"), 0);
  EXPECT_TRUE(sources_of("absent.cuh").empty());
}

TEST(Nvrtc, SaysWhatToInstallWhenItIsMissing) {
  try {
    const Nvrtc missing({"/nowhere/libnvrtc.so.13"});
    FAIL() << "opened " << missing.path();
  } catch (const CudaError& error) {
    const std::string message = error.what();
    EXPECT_NE(message.find("pip install nvidia-cuda-nvrtc"), std::string::npos) << message;
    EXPECT_NE(message.find("/nowhere/libnvrtc.so.13"), std::string::npos) << message;
  }
}

TEST(Nvrtc, RefusesAnotherLibrary) { EXPECT_THROW(Nvrtc({"libm.so.6"}), CudaError); }

TEST(Gpu, RefusesAnIndexPastTheLast) {
  if (count_gpus() == 0) {
    EXPECT_THROW(describe_gpu(0), std::exception);
  } else {
    EXPECT_THROW(describe_gpu(count_gpus()), InvalidArgument);
    EXPECT_GT(describe_gpu(0).multiprocessors, 0);
  }
}

}  // namespace
}  // namespace warploom::cuda
