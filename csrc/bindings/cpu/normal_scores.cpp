#include "cpu/normal_scores.h"

#include "bindings/buffers.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

void run_normal_scores(const py::dict& named, int64_t rows, int64_t columns, int64_t folded,
                       int threads) {
  if (rows < 0 || folded < 0 || folded > columns) throw py::value_error("a size is out of range");
  const Buffers buffers(named);
  const int64_t points = normal_scores::kKnots * columns;
  const normal_scores::Problem problem{rows,
                                       columns,
                                       folded,
                                       buffers.required<const float>("table", rows * columns),
                                       buffers.required<const float>("knots", points),
                                       buffers.required<const float>("scores", points),
                                       buffers.required<const float>("sizes", folded),
                                       buffers.required<float>("out", rows * (columns + folded))};
  const py::gil_scoped_release released;
  normal_scores::run(problem, threads);
}

const Bindings normal_scores_bindings([](py::module_& module) {
  module.def("normal_scores", run_normal_scores);
});

}  // namespace
}  // namespace pytsm
