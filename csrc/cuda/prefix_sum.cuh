#pragma once

#include "cuda/launch.cuh"

namespace pytsm::cuda {

// The sum of `value` over the block's earlier threads. All of them must call it. `warp_sums` is
// shared memory for one value a warp.
template <class T>
__device__ __forceinline__ T sum_before(T value, T* warp_sums) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  T sum = value;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, sum, step);
    if (lane >= step) sum += earlier;
  }
  if (lane == kWarp - 1) warp_sums[warp] = sum;
  __syncthreads();
  for (int w = 0; w < warp; ++w) sum += warp_sums[w];
  __syncthreads();
  return sum - value;
}

}  // namespace pytsm::cuda
