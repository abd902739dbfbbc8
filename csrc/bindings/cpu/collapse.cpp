#include "cpu/collapse.h"

#include "bindings/buffers.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

void run_collapse(const py::dict& named, int64_t queries, int64_t candidates, int64_t k,
                  int threads) {
  const Buffers buffers(named);
  const int64_t cells = queries * candidates;
  const collapse::Problem problem{queries,
                                  candidates,
                                  k,
                                  buffers.required<const int64_t>("groups", cells),
                                  buffers.required<const int64_t>("starts", cells),
                                  buffers.required<const int64_t>("ends", cells),
                                  buffers.required<bool>("kept", cells)};
  const py::gil_scoped_release released;
  collapse::run(problem, threads);
}

const Bindings collapse_bindings([](py::module_& module) { module.def("collapse", run_collapse); });

}  // namespace
}  // namespace pytsm
