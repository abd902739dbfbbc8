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
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wno-psabi>")

# The bindings are compiled once, for the portable baseline.
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/cpu/*.cpp)
add_library(cpu_bindings OBJECT ${binding_sources})
target_link_libraries(cpu_bindings PRIVATE pybind11::module)
target_compile_options(cpu_bindings PRIVATE -O1)
# As one unit, they share the time that pybind11's headers take.
set_target_properties(cpu_bindings PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

set(kernel_flags -ffp-contract=fast -fno-math-errno)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # On Arm, GCC would move loads up before it assigns registers, and then spill a product's sums.
  list(APPEND kernel_flags -fno-schedule-insns)
  # An OpenMP pragma would be ignored, and its loop run on one thread. Use csrc/cpu/threads.h.
  list(APPEND kernel_flags -Werror=unknown-pragmas)
endif()

function(add_kernels name sources)
  add_library(${name} OBJECT ${sources})
  target_compile_options(${name} PRIVATE ${kernel_flags} ${ARGN})
endfunction()

# Each instruction set gets a module of its own. The linker therefore never has the chance to merge
# an inline function's AVX-512 copy into code that an older CPU runs.
function(add_cpu_module name)
  pybind11_add_module(${name} NO_EXTRAS $<TARGET_OBJECTS:cpu_bindings>)
  target_link_libraries(${name} PRIVATE ${ARGN})
  # Torch has loaded its OpenMP runtime by the time that a module loads (see csrc/cpu/threads.h).
  # On Linux it goes by this name. On macOS a module looks its symbols up in the running process.
  if(NOT APPLE)
    target_link_libraries(${name} PRIVATE gomp)
  endif()
endfunction()

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(baseline "${kernel_sources}" -msse4.2 -mpopcnt)
  add_cpu_module(_cpu_baseline baseline)

  set(avx2_flags -mavx2 -mfma -mbmi -mbmi2 -mpopcnt)
  add_kernels(avx2 "${kernel_sources}" ${avx2_flags})
  add_cpu_module(_cpu_avx2 avx2)

  # Only Hamming search wants vector popcount, which Skylake and Cascade Lake lack, so their
  # module shares all the other objects. bfloat16 instructions come only from intrinsics, which
  # matmul.cpp guards at run time.
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16
                   -mprefer-vector-width=512)
  file(GLOB hamming_sources CONFIGURE_DEPENDS csrc/cpu/hamming*.cpp)
  list(REMOVE_ITEM kernel_sources ${hamming_sources})
  add_kernels(avx512 "${kernel_sources}" ${avx512_flags})
  add_kernels(avx512_hamming "${hamming_sources}" ${avx512_flags} -mavx512vpopcntdq)
  add_kernels(skylake_hamming "${hamming_sources}" ${avx512_flags})
  add_cpu_module(_cpu_avx512 avx512 avx512_hamming)
  add_cpu_module(_cpu_skylake avx512 skylake_hamming)
else()
  add_kernels(baseline "${kernel_sources}")
  add_cpu_module(_cpu_baseline baseline)
endif()

include(csrc/cuda/CMakeLists.txt OPTIONAL)
