cmake_minimum_required(VERSION 3.24)
project(pytsm LANGUAGES CXX)

set(PYTSM_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO (where nvcc is found)")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)  # tests/sanitize.py repeats them

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED)
include_directories(csrc)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall> $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>)

# The bindings are compiled once, for the portable baseline.
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/cpu/*.cpp)
add_library(cpu_bindings OBJECT ${binding_sources})
target_link_libraries(cpu_bindings PUBLIC pybind11::module OpenMP::OpenMP_CXX)
target_compile_options(cpu_bindings PRIVATE -O1)

# Each instruction set gets a module of its own. The linker therefore never has the chance to merge
# an inline function's AVX-512 copy into code that an older CPU runs.
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
function(add_cpu_module instruction_set)
  set(module _cpu_${instruction_set})
  pybind11_add_module(${module} NO_EXTRAS csrc/bindings/module.cpp ${kernel_sources})
  target_compile_definitions(${module} PRIVATE PYTSM_MODULE=${module})
  target_compile_options(${module} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(${module} PRIVATE cpu_bindings)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mbmi -mbmi2 -mpopcnt)
  add_cpu_module(baseline -msse4.2 -mpopcnt)
  add_cpu_module(avx2 ${avx2_flags})
  # bfloat16 instructions come only from intrinsics, which matmul.cpp guards at run time.
  add_cpu_module(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                 -mavx512vpopcntdq -mavx512bitalg -mavx512bf16 -mprefer-vector-width=512)
else()
  add_cpu_module(baseline)
endif()

include(csrc/cuda/CMakeLists.txt OPTIONAL)
