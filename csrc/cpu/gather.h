// Copies rows of a stored table of steps into a padded batch. Panel.batch defines the result.
#pragma once

#include <cstdint>

namespace pytsm::gather {

// Tick is double or int64_t.
template <class Tick>
struct Problem {
  int64_t batch, steps, variables;
  double ticks_per_unit, time_scale;  // times are divided by one, then by the other
  const float* table;                 // [stored, variables]
  const Tick* ticks;                  // [stored]
  const int64_t* firsts;              // [batch] each row's first stored step
  const int64_t* lengths;             // [batch] at most `steps`, and within the table
  float* x;                           // [batch, steps, variables], NaN in the padding
  double* times;                      // [batch, steps] since a row's first step; padded by its last
};

template <class Tick>
void run(const Problem<Tick>& problem, int threads);

}  // namespace pytsm::gather
