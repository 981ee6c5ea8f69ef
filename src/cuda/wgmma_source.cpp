#include "cuda/wgmma_source.h"

#include <array>

#include "core/check.h"

namespace warploom::cuda {
namespace {

constexpr int kWidthStep = 8, kMaxWidth = 256;

/// One function of Wgmma<N>, which takes (d, a, b, add). In `operands`, #n is the nth of `inputs`.
struct Form {
  const char* name;
  int width_step;  ///< It exists for the multiples of this.
  const char *template_head, *a_parameter, *operands, *inputs;
  const char* modifier = "";
  int depth = 32;
  const char* types = nullptr;  ///< Null lets kHalf choose between the 16-bit types.
  bool sums_are_integers = false;
};

constexpr const char* kSixteenBits = "template <bool kHalf, int kTransposeA, int kTransposeB>";

constexpr std::array kForms{
    Form{.name = "from_shared",
         .width_step = 8,
         .template_head = kSixteenBits,
         .a_parameter = "u64 a",
         .operands = "#2, #1, add, 1, 1, #3, #4",
         .inputs = R"("l"(a), "n"(kTransposeA), "n"(kTransposeB))",
         .depth = 16},
    Form{.name = "from_registers",
         .width_step = 8,
         .template_head = kSixteenBits,
         .a_parameter = "const u32* a",
         .operands = "{#2, #3, #4, #5}, #1, add, 1, 1, #6",
         .inputs = R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(kTransposeB))",
         .depth = 16},
    Form{.name = "sparse_from_shared",
         .width_step = 64,
         .template_head = "template <bool kHalf, int kLanePair, int kTransposeB>",
         .a_parameter = "u64 a, u32 positions",
         .operands = "#2, #1, #3, #4, add, 1, 1, 0, #5",
         .inputs = R"("l"(a), "r"(positions), "n"(kLanePair), "n"(kTransposeB))",
         .modifier = ".sp"},
    Form{.name = "bytes_from_shared",
         .width_step = 64,
         .template_head = "template <int = 0>",
         .a_parameter = "u64 a",
         .operands = "#2, #1, add",
         .inputs = R"("l"(a))",
         .types = "s32.s8.s8",
         .sums_are_integers = true},
    Form{.name = "bytes_from_shared",
         .width_step = 16,
         .template_head = "template <int = 0>",
         .a_parameter = "u64 a",
         .operands = "#2, #1, add, 1, 1",
         .inputs = R"("l"(a))",
         .types = "f32.e4m3.e4m3"},
    Form{.name = "bytes_from_registers",
         .width_step = 8,
         .template_head = "template <int = 0>",
         .a_parameter = "const u32* a",
         .operands = "{#2, #3, #4, #5}, #1, add, 1, 1",
         .inputs = R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))",
         .types = "f32.e4m3.e4m3"},
};

/// Inputs follow the `first` sums, and begin with add and b.
std::string renumbered(const std::string& operands, int first) {
  std::string text;
  for (std::size_t at = 0; at < operands.size(); ++at) {
    text += operands[at] == '#' ? '%' + std::to_string(first + operands[++at] - '0')
                                : std::string(1, operands[at]);
  }
  return text;
}

std::string statement(const Form& form, int width, const char* types) {
  const int count = width / 2;
  std::string registers, outputs;
  for (int i = 0; i < count; ++i) {
    const std::string comma = i == 0 ? "" : ",";
    registers += comma + "%" + std::to_string(i);
    outputs +=
        comma + (form.sums_are_integers ? R"("+r")" : R"("+f")") + "(d[" + std::to_string(i) + "])";
  }
  return concat(R"(asm volatile("{ .reg .pred add; setp.ne.b32 add, %)", count,
                ", 0; wgmma.mma_async", form.modifier, ".sync.aligned.m64n", width, 'k', form.depth,
                '.', types, " {", registers, "}, ", renumbered(form.operands, count), R"(; }" : )",
                outputs, R"( : "r"(add), "l"(b), )", form.inputs, ");\n");
}

std::string function(const Form& form, int width) {
  const std::string body = form.types != nullptr
                               ? statement(form, width, form.types)
                               : "if constexpr (kHalf) " + statement(form, width, "f32.f16.f16") +
                                     "else " + statement(form, width, "f32.bf16.bf16");
  return concat(form.template_head, "\nstatic WARPLOOM_INLINE void ", form.name, '(',
                form.sums_are_integers ? "int" : "float", " (&d)[", width / 2, "], ",
                form.a_parameter, ", u64 b, int add) {\n", body, "}\n");
}

}  // namespace

std::string wgmma_instructions() {
  std::string text = "#pragma once\nnamespace warploom {\ntemplate <int kWidth> struct Wgmma;\n";
  for (int width = kWidthStep; width <= kMaxWidth; width += kWidthStep) {
    text += concat("template <> struct Wgmma<", width, "> {\n");
    for (const Form& form : kForms) {
      if (width % form.width_step == 0) text += function(form, width);
    }
    text += "};\n";
  }
  return text + "}\n";
}

}  // namespace warploom::cuda
