// What the CPU can run, and control of the OpenMP thread pool that pytsm shares with torch.
#include "cpu/machine.h"

#include <omp.h>

#include "bindings/registry.h"

namespace pytsm {
namespace {

// Mirrors the compiler flags in CMakeLists.txt; slowest first.
py::list instruction_sets() {
  py::list names;
  names.append("baseline");
#ifdef __x86_64__
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi2"))) {
    return names;
  }
  names.append("avx2");
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vpopcntdq") &&
      __builtin_cpu_supports("avx512bitalg")) {
    names.append("avx512");
  }
#endif
  return names;
}

const Bindings bindings([](py::module_& module) {
  module.def("instruction_sets", instruction_sets);
  module.def("multiply_add_rate", multiply_add_rate);
  module.def("stop_threads", [] { omp_pause_resource_all(omp_pause_soft); });
});

}  // namespace
}  // namespace pytsm
