#pragma once

#include <cstdint>

namespace pytsm::cuda {

// Where work is enqueued. Nothing in this directory waits for the GPU or allocates on it.
struct Queue {
  int device;
  uintptr_t stream;  // a cudaStream_t
};

}  // namespace pytsm::cuda
