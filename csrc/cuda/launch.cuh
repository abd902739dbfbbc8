// What every kernel file needs. The tests also compile these files with g++, against
// tests/cuda/emulator, so kernels start through `launch`, take shared memory from `shared`, and
// give warp operations the whole warp.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/queue.h"

extern __shared__ __align__(16) unsigned char pytsm_shared_bytes[];

namespace pytsm::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

template <class T>
__device__ __forceinline__ T* shared() {
  return reinterpret_cast<T*>(pytsm_shared_bytes);
}

template <class T>
__host__ __device__ constexpr T divide_up(T count, int64_t step) {
  return (count + T(step) - 1) / T(step);
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

inline int attribute(Queue queue, cudaDeviceAttr name) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, queue.device));
  return value;
}

template <class T>
void fill_bytes(Queue queue, T* buffer, int64_t count, int byte) {
  check(cudaSetDevice(queue.device));
  check(cudaMemsetAsync(buffer, byte, count * sizeof(T), cudaStream_t(queue.stream)));
}

struct Shape {
  int64_t blocks;  // along x
  int threads;
  size_t shared_bytes = 0;
  int blocks_down = 1;       // along y
  bool cooperative = false;  // all blocks run at once, and may wait for each other
};

template <class... Arguments>
void launch(Queue queue, void (*kernel)(Arguments...), Shape shape,
            std::type_identity_t<Arguments>... arguments) {
  if (shape.blocks == 0) return;
  if (shape.blocks > INT32_MAX) throw std::length_error("the input is too large for one launch");
  check(cudaSetDevice(queue.device));
  if (shape.shared_bytes > 48 * 1024) {
    // Always the device's whole allowance: another thread may be about to launch with more.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               attribute(queue, cudaDevAttrMaxSharedMemoryPerBlockOptin)));
  }
  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(shape.blocks, shape.blocks_down);
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = cudaStream_t(queue.stream);
  config.attrs = &cooperative;
  config.numAttrs = shape.cooperative;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace pytsm::cuda
