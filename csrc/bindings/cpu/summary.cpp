#include "cpu/summary.h"

#include "bindings/buffers.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

void run_summary(const py::dict& named, int64_t batch, int64_t steps, int64_t variables,
                 int64_t segments, int threads) {
  const Buffers buffers(named);
  const summary::Problem problem{
      batch,
      steps,
      variables,
      segments,
      buffers.required<const float>("x", batch * steps * variables),
      buffers.optional<const int64_t>("lengths", batch),
      buffers.required<float>("statistics", batch * (summary::kStatistics + segments) * variables)};
  const py::gil_scoped_release released;
  summary::run(problem, threads);
}

const Bindings summary_bindings([](py::module_& module) { module.def("summary", run_summary); });

}  // namespace
}  // namespace pytsm
