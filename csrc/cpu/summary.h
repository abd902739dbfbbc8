// Statistics of each variable of each row, over its observed steps. pytsm/ops/summary.py has the
// definitions.
#pragma once

#include <cstdint>

namespace pytsm::summary {

inline constexpr int64_t kStatistics = 7;

struct Problem {
  int64_t batch, steps, variables, segments;
  const float* x;          // [batch, steps, variables], NaN where missing
  const int64_t* lengths;  // [batch], clamped to [0, steps]; null when every row is full
  float* statistics;       // [batch, kStatistics + segments, variables], written in full
};

void run(const Problem& problem, int threads);

}  // namespace pytsm::summary
