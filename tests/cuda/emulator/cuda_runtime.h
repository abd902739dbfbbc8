// Stands in for CUDA's header, so that g++ compiles the kernels' own source for the CPU. It has
// only what the kernels use. emulator.cpp says how they run.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define CUDART_VERSION 13000
#define __CUDA_ARCH_LIST__ 750, 800, 860, 900
#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct float3 {
  float x, y, z;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Each waits for the other threads, which must wait at the same line.
void block_barrier(int line);
void grid_barrier(int line);
const uint64_t* warp_exchange(unsigned mask, uint64_t value, int line);  // every lane's value

template <class T>
T read_lane(unsigned mask, T value, int lane, int line) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, warp_exchange(mask, bits, line) + lane % 32, sizeof value);
  return value;
}

inline unsigned lanes_holding(unsigned mask, int value, int wanted, int line) {
  const uint64_t* values = warp_exchange(mask, value, line);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(int(values[lane]) == wanted) << lane;
  return lanes;
}

}  // namespace emulator

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(line); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  return emulator::read_lane(mask, value, lane, line);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int line = __builtin_LINE()) {
  return emulator::read_lane(mask, value, threadIdx.x ^ bits, line);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step, int line = __builtin_LINE()) {
  return emulator::read_lane(mask, value, threadIdx.x - (threadIdx.x % 32 < step ? 0 : step), line);
}
inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return emulator::lanes_holding(mask, vote, true, line);
}
inline unsigned __match_any_sync(unsigned mask, int value, int line = __builtin_LINE()) {
  return emulator::lanes_holding(mask, value, value, line);
}

// One thread runs at a time, so these need no lock.
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address + value);
}
inline int atomicMin(int* address, int value) {
  return std::exchange(*address, std::min(*address, value));
}
inline int atomicMax(int* address, int value) {
  return std::exchange(*address, std::max(*address, value));
}

using std::isfinite, std::isinf, std::isnan, std::max, std::min;
template <class T>
T __ldg(const T* address) {
  return *address;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf

// An error is its own message.
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

using cudaStream_t = struct Stream*;
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID { cudaLaunchAttributeCooperative };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device);
cudaError_t cudaMemsetAsync(void* buffer, int byte, size_t count, cudaStream_t stream);

namespace emulator {
cudaError_t allow_shared_bytes(void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, void* kernel, std::function<void()> thread);
}  // namespace emulator

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared_bytes(reinterpret_cast<void*>(kernel), bytes);
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel,
                               Arguments... arguments) {
  return emulator::launch(*config, reinterpret_cast<void*>(kernel), [&] { kernel(arguments...); });
}
