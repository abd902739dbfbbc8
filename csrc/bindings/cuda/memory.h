#pragma once

#include "bindings/buffers.h"

namespace pytsm {

// Where the kernels' buffers must live. The tests' emulator runs them on the CPU.
#ifdef PYTSM_EMULATED
constexpr Device kKernelMemory = Device::kCpu;
#else
constexpr Device kKernelMemory = Device::kCuda;
#endif

}  // namespace pytsm
