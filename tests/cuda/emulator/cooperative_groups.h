// Stands in for CUDA's header of this name.
#pragma once

#include <cuda_runtime.h>

namespace cooperative_groups {

struct this_grid {
  void sync(int line = __builtin_LINE()) const { emulator::grid_barrier(line); }
};

}  // namespace cooperative_groups
