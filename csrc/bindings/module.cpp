// The entry point of every native module. The build defines PYTSM_MODULE as the module's name.
#include "bindings/registry.h"

PYBIND11_MODULE(PYTSM_MODULE, module) {
  for (auto bind : pytsm::Bindings::all()) bind(module);
}
