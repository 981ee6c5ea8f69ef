#pragma once

#include <string>

namespace warploom::tools {

/// What matters in a compilation's log.
struct PtxasReport {
  int registers = 0;  ///< 0 if ptxas did not run.
  int spilled_bytes = 0, stack_bytes = 0, static_shared_bytes = 0;
  /// ptxas mentions only in passing (C75xx) that it serialised wgmma, or ignored setmaxnreg.
  bool serialised = false;

  explicit PtxasReport(const std::string& log)
      : registers(number_before(" registers,", log)),
        spilled_bytes(number_before(" bytes spill stores", log)),
        stack_bytes(number_before(" bytes stack frame", log)),
        static_shared_bytes(number_before(" bytes smem", log)),
        serialised(log.find("(C75") != std::string::npos) {}

 private:
  static int number_before(const char* phrase, const std::string& log) {
    const std::size_t end = log.find(phrase);
    if (end == std::string::npos) return 0;
    return std::stoi(log.substr(log.find_last_not_of("0123456789", end - 1) + 1));
  }
};

}  // namespace warploom::tools
