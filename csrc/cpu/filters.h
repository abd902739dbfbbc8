// How often dilated filters respond above their thresholds, over each row's steps.
// pytsm/ops/filters.py has the definitions.
#pragma once

#include "cpu/stored_rows.h"

namespace pytsm::filters {

inline constexpr int64_t kTaps = 10, kFilters = 16, kThresholds = 4;

struct Problem {
  StoredRows stored;
  int64_t banks, slots, stride;
  const int64_t* variables;  // [slots], distinct
  const float* centers;      // [slots]
  const int64_t* reads;      // [banks]: the slot of the variable that each bank reads
  const int64_t* dilations;  // [banks], from 1
  const int64_t* skips;      // [banks]: how many of a row's first steps do not count
  const float* weights;      // [banks, kTaps, kFilters]
  const float* thresholds;   // [banks, kThresholds, kFilters]
  float* shares;             // [rows, stride]; the first banks * kThresholds * kFilters are written
};

void run(const Problem& problem, int threads);

}  // namespace pytsm::filters
