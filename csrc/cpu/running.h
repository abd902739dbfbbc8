// Statistics of each variable of each row, as of the row's prediction time. pytsm/ops/running.py
// has the definitions, and lists the statistics in the same order.
#pragma once

#include "cpu/stored_rows.h"

namespace pytsm::running {

enum Overall {
  kCount,
  kLast,
  kSinceLast,
  kMean,
  kMin,
  kMax,
  kFirst,
  kChange,
  kStd,
  kTrend,
  kSinceFirst,
  kOverall
};
enum Windowed { kWindowCount, kWindowMean, kWindowMin, kWindowMax, kMeanBefore, kWindowed };
inline constexpr int64_t kMostWindows = 8;

struct Problem {
  StoredRows stored;
  int64_t windows, slots, stride;
  const double* spans;        // [windows]: a window holds the measurements younger than its span
  const int64_t* variables;   // [slots], distinct
  const int64_t* bounds;      // [slots + 1]: which features describe each of those variables
  const int64_t* statistics;  // [features], each below kOverall + windows * kWindowed
  float* features;            // [rows, stride], of which the first `features` columns are written
};

void run(const Problem& problem, int threads);

}  // namespace pytsm::running
