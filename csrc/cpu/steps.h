// Finds the real steps of a padded batch. `StepLayout` in pytsm/ops/steps.py describes each array.
#pragma once

#include <cstdint>

namespace pytsm {

// All buffers are contiguous and the caller's. B rows of up to T steps hold N real ones.
struct StepLayout {
  int64_t batch, longest, count;
  const int64_t* lengths;                // [B]
  int64_t *offsets, *bounds;             // [B+1]
  int64_t *owners, *places;              // [N]
  int64_t *positions, *order, *inverse;  // [N+B]
  float* ages;                           // [N+B]
  float *gaps, *elapsed;                 // [N]
};

// `times` is [B,T], of float, double or int64_t. Returns false if a length or a time is bad, or if
// the lengths do not add up to N.
template <class Time>
bool fill_layout(const StepLayout& layout, const Time* times);

}  // namespace pytsm
