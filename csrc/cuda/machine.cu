#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/machine.h"

namespace pytsm::cuda {

std::string machine_problem() {
  int driver = 0, count = 0;
  check(cudaDriverGetVersion(&driver));
  if (driver == 0) return "";
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "they were built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
           " but the driver supports " + std::to_string(driver / 1000) +
           "; update the driver, or reinstall with an older nvcc";
  }
  if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return "";
  constexpr int kLeast = std::min({__CUDA_ARCH_LIST__}) / 10;
  for (int device = 0; device < count; ++device) {
    const int major = attribute({device}, cudaDevAttrComputeCapabilityMajor);
    if (10 * major + attribute({device}, cudaDevAttrComputeCapabilityMinor) >= kLeast) return "";
  }
  return "they were built for sm_" + std::to_string(kLeast) +
         " and later, and the GPU is older; reinstall with CUDAARCHS=native";
}

}  // namespace pytsm::cuda
