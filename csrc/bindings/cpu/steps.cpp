#include "cpu/steps.h"

#include "bindings/buffers.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

template <class Time>
bool lay_out_steps(const py::dict& named, int64_t batch, int64_t longest, int64_t count) {
  if (batch < 0) throw py::value_error("the number of rows must not be negative");
  const Buffers buffers(named);
  const StepLayout layout{.batch = batch,
                          .longest = longest,
                          .count = count,
                          .lengths = buffers.required<const int64_t>("lengths", batch),
                          .offsets = buffers.required<int64_t>("offsets", batch + 1),
                          .bounds = buffers.required<int64_t>("bounds", batch + 1),
                          .owners = buffers.required<int64_t>("owners", count),
                          .places = buffers.required<int64_t>("places", count),
                          .positions = buffers.required<int64_t>("positions", count + batch),
                          .order = buffers.required<int64_t>("order", count + batch),
                          .inverse = buffers.required<int64_t>("inverse", count + batch),
                          .ages = buffers.required<float>("ages", count + batch),
                          .gaps = buffers.required<float>("gaps", count),
                          .elapsed = buffers.required<float>("elapsed", count)};
  const Time* times = buffers.required<const Time>("times", batch * longest);
  const py::gil_scoped_release release;
  return fill_layout(layout, times);
}

const Bindings steps_bindings([](py::module_& module) {
  module.def("lay_out_steps_float32", lay_out_steps<float>);
  module.def("lay_out_steps_float64", lay_out_steps<double>);
  module.def("lay_out_steps_int64", lay_out_steps<int64_t>);
});

}  // namespace
}  // namespace pytsm
