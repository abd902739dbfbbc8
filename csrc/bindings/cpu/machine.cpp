// The CPU modules' entry points, what the CPU can run, and control of torch's OpenMP threads.
#include "cpu/machine.h"

#include "bindings/registry.h"

extern "C" int omp_pause_resource_all(int kind) noexcept;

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
      __builtin_cpu_supports("avx512vl")) {
    names.append("avx512");
  }
#endif
  return names;
}

// Skylake and Cascade Lake have AVX-512 without it.
bool has_vector_popcount() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512vpopcntdq");
#else
  return false;
#endif
}

void stop_threads() {
  constexpr int kSoftPause = 1;  // omp_pause_soft: the runtime keeps its settings
  omp_pause_resource_all(kSoftPause);
}

const Bindings machine_bindings([](py::module_& module) {
  module.def("instruction_sets", instruction_sets);
  module.def("has_vector_popcount", has_vector_popcount);
  module.def("multiply_add_rate", multiply_add_rate);
  module.def("stop_threads", stop_threads);
});

}  // namespace
}  // namespace pytsm

// Each module holds all of these, and Python calls the one that matches the file's name.
PYBIND11_MODULE(_cpu_baseline, module) { pytsm::Bindings::add_to(module); }
PYBIND11_MODULE(_cpu_avx2, module) { pytsm::Bindings::add_to(module); }
PYBIND11_MODULE(_cpu_avx512, module) { pytsm::Bindings::add_to(module); }
PYBIND11_MODULE(_cpu_skylake, module) { pytsm::Bindings::add_to(module); }
