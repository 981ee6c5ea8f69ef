#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/files.h"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/nvrtc.h"
#include "warploom/error.h"

namespace warploom::cuda {
namespace {

namespace fs = std::filesystem;

class DiskCacheTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = fs::temp_directory_path() / "warploom-test-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder_ = name;
  }
  void TearDown() override { fs::remove_all(folder_); }

  std::vector<fs::path> files() const { return {fs::directory_iterator(folder_), {}}; }
  static void overwrite(const fs::path& path, const std::string& bytes) {
    std::ofstream(path, std::ios::binary) << bytes;
  }

  fs::path folder_;
};

TEST_F(DiskCacheTest, KeepsBinaryValuesApartByKey) {
  const std::string binary("\x7f\0ELF\n\0", 7);
  DiskCache(folder_ / "new" / "folder").store("one", binary);
  const DiskCache cache(folder_ / "new" / "folder");
  EXPECT_EQ(cache.find("two"), std::nullopt);
  cache.store("two", "");
  EXPECT_EQ(cache.find("one"), binary);
  EXPECT_EQ(cache.find("two"), "");
}

TEST_F(DiskCacheTest, AnyDamageIsAMissThatTheNextStoreHeals) {
  const DiskCache cache(folder_);
  cache.store("key", "a compiled kernel");
  const fs::path path = files().at(0);
  const std::string entry = read_file(path);
  for (std::size_t place = 0; place < entry.size(); ++place) {
    overwrite(path, entry.substr(0, place));
    EXPECT_EQ(cache.find("key"), std::nullopt) << "cut at " << place;
    std::string flipped = entry;
    flipped[place] ^= 1;
    overwrite(path, flipped);
    EXPECT_EQ(cache.find("key"), std::nullopt) << "flipped at " << place;
  }
  cache.store("key", "a compiled kernel");
  EXPECT_EQ(cache.find("key"), "a compiled kernel");
}

TEST_F(DiskCacheTest, IgnoresAnEntryFiledUnderAnotherKey) {
  const DiskCache cache(folder_);
  cache.store("one", "value");
  fs::rename(folder_ / digest("one"), folder_ / digest("two"));
  EXPECT_EQ(cache.find("two"), std::nullopt);
}

TEST_F(DiskCacheTest, ForgetsWhatItCannotWriteAndLeavesNothingBehind) {
  overwrite(folder_ / "file", "");
  fs::create_directory(folder_ / digest("key"));
  for (const fs::path& folder : {folder_ / "file" / "cache", folder_, fs::path()}) {
    const DiskCache cache(folder);
    cache.store("key", "value");
    EXPECT_EQ(cache.find("key"), std::nullopt) << folder;
  }
  EXPECT_EQ(files().size(), 2U);
}

TEST_F(DiskCacheTest, RacingWritersNeverExposeHalfAnEntry) {
  const DiskCache cache(folder_);
  const auto value_of = [](char writer) { return std::string(20000 + writer, writer); };
  std::vector<std::jthread> writers;
  for (const char writer : {'a', 'b', 'c', 'd'}) {
    writers.emplace_back([&, writer] {
      for (int round = 0; round < 25; ++round) {
        cache.store("key", value_of(writer));
        const std::string found = cache.find("key").value_or("missing");
        EXPECT_TRUE(found == value_of(found[0]));
      }
    });
  }
  writers.clear();
  EXPECT_EQ(files().size(), 1U);
}

TEST(Digest, IsFnv1a) {
  EXPECT_EQ(digest(""), "6c62272e07bb014262b821756295c58d");
  EXPECT_EQ(digest("a"), "d228cb696f1a8caf78912b704e4a8964");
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
