#pragma once

#include "binding/ffi.h"
#include "warploom/attention.h"

namespace warploom::binding {

/// Reads the fields of Python's `Sequences`, in their order.
inline Sequences read_sequences(Arguments& from, const char* op) {
  return {.queries = {.offsets = from.tensor(op, "query_offsets"),
                      .starts = from.tensor(op, "query_starts"),
                      .lengths = from.tensor(op, "query_lengths")},
          .keys = {.offsets = from.tensor(op, "key_offsets"),
                   .starts = from.tensor(op, "key_starts"),
                   .lengths = from.tensor(op, "key_lengths")},
          .block_table = from.tensor(op, "block_table")};
}

}  // namespace warploom::binding
