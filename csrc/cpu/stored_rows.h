// Rows that are views of one long table of timed steps, as a Panel stores them.
#pragma once

#include <cstdint>

namespace pytsm {

struct StoredRows {
  int64_t rows, variables;
  const int64_t* firsts;   // [rows]: each row's first stored step
  const int64_t* lengths;  // [rows]
  const double* waits;     // [rows]: from a row's last step to its prediction time

  // The time of each stored step is in one of these two.
  const int64_t* whole_ticks;
  const double* real_ticks;
  double ticks_per_unit;

  // The cells are either a table with NaN where missing, or compressed rows.
  const float* table;      // [steps, variables], or null
  const int64_t* offsets;  // [steps + 1]
  const int32_t* columns;  // [cells]
  const float* values;     // [cells]
};

}  // namespace pytsm
