#include "cuda/wgmma_source.h"

#include "core/check.h"

namespace warploom::cuda {
namespace {

constexpr int kWidthStep = 8, kMaxWidth = 256;

/// Where the A operand comes from. In `operands`, #n is the nth entry of `inputs`.
struct Form {
  const char *name, *a_parameter, *operands, *inputs;
};

constexpr Form kFromShared{"from_shared", "u64 a", "#4, #1, add, 1, 1, #2, #3", R"("l"(a))"};
constexpr Form kFromRegisters{"from_registers", "const u32* a",
                              "{#4, #5, #6, #7}, #1, add, 1, 1, #3",
                              R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))"};

std::string renumbered(const std::string& operands, int first) {
  std::string text;
  for (std::size_t at = 0; at < operands.size(); ++at) {
    text += operands[at] == '#' ? concat('%', first + operands[++at] - '0') : concat(operands[at]);
  }
  return text;
}

std::string statement(const Form& form, int width, const char* type) {
  const int count = width / 2;
  std::string registers, outputs;
  for (int i = 0; i < count; ++i) {
    const std::string comma = i == 0 ? "" : ",";
    registers += comma + "%" + std::to_string(i);
    outputs += comma + R"("+f"(d[)" + std::to_string(i) + "])";
  }
  return concat(R"(asm volatile("{ .reg .pred add; setp.ne.b32 add, %)", count,
                ", 0; wgmma.mma_async.sync.aligned.m64n", width, "k16.f32.", type, '.', type, " {",
                registers, "}, ", renumbered(form.operands, count), R"(; }" : )", outputs,
                R"( : "r"(add), "l"(b), "n"(kTransposeA), "n"(kTransposeB), )", form.inputs,
                ");\n");
}

std::string function(const Form& form, int width) {
  return concat("template <bool kHalf, int kTransposeA, int kTransposeB>\n",
                "static WARPLOOM_INLINE void ", form.name, "(float (&d)[", width / 2, "], ",
                form.a_parameter, ", u64 b, int add) {\nif constexpr (kHalf) ",
                statement(form, width, "f16"), "else ", statement(form, width, "bf16"), "}\n");
}

}  // namespace

std::string wgmma_instructions() {
  std::string text = "#pragma once\nnamespace warploom {\ntemplate <int kWidth> struct Wgmma;\n";
  for (int width = kWidthStep; width <= kMaxWidth; width += kWidthStep) {
    text += concat("template <> struct Wgmma<", width, "> {\n", function(kFromShared, width),
                   function(kFromRegisters, width), "};\n");
  }
  return text + "}\n";
}

}  // namespace warploom::cuda
