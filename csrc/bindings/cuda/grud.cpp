#include "bindings/grud.h"

#include "bindings/cuda/memory.h"
#include "bindings/registry.h"
#include "cuda/grud.h"

namespace pytsm {
namespace {

// The kernels index within a tile, and count rows and a row's steps, in 32 bits.
grud::Inputs inputs(const Buffers& buffers, int64_t b, int64_t t, int64_t d, int64_t h,
                    bool forward_fill) {
  if (b > 1 << 30 || t > 1 << 30 || d > 1 << 20 || h > 1 << 20) {
    throw py::value_error(
        "on CUDA, GRU-D takes up to 2^30 rows or steps and 2^20 variables or units");
  }
  return grud::inputs(buffers, b, t, d, h, forward_fill);
}

// `allocate(bytes)` gives a uint8 tensor. It joins the caller's buffers, which keep it alive.
void* workspace(const py::dict& named, const py::function& allocate, int64_t bytes) {
  named["workspace"] = allocate(bytes);
  return Buffers(named, kKernelMemory).required<uint8_t>("workspace", bytes);
}

void grud_forward(const py::dict& named, int device, uintptr_t stream, const py::function& allocate,
                  int64_t b, int64_t t, int64_t d, int64_t h, bool forward_fill,
                  bool integer_clock) {
  const Buffers buffers(named, kKernelMemory);
  const grud::Inputs in = inputs(buffers, b, t, d, h, forward_fill);
  const grud::Forward out = grud::forward_buffers(buffers, in, cuda::grud_saved_width(d, h));
  if (!out.saved && b * t > 0) throw py::value_error("buffer 'saved' is missing");
  void* const memory = workspace(named, allocate, cuda::grud_workspace_bytes(in, false));
  const auto run = [&](const auto& clock) {
    const py::gil_scoped_release released;
    cuda::grud_forward(in, clock, out, memory, {device, stream});
  };
  integer_clock ? run(grud::clock<int64_t>(buffers, in)) : run(grud::clock<double>(buffers, in));
}

void grud_backward(const py::dict& named, int device, uintptr_t stream,
                   const py::function& allocate, int64_t b, int64_t t, int64_t d, int64_t h,
                   bool forward_fill) {
  const Buffers buffers(named, kKernelMemory);
  const grud::Inputs in = inputs(buffers, b, t, d, h, forward_fill);
  const grud::Backward io = grud::backward_buffers(buffers, in, cuda::grud_saved_width(d, h));
  void* const memory = workspace(named, allocate, cuda::grud_workspace_bytes(in, true));
  const py::gil_scoped_release released;
  cuda::grud_backward(in, io, memory, {device, stream});
}

const Bindings grud_bindings([](py::module_& module) {
  module.def("grud_saved_width", cuda::grud_saved_width);
  module.def("grud_forward", grud_forward);
  module.def("grud_backward", grud_backward);
});

}  // namespace
}  // namespace pytsm
