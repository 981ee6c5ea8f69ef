// Every kind of GPU kernel must compile, and fit its GPU. These tests need NVRTC, but no GPU.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "core/check.h"
#include "cuda/runtime/compiler.h"
#include "tools/ptxas_report.h"
#include "tools/rehearsal.h"

namespace warploom::tools {
namespace {

/// The kernels behind the measured figures, and their nearest kin on other GPUs.
constexpr std::array kTunedCalls = {
    "sm=90 d=64",
    "sm=90 d=128 causal",
    "sm=90 d=256",
    "sm=90 d=72",
    "sm=90 d=64 deterministic pass=backward",
    "sm=90 d=128 fp8 queries=8192 pass=forward",
    "sm=90 d=128 packed causal",
    "sm=90 d=128 pattern",
    "sm=90 d=128 paged causal pass=forward",
    "sm=90 d=64 dropout",
    "sm=90 d=64 bias=same",
    "sm=90 d=512 heads=1 queries=16384",
    "sm=90 d=128 queries=1 keys=4096 heads=32 kv_heads=8 pass=forward",
    "sm=90 d=128 queries=1 keys=4096 heads=32 kv_heads=8 pass=forward paged cache=fp8",
    "sm=90 d=128 queries=1 keys=4096 heads=32 kv_heads=8 pass=forward cache=int8",
    "sm=90 d=576 dv=512 latent queries=1 keys=4096 heads=128 kv_heads=1 pass=forward",
    "sm=90 backend=mma d=128",
    "sm=90 backend=mma d=64",
    "sm=90 dtype=f32",
    "sm=80 d=64 pass=forward",
    "sm=80 d=128 causal",
    "sm=80 d=256",
    "sm=86 d=128",
    "sm=89 d=40 dtype=f16",
    "sm=120 d=64 causal",
    "int4=128 rows=1",
    "int4=32 rows=16 dtype=f16",
    "int4=128 rows=1024",
    "sm=80 int4=128 rows=1024",
    "sm=89 int4=32 rows=16",
    "rowwise=rms_norm columns=16384",
    "rowwise=layer_norm",
    "rowwise=softmax columns=262144",
    "rowwise=bias_activation activation=5 dropout",
    "rowwise=index_add",
    "rowwise=linear_cross_entropy columns=50304",
    "product=newton_schulz",
    "product=gate biased",
    "operands=int8",
    "operands=fp8 rows=8192 columns=8192",
    "operands=sparse24 transposed biased",
    "product=gate_gradient",
    "product=linear activation=5 biased transposed dtype=f16 columns=1144 rows=4360",
};

/// With those, every branch of the device code.
constexpr std::array kOtherCalls = {
    "sm=90 dtype=f16 d=192 dv=128 kv_heads=2 deterministic chunk=256 softcap alibi sinks",
    "sm=90 d=46 strided bias=f32 bias_gradient queries=4096 keys=77",
    "sm=80 d=64 pass=backward",
    "sm=80 operands=fp8 dtype=f32 rows=20",
    "sm=120 operands=int8 rows=1",
    "sm=86 int4=64 rows=3 dtype=f32",
    "sm=120 int4=64 convert",
    "sm=80 rowwise=rms_norm dtype=f32 columns=96",
    "sm=86 rowwise=layer_norm dtype=f16 columns=65536",
    "sm=89 rowwise=log_softmax causal strided columns=7",
    "sm=120 rowwise=cross_entropy columns=50257",
    "sm=80 rowwise=gate activation=8",
    "sm=86 rowwise=rms_norm columns=1001",
    "sm=80 rowwise=index_add deterministic columns=7",
    // This one trades a spill for a second resident block.
    "sm=90 d=128 queries=1 keys=4096 heads=32 kv_heads=8 pass=forward paged cache=int4",
    "sm=80 d=128 queries=2 keys=4096 kv_heads=4 pass=forward cache=fp8",
    "sm=80 d=24 paged deterministic kv_heads=4 pattern dropout bias=bool",
    "sm=86 dtype=f32 d=512 shared bias=same bias_gradient",
    "sm=89 dtype=f32 tf32 d=32 batch=1 heads=4 kv_heads=1 softcap alibi chunk=100",
};

struct Job {
  cuda::Kernel kernel;
  cuda::Launch launch;
  int architecture;
};

/// Compiles each kernel of the calls once, on all cores, and hands its report to `check`.
template <class Check>
void compile_all(std::span<const char* const> calls, Check check) {
  std::map<std::string, Job> distinct;
  for (const char* call : calls) {
    const Words words(call);
    const cuda::Rehearsal rehearsal = rehearse(words);
    ASSERT_FALSE(rehearsal.kernels.empty()) << call;
    const int architecture = words.number("sm", 90);
    for (std::size_t i = 0; i < rehearsal.kernels.size(); ++i) {
      distinct.try_emplace(concat("sm_", architecture, ' ', cuda::describe(rehearsal.kernels[i])),
                           Job{rehearsal.kernels[i], rehearsal.launches[i], architecture});
    }
  }
  const std::vector<std::pair<std::string, Job>> jobs(distinct.begin(), distinct.end());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < jobs.size(); i = next++) {
      const auto& [name, job] = jobs[i];
      SCOPED_TRACE(name);
      std::string log;
      ASSERT_NO_THROW(log = cuda::compile(job.kernel, job.architecture).log);
      const PtxasReport report(log);
      EXPECT_GT(report.registers, 0) << log;
      EXPECT_EQ(log.find("warning"), std::string::npos) << log;
      EXPECT_LE(job.launch.shared_bytes + report.static_shared_bytes,
                imaginary_gpu(job.architecture).shared_bytes);
      check(report, log);
    }
  };
  std::vector<std::jthread> threads(std::clamp(std::thread::hardware_concurrency(), 1U, 16U));
  for (std::jthread& thread : threads) thread = std::jthread(work);
}

class GpuKernels : public testing::Test {
 protected:
  void SetUp() override {
    // A hit in the driver's own cache would come without ptxas's report.
    setenv("CUDA_CACHE_DISABLE", "1", 1);
    try {
      cuda::nvrtc();
    } catch (const CudaError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  static cuda::Kernel small_kernel() { return rehearse(Words("packed")).kernels.at(0); }
};

TEST_F(GpuKernels, TunedOnesNeitherSpillNorSerialise) {
  compile_all(kTunedCalls, [](const PtxasReport& report, const std::string& log) {
    EXPECT_EQ(report.spilled_bytes, 0) << log;
    EXPECT_FALSE(report.serialised) << log;
  });
}

TEST_F(GpuKernels, EveryPartCompiles) {
  compile_all(kOtherCalls, [](const PtxasReport&, const std::string&) {});
}

TEST_F(GpuKernels, AGpuNewerThanTheCompilerGetsPtx) {
  const std::string newest = concat(".target sm_", cuda::nvrtc().architectures().back());
  EXPECT_NE(cuda::compile(small_kernel(), 990).binary.find(newest), std::string::npos);
  EXPECT_TRUE(cuda::compile(small_kernel(), 80).binary.starts_with("\177ELF"));
}

TEST_F(GpuKernels, AFailureQuotesTheCompiler) {
  try {
    cuda::compile(cuda::Kernel("cuda/kernels/absent.cuh", "entry"), 80);
    FAIL() << "it compiled";
  } catch (const CudaError& error) {
    EXPECT_NE(std::string(error.what()).find("absent.cuh"), std::string::npos) << error.what();
  }
}

TEST_F(GpuKernels, TheCacheHoldsOneEntryForEachKernelAndArchitecture) {
  namespace fs = std::filesystem;
  std::string folder = fs::temp_directory_path() / "warploom-test-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  setenv("WARPLOOM_CACHE_DIR", folder.c_str(), 1);
  const auto entries = [&] { return std::distance(fs::directory_iterator(folder), {}); };

  const std::string first = cuda::cached_binary(small_kernel(), 80);
  const fs::path entry = *fs::directory_iterator(folder);
  fs::create_hard_link(entry, fs::path(folder) / "link");
  EXPECT_EQ(cuda::cached_binary(small_kernel(), 80), first);
  EXPECT_EQ(fs::hard_link_count(entry), 2U) << "it was compiled again";
  fs::remove(fs::path(folder) / "link");
  EXPECT_NE(cuda::cached_binary(small_kernel(), 86), first);
  cuda::cached_binary(small_kernel().with({{"kAnother", 1}}), 80);
  EXPECT_EQ(entries(), 3);

  unsetenv("WARPLOOM_CACHE_DIR");
  fs::remove_all(folder);
}

TEST(PtxasReport, ReadsSpillsAndSerialisation) {
  const PtxasReport report(
      "ptxas info    : (C7514) Potential Performance Loss: wgmma.mma_async is serialized\n"
      "ptxas         .     56 bytes stack frame, 72 bytes spill stores, 80 bytes spill loads\n"
      "ptxas info    : Used 168 registers, used 1 barriers, 512 bytes smem\n");
  EXPECT_EQ(report.registers, 168);
  EXPECT_EQ(report.spilled_bytes, 72);
  EXPECT_EQ(report.stack_bytes, 56);
  EXPECT_EQ(report.static_shared_bytes, 512);
  EXPECT_TRUE(report.serialised);
}

TEST(GpuPlans, EveryCallFitsEveryGpu) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  const auto one_of = [&](std::initializer_list<const char*> words) {
    return concat(' ', words.begin()[random() % words.size()]);
  };
  const auto up_to = [&](unsigned most) { return 1 + random() % most; };
  for (int round = 0; round < 3000; ++round) {
    const unsigned widest = round % 2 == 0 ? 512 : 160;
    std::string call = concat("d=", up_to(widest), " dv=", up_to(widest), " queries=", up_to(3000),
                              " keys=", up_to(3000));
    call += one_of({"sm=80", "sm=86", "sm=89", "sm=90", "sm=90 backend=mma cap=99", "sm=120"});
    call += one_of({"dtype=bf16", "dtype=f16", "dtype=f32", "dtype=f32 tf32"});
    call += one_of({"", "packed", "padded", "shared", "paged"});
    call += one_of({"", "causal", "window=100", "pattern"});
    call += one_of({"", "dropout", "softcap", "bias=f32 bias_gradient"});
    call += one_of({"", "deterministic", "kv_heads=2"});
    const Words words(call);
    const int limit = words.has("cap") ? words.number("cap", 0) << 10
                                       : imaginary_gpu(words.number("sm", 90)).shared_bytes;
    cuda::Rehearsal rehearsal;
    ASSERT_NO_THROW(rehearsal = rehearse(words)) << call;
    for (const cuda::Launch& launch : rehearsal.launches) {
      ASSERT_LE(launch.shared_bytes, limit) << call;
    }
  }
}

}  // namespace
}  // namespace warploom::tools
