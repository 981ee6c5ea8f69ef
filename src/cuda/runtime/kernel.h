#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <string>

namespace warploom::cuda {

/// Becomes `constexpr int name = value;` (or bool) in namespace warploom, ahead of a kernel's file.
struct Constant {
  const char* name = nullptr;
  int value = 0;
  bool is_flag = false;

  Constant() = default;
  Constant(const char* name, int value) : name(name), value(value) {}
  Constant(const char* name, bool value) : name(name), value(value ? 1 : 0), is_flag(true) {}

  /// The value, as C++ spells it.
  std::string literal() const {
    if (is_flag) return value != 0 ? "true" : "false";
    return std::to_string(value);
  }
};

/// One specialisation of a device kernel. Building and finding one allocates nothing, since every
/// launch does both. The strings of one that is launched must be literals.
class Kernel {
 public:
  static constexpr std::size_t kMaxConstants = 40;

  /// `file` lies under src/, and defines `extern "C" __global__ void entry(Params)`.
  Kernel(const char* file, const char* entry, std::initializer_list<Constant> constants = {})
      : file_(file), entry_(entry) {
    with(constants);
  }

  Kernel& with(std::initializer_list<Constant> constants) {
    for (const Constant& constant : constants) constants_.at(count_++) = constant;
    return *this;
  }

  const char* file() const { return file_; }
  const char* entry() const { return entry_; }
  std::span<const Constant> constants() const { return {constants_.data(), count_}; }

 private:
  const char* file_;
  const char* entry_;
  std::array<Constant, kMaxConstants> constants_{};
  std::size_t count_ = 0;
};

}  // namespace warploom::cuda
