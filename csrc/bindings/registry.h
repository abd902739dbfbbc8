// Each binding file adds its functions to the module it is linked into, so that a new kernel needs
// no edit to a central list.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace pytsm {

namespace py = pybind11;

inline void require(bool holds, const char* problem) {
  if (!holds) throw py::value_error(problem);
}

struct Bindings {
  using Binder = void (*)(py::module_&);

  explicit Bindings(Binder binder) { all().push_back(binder); }

  static void add_to(py::module_& module) {
    for (const Binder bind : all()) bind(module);
  }

 private:
  static std::vector<Binder>& all() {
    static std::vector<Binder> binders;
    return binders;
  }
};

}  // namespace pytsm
