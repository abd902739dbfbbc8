// The index arrays of pytsm/ops/steps.py in one pass. In torch they take fifty small calls, which
// cost more than the rest of a small batch's work.
#include <cmath>

#include "bindings/buffers.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

// NaN where the difference cannot be represented.
template <class Time>
float age_of(Time time, Time last) {
  if constexpr (std::is_integral_v<Time>) {
    Time age;
    return __builtin_sub_overflow(last, time, &age) ? NAN : age;
  } else {
    return last - time;
  }
}

// The arrays in the order of `Steps`, or None if a length or a time is bad.
template <class Time>
py::object real_steps(const py::array_t<Time, 0>& times_array,
                      const py::array_t<int64_t, 0>& lengths_array) {
  const auto times = times_array.template unchecked<2>();
  const auto lengths = lengths_array.unchecked<1>();
  const int64_t batch = times.shape(0), longest = times.shape(1);
  if (lengths.shape(0) != batch) return py::none();

  using Indices = py::array_t<int64_t>;
  Indices offsets_array(batch + 1), bounds_array(batch + 1);
  int64_t *offsets = offsets_array.mutable_data(), *bounds = bounds_array.mutable_data();
  offsets[0] = bounds[0] = 0;
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t length = lengths(row);
    if (length < 0 || length > longest) return py::none();
    offsets[row + 1] = offsets[row] + length;
    bounds[row + 1] = bounds[row] + length + 1;
  }

  const int64_t count = offsets[batch], total = count + batch;
  Indices owners(count), places(count), positions(total), order(total), inverse(total);
  py::array_t<float> ages(total);
  const auto put = [&, ages = ages.mutable_data(), positions = positions.mutable_data(),
                    order = order.mutable_data(), inverse = inverse.mutable_data()](
                       int64_t at, int64_t row, int64_t step, float age) {
    ages[at] = age, positions[at] = step;
    inverse[at] = bounds[row] + step, order[bounds[row] + step] = at;
  };
  int64_t *owner = owners.mutable_data(), *place = places.mutable_data();
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t length = offsets[row + 1] - offsets[row];
    for (int64_t step = 0; step < length; ++step) {
      const float age = age_of(times(row, step), times(row, length - 1));
      if (!std::isfinite(age) || (step > 0 && times(row, step) < times(row, step - 1))) {
        return py::none();
      }
      *owner++ = row, *place++ = row * longest + step;
      put(offsets[row] + step, row, step, age);
    }
    put(count + row, row, length, 0);
  }
  return py::make_tuple(offsets_array, owners, places, ages, positions, order, inverse,
                        bounds_array);
}

const Bindings bindings([](py::module_& module) {
  const auto times = py::arg("times").noconvert(), lengths = py::arg("lengths").noconvert();
  module.def("real_steps", real_steps<double>, times, lengths);
  module.def("real_steps", real_steps<float>, times, lengths);
  module.def("real_steps", real_steps<int64_t>, times, lengths);
});

}  // namespace
}  // namespace pytsm
