#include "cuda/machine.h"

#include "bindings/registry.h"

namespace pytsm {
namespace {

void check_machine() {
  const std::string problem = cuda::machine_problem();
  if (!problem.empty()) throw py::import_error(problem);
}

// Failing to import sends CUDA tensors down the plain-torch path, with the reason.
const Bindings machine_bindings([](py::module_& module) {
  check_machine();
  module.def("check_machine", check_machine);
});

}  // namespace
}  // namespace pytsm
