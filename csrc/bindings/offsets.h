// The bounds of a ragged batch, checked before a CPU kernel trusts them.
#pragma once

#include <algorithm>

#include "bindings/buffers.h"

namespace pytsm {

inline const int64_t* checked_offsets(const Buffers& buffers, int64_t rows, int64_t sequences) {
  if (sequences < 0) throw py::value_error("offsets must not be empty");
  const int64_t* offsets = buffers.required<const int64_t>("offsets", sequences + 1);
  if (offsets[0] != 0 || offsets[sequences] != rows ||
      !std::is_sorted(offsets, offsets + sequences + 1)) {
    throw py::value_error("offsets must rise from 0 to the number of rows, " +
                          std::to_string(rows));
  }
  return offsets;
}

}  // namespace pytsm
