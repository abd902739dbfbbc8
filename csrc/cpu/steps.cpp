// One pass does what takes fifty small calls in torch, which cost more than a small batch's work.
#include "cpu/steps.h"

#include <cmath>
#include <type_traits>

namespace pytsm {
namespace {

// NaN where integers overflow.
template <class Time>
float subtract(Time later, Time earlier) {
  if constexpr (std::is_integral_v<Time>) {
    Time difference;
    return __builtin_sub_overflow(later, earlier, &difference) ? NAN : difference;
  } else {
    return later - earlier;
  }
}

// Fills what real steps and summaries both have. `at` is the step's place among the N + B.
void place_step(const StepLayout& layout, int64_t at, int64_t row, int64_t step, float age) {
  layout.ages[at] = age;
  layout.positions[at] = step;
  layout.inverse[at] = layout.bounds[row] + step;
  layout.order[layout.bounds[row] + step] = at;
}

}  // namespace

template <class Time>
bool fill_layout(const StepLayout& layout, const Time* times) {
  layout.offsets[0] = layout.bounds[0] = 0;
  for (int64_t row = 0; row < layout.batch; ++row, times += layout.longest) {
    const int64_t start = layout.offsets[row], length = layout.lengths[row];
    if (length < 0 || length > layout.longest || start + length > layout.count) return false;
    layout.offsets[row + 1] = start + length;
    layout.bounds[row + 1] = layout.bounds[row] + length + 1;
    for (int64_t step = 0, at = start; step < length; ++step, ++at) {
      const Time now = times[step], before = times[step > 0 ? step - 1 : 0];
      layout.gaps[at] = subtract(now, before);
      layout.elapsed[at] = subtract(now, times[0]);
      if (now < before || !std::isfinite(layout.elapsed[at])) return false;
      layout.owners[at] = row;
      layout.places[at] = row * layout.longest + step;
      place_step(layout, at, row, step, subtract(times[length - 1], now));
    }
    place_step(layout, layout.count + row, row, length, 0);
  }
  return layout.offsets[layout.batch] == layout.count;
}

template bool fill_layout(const StepLayout&, const float*);
template bool fill_layout(const StepLayout&, const double*);
template bool fill_layout(const StepLayout&, const int64_t*);

}  // namespace pytsm
