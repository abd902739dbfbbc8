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
void place_step(const Steps& s, int64_t at, int64_t row, int64_t step, float age) {
  s.ages[at] = age;
  s.positions[at] = step;
  s.inverse[at] = s.bounds[row] + step;
  s.order[s.bounds[row] + step] = at;
}

}  // namespace

template <class Time>
bool find_steps(const Steps& s, const Time* times) {
  s.offsets[0] = s.bounds[0] = 0;
  for (int64_t row = 0; row < s.batch; ++row, times += s.longest) {
    const int64_t start = s.offsets[row], length = s.lengths[row];
    if (length < 0 || length > s.longest || start + length > s.count) return false;
    s.offsets[row + 1] = start + length;
    s.bounds[row + 1] = s.bounds[row] + length + 1;
    for (int64_t step = 0, at = start; step < length; ++step, ++at) {
      const Time now = times[step], before = times[step > 0 ? step - 1 : 0];
      s.gaps[at] = subtract(now, before);
      s.elapsed[at] = subtract(now, times[0]);
      if (now < before || !std::isfinite(s.elapsed[at])) return false;
      s.owners[at] = row;
      s.places[at] = row * s.longest + step;
      place_step(s, at, row, step, subtract(times[length - 1], now));
    }
    place_step(s, s.count + row, row, length, 0);
  }
  return s.offsets[s.batch] == s.count;
}

template bool find_steps(const Steps&, const float*);
template bool find_steps(const Steps&, const double*);
template bool find_steps(const Steps&, const int64_t*);

}  // namespace pytsm
