#include "cuda/runtime/disk_cache.h"

#include <gtest/gtest.h>

#include <chrono>
#include <filesystem>
#include <string>
#include <tuple>

#include "cuda/runtime/files.h"
#include "scratch_folder.h"
#include "warploom/error.h"

namespace warploom::cuda {
namespace {

namespace fs = std::filesystem;

constexpr uid_t kNobody = 65534;

class DiskCacheTest : public ScratchFolder {
 protected:
  fs::path path_of(const std::string& key) const { return folder_ / (digest(key) + ".warploom"); }

  static void age(const fs::path& path, int hours) {
    fs::last_write_time(path, fs::file_time_type::clock::now() - std::chrono::hours(hours));
  }
};

TEST_F(DiskCacheTest, KeepsBinaryValuesApartByKey) {
  const std::string binary("\x7f\0ELF\n\0", 7);
  const DiskCache cache{folder_ / "new" / "folder" / ""};
  EXPECT_FALSE(cache.store("one", binary));
  EXPECT_EQ(cache.find("two"), std::nullopt);
  ASSERT_FALSE(cache.store("two", ""));
  EXPECT_EQ(cache.find("one"), binary);
  EXPECT_EQ(cache.find("two"), "");
}

TEST_F(DiskCacheTest, AnyDamageIsAMissThatTheNextStoreHeals) {
  const DiskCache cache{folder_};
  ASSERT_FALSE(cache.store("key", "a compiled kernel"));
  const fs::path path = path_of("key");
  const std::string entry = read_file(path);
  ASSERT_FALSE(entry.empty());
  for (std::size_t place = 0; place < entry.size(); ++place) {
    overwrite(path, entry.substr(0, place));
    EXPECT_EQ(cache.find("key"), std::nullopt) << "cut at " << place;
    std::string flipped = entry;
    flipped[place] ^= 1;
    overwrite(path, flipped);
    EXPECT_EQ(cache.find("key"), std::nullopt) << "flipped at " << place;
  }
  ASSERT_FALSE(cache.store("key", "a compiled kernel"));
  EXPECT_EQ(cache.find("key"), "a compiled kernel");
}

TEST_F(DiskCacheTest, IgnoresAnEntryFiledUnderAnotherKeyAndAPipe) {
  const DiskCache cache{folder_};
  ASSERT_FALSE(cache.store("one", "value"));
  fs::rename(path_of("one"), path_of("two"));
  EXPECT_EQ(cache.find("two"), std::nullopt);
  ASSERT_EQ(mkfifo(path_of("one").c_str(), 0600), 0);
  EXPECT_EQ(cache.find("one"), std::nullopt);
}

TEST_F(DiskCacheTest, ForgetsWhatItCannotWriteAndLeavesNothingBehind) {
  overwrite(folder_ / "file", "");
  fs::create_directory(path_of("key"));
  for (const fs::path& folder : {folder_ / "file" / "cache", folder_, fs::path()}) {
    const DiskCache cache{folder};
    EXPECT_TRUE(cache.store("key", "value")) << folder;
    EXPECT_EQ(cache.find("key"), std::nullopt) << folder;
  }
  EXPECT_EQ(files().size(), 2U);
}

TEST_F(DiskCacheTest, AFullDiskKeepsTheOldEntryAndNoDraft) {
  const DiskCache cache{folder_};
  ASSERT_FALSE(cache.store("key", "old"));
  in_processes(1, [&](int) {
    limit_files_to(1000);
    EXPECT_TRUE(cache.store("key", std::string(5000, 'x')));
  });
  EXPECT_EQ(cache.find("key"), "old");
  EXPECT_EQ(files().size(), 1U);
}

TEST_F(DiskCacheTest, AReadOnlyFolderServesWhatItHas) {
  const DiskCache cache{.folder = folder_, .world_readable = true};
  ASSERT_FALSE(cache.store("key", "value"));
  fs::permissions(folder_, fs::perms{0555});
  in_processes(1, [&](int) {
    // Modes do not bind root. This is then an image that root filled and another user runs.
    ASSERT_TRUE(geteuid() != 0 || seteuid(kNobody) == 0);
    EXPECT_EQ(cache.store("new", "value"), std::errc::permission_denied);
    EXPECT_EQ(cache.find("key"), "value");
  });
  fs::permissions(folder_, fs::perms::owner_all);
}

TEST_F(DiskCacheTest, IsPrivateUnlessAskedWhateverTheUmask) {
  for (const bool open : {false, true}) {
    const mode_t before = umask(open ? 077 : 0);
    const fs::path folder = folder_ / (open ? "open" : "private");
    const DiskCache cache{.folder = folder, .world_readable = open};
    EXPECT_FALSE(cache.store("key", "value"));
    umask(before);
    EXPECT_EQ(fs::status(folder).permissions(), fs::perms(open ? 0755 : 0700));
    EXPECT_EQ(fs::directory_iterator(folder)->status().permissions(),
              fs::perms(open ? 0644 : 0600));
  }
}

TEST_F(DiskCacheTest, RunsNothingThatAnotherUserCouldHaveWritten) {
  const DiskCache cache{folder_};
  for (const auto mode : {fs::perms{0620}, fs::perms{0602}}) {
    ASSERT_FALSE(cache.store("key", "value"));
    EXPECT_EQ(cache.usage().unusable, 0);
    fs::permissions(path_of("key"), mode);
    EXPECT_EQ(cache.find("key"), std::nullopt);
    EXPECT_EQ(cache.usage().unusable, 1);
  }
  ASSERT_FALSE(cache.store("key", "value"));
  if (geteuid() == 0 && chown(path_of("key").c_str(), kNobody, kNobody) == 0) {
    EXPECT_EQ(cache.find("key"), std::nullopt);
  }
}

TEST_F(DiskCacheTest, EvictsWhatWasUsedLongestAgoAndOnlyItsOwnFiles) {
  const DiskCache cache{.folder = folder_, .capacity = 3500};
  const std::string value(1000, 'x');
  const fs::path foreign = folder_ / digest("notes"), draft = path_of("killed") += ".a1B2c3";
  for (int hours = 3; const char* key : {"a", "b", "c"}) {
    ASSERT_FALSE(cache.store(key, value));
    age(path_of(key), hours--);
  }
  for (const fs::path& path : {foreign, draft}) {
    overwrite(path, value);
    age(path, 9);
  }
  ASSERT_EQ(cache.find("a"), value);
  ASSERT_FALSE(cache.store("d", value));
  EXPECT_EQ(cache.find("b"), std::nullopt);
  for (const char* key : {"a", "c", "d"}) EXPECT_EQ(cache.find(key), value) << key;
  EXPECT_TRUE(fs::exists(foreign));
  EXPECT_FALSE(fs::exists(draft));

  EXPECT_TRUE(cache.store("too large", std::string(3500, 'x')));
  EXPECT_EQ(cache.usage().entries, 3);
  EXPECT_LE(cache.usage().bytes, cache.capacity);
}

TEST_F(DiskCacheTest, SixteenProcessesNeverSeeHalfAnEntry) {
  const DiskCache cache{folder_ / "made" / "in" / "a race"};
  const auto value_of = [](int writer) { return std::string(20000 + writer, writer); };
  in_processes(16, [&](int writer) {
    for (int round = 0; round < 10; ++round) {
      EXPECT_FALSE(cache.store("key", value_of(writer)));
      const std::string found = cache.find("key").value_or("missing");
      EXPECT_TRUE(found == value_of(found[0]));
    }
  });
  EXPECT_EQ(cache.usage().entries, 1);
}

TEST_F(DiskCacheTest, SixteenProcessesMayEvictEachOthersEntries) {
  const DiskCache cache{.folder = folder_, .capacity = 5000};
  const auto value_of = [](int key) { return std::string(1000, key); };
  in_processes(16, [&](int writer) {
    for (int key = writer; key < writer + 20; ++key) {
      std::ignore = cache.store(std::to_string(key), value_of(key));  // Its draft may be evicted.
      EXPECT_TRUE(cache.find(std::to_string(key)).value_or(value_of(key)) == value_of(key));
    }
  });
  ASSERT_FALSE(cache.store("last", "value"));
  EXPECT_LE(cache.usage().bytes, cache.capacity);
}

TEST(DiskCache, ReadsItsSizeFromTheEnvironment) {
  setenv("WARPLOOM_CACHE_MB", "5000", 1);
  EXPECT_EQ(DiskCache::from_environment().capacity, 5000LL << 20);
  for (const char* wrong : {"2GB", "-1", "1.5", "99999999999999999999"}) {
    setenv("WARPLOOM_CACHE_MB", wrong, 1);
    EXPECT_THROW(DiskCache::from_environment(), InvalidArgument) << wrong;
  }
  unsetenv("WARPLOOM_CACHE_MB");
}

TEST(Digest, IsFnv1a) {
  EXPECT_EQ(digest(""), "6c62272e07bb014262b821756295c58d");
  EXPECT_EQ(digest("a"), "d228cb696f1a8caf78912b704e4a8964");
}

}  // namespace
}  // namespace warploom::cuda
