// What a search must know of a history before it starts. pytsm/ops/survey.py has the definitions.
#pragma once

#include <cstdint>

namespace pytsm::survey {

// The steps are cut into this many parts whatever the number of threads, so results never vary.
inline constexpr int64_t kParts = 32;

struct Series {
  int64_t count;
  const int64_t *firsts, *lengths;  // [count]: where each lies among the steps
};

// Writes `moments` [kParts, 3, variables]: the count, mean and summed squared deviations of the
// observed values in each of these columns of `table` [steps, width].
void column_moments(const float* table, int64_t width, const int64_t* columns, int64_t variables,
                    const Series& series, double* moments, int threads);

// Writes `ranges` [kParts, 2]: the shortest and longest time from a step to its series' next.
void step_ranges(const int64_t* ticks, const Series& series, double* ranges, int threads);
void step_ranges(const double* ticks, const Series& series, double* ranges, int threads);

}  // namespace pytsm::survey
