# The module pytsm._cuda. It links the CUDA runtime statically, so it imports without a driver.
if(NOT PYTSM_CUDA)
  return()
endif()
if(PYTSM_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "nvcc was not found: CUDA tensors will take the plain-torch path")
    return()
  endif()
endif()

# Machine code for Turing to Hopper, and Hopper's PTX for later chips. CUDAARCHS overrides it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 90)
endif()
enable_language(CUDA)
if(PYTSM_CUDA STREQUAL "AUTO" AND CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(STATUS "nvcc is older than 12: CUDA tensors will take the plain-torch path")
  return()
endif()

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu csrc/bindings/cuda/*.cpp)
pybind11_add_module(_cuda NO_EXTRAS csrc/bindings/module.cpp ${cuda_sources})
target_compile_definitions(_cuda PRIVATE PYTSM_MODULE=_cuda)
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>
                                     $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -ftz=true>)
# Hidden symbols keep this copy of the runtime apart from torch's.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden
                                       CUDA_RUNTIME_LIBRARY Static)
