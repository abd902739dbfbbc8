// Maps each column of a table through its own piecewise-linear curve.
// pytsm/ops/normal_scores.py has the definitions.
#pragma once

#include <cstdint>

namespace pytsm::normal_scores {

inline constexpr int64_t kKnots = 13;

struct Problem {
  int64_t rows, columns, folded;
  const float* table;   // [rows, columns]
  const float* knots;   // [kKnots, columns], rising
  const float* scores;  // [kKnots, columns]: the curve at each knot
  const float* sizes;   // [folded]: the mean absolute score of each of the first columns
  float* out;           // [rows, columns + folded]
};

void run(const Problem& problem, int threads);

}  // namespace pytsm::normal_scores
