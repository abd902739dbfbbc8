// Keeps the best of each set of overlapping hits. pytsm/ops/collapse.py has the definition.
#pragma once

#include <cstdint>

namespace pytsm::collapse {

// Every array is [queries, candidates], best candidate first.
struct Problem {
  int64_t queries, candidates, k;
  const int64_t *groups, *starts, *ends;
  bool* kept;  // true for the real candidates on entry, and for the chosen ones on return
};

void run(const Problem& problem, int threads);

}  // namespace pytsm::collapse
