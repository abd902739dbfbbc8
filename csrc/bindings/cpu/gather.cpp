#include "cpu/gather.h"

#include "bindings/buffers.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

template <class Tick>
void run_gather(const py::dict& named, int64_t stored, int64_t batch, int64_t steps,
                int64_t variables, double ticks_per_unit, double time_scale, int threads) {
  const Buffers buffers(named);
  const gather::Problem<Tick> problem{batch,
                                      steps,
                                      variables,
                                      ticks_per_unit,
                                      time_scale,
                                      buffers.required<const float>("table", stored * variables),
                                      buffers.required<const Tick>("ticks", stored),
                                      buffers.required<const int64_t>("firsts", batch),
                                      buffers.required<const int64_t>("lengths", batch),
                                      buffers.required<float>("x", batch * steps * variables),
                                      buffers.required<double>("times", batch * steps)};
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t first = problem.firsts[row], length = problem.lengths[row];
    if (length < 0 || length > steps || (length && (first < 0 || first > stored - length))) {
      throw py::value_error("a row lies outside the stored steps");
    }
  }
  const py::gil_scoped_release released;
  gather::run(problem, threads);
}

const Bindings gather_bindings([](py::module_& module) {
  module.def("gather_float64", run_gather<double>);
  module.def("gather_int64", run_gather<int64_t>);
});

}  // namespace
}  // namespace pytsm
