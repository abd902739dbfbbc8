// GRU-D on measurements without their gaps, at a cost that follows the measurements.
//
// Three facts give the same result as the dense cell:
// - A filled value is the mean plus a deviation, which is zero until the variable is first seen. So
//   the mean's product is one constant for each series, and a step multiplies only the variables
//   that its series has had so far.
// - The mask's product is a sum over the step's own measurements.
// - All gaps grow alike, and a measurement resets one. So the hidden decay's product grows by the
//   sum of its weights times the time that passed, and loses one term at each measurement. These
//   terms cancel, so they are kept in double.
#pragma once

#include "cpu/grud.h"

namespace pytsm::grud {

// Stands in for Inputs::x. The gates do not see the gaps: weight_dh is null.
struct Measurements {
  int64_t count, steps;    // M, N
  const float* values;     // [M]; NaN is missing
  const int64_t* columns;  // [M]
  const int64_t* offsets;  // [N+1] where each of the N real steps begins, series after series
};

// Whether the offsets fit the lengths and rise from 0 to M, every column is below D and stands once
// in its step, and no value is infinite. Both passes rely on that.
bool is_sound(const Inputs& inputs, const Measurements& measurements);

// As `forward`, with saved_width(0, H). Also fills `passed` [N], the time since the step before.
template <class Time>
bool sparse_forward(const Inputs& inputs, const Measurements& measurements,
                    const Clock<Time>& clock, const Forward& buffers, float* passed, int threads);

// As `backward`, with grad_x [M]. `gap` and `passed` are forward's.
void sparse_backward(const Inputs& inputs, const Measurements& measurements, const float* gap,
                     const float* passed, const Backward& buffers, int threads);

}  // namespace pytsm::grud
