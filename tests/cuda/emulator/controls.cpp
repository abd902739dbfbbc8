// Lets the tests choose the emulated device and read what was launched.
#include "bindings/registry.h"
#include "emulator.h"

namespace emulator {
namespace {

namespace py = pybind11;

void configure(int multiprocessors, int shared_bytes, int capability, int driver, bool reversed,
               bool execute, int barrier) {
  settings = {multiprocessors, shared_bytes, capability, driver, reversed, execute, barrier};
}

py::list take_launches() {
  py::list taken;
  for (const Launch& l : launches) {
    taken.append(py::make_tuple(l.kernel, l.blocks, l.threads, l.shared_bytes, l.device, l.stream));
  }
  launches.clear();
  return taken;
}

const pytsm::Bindings controls([](py::module_& module) {
  module.def("configure", configure);
  module.def("take_launches", take_launches);
});

}  // namespace
}  // namespace emulator
