#include "warploom/version.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <string_view>

TEST(Version, HasThreeNumbers) {
  const std::string_view version = warploom::version();
  EXPECT_EQ(version.find_first_not_of("0123456789."), std::string_view::npos);
  EXPECT_EQ(std::count(version.begin(), version.end(), '.'), 2);
}
