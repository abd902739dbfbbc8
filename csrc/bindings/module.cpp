// The entry point of the CUDA module and its emulator. The build defines PYTSM_MODULE as the name.
#include "bindings/registry.h"

PYBIND11_MODULE(PYTSM_MODULE, module) { pytsm::Bindings::add_to(module); }
