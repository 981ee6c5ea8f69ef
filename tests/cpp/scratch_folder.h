#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

namespace warploom {

/// A test with an empty folder, and child processes to work in it.
class ScratchFolder : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = std::filesystem::temp_directory_path() / "warploom-test-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder_ = name;
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::vector<std::filesystem::path> files() const {
    return {std::filesystem::directory_iterator(folder_), {}};
  }
  static void overwrite(const std::filesystem::path& path, const std::string& bytes) {
    std::ofstream(path, std::ios::binary) << bytes;
  }

  /// Runs `work(index)` in so many processes at once. Their failed expectations fail the test.
  static void in_processes(int count, const std::function<void(int)>& work) {
    std::vector<pid_t> children(count);
    std::fflush(nullptr);
    for (int index = 0; index < count; ++index) {
      children[index] = fork();
      if (children[index] != 0) continue;
      EXPECT_NO_THROW(work(index));
      std::fflush(nullptr);
      _exit(HasFailure() ? 1 : 0);
    }
    for (const pid_t child : children) {
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    }
  }

  /// From now on, this process's writes fail part of the way, as on a full disk.
  static void limit_files_to(rlim_t bytes) {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{bytes, bytes};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
  }

  std::filesystem::path folder_;
};

}  // namespace warploom
