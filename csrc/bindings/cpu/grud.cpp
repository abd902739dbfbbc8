#include "cpu/grud.h"

#include "bindings/grud.h"
#include "bindings/registry.h"
#include "cpu/grud_sparse.h"

namespace pytsm::grud {
namespace {

bool lengths_fit(const Inputs& in) {
  for (int64_t row = 0; row < in.batch; ++row) {
    if (in.length(row) < 0 || in.length(row) > in.steps) return false;
  }
  return true;
}

// Calls run(the clock that the buffers hold).
template <class Run>
bool on_clock(const Buffers& buffers, const Inputs& in, bool integer_clock, Run run) {
  return integer_clock ? run(clock<int64_t>(buffers, in)) : run(clock<double>(buffers, in));
}

bool grud_forward(const py::dict& named, int64_t b, int64_t t, int64_t d, int64_t h,
                  bool forward_fill, bool bfloat16, int threads, bool integer_clock) {
  const Buffers buffers(named);
  Inputs in = inputs(buffers, b, t, d, h, forward_fill);
  in.bfloat16 = bfloat16;
  const Forward out = forward_buffers(buffers, in, saved_width(d, h));
  if (!lengths_fit(in)) return false;
  return on_clock(buffers, in, integer_clock, [&](const auto& times) {
    const py::gil_scoped_release release;
    return forward(in, times, out, std::max(threads, 1));
  });
}

void grud_backward(const py::dict& named, int64_t b, int64_t t, int64_t d, int64_t h,
                   bool forward_fill, bool bfloat16, int threads) {
  const Buffers buffers(named);
  Inputs in = inputs(buffers, b, t, d, h, forward_fill);
  in.bfloat16 = bfloat16;
  const Backward io = backward_buffers(buffers, in, saved_width(d, h));
  if (!lengths_fit(in)) throw py::value_error("lengths changed between forward and backward");
  const py::gil_scoped_release release;
  backward(in, io, std::max(threads, 1));
}

Measurements measurements(const Buffers& buffers, const Inputs& in, int64_t count, int64_t steps) {
  if (in.parameters.weight_dh) throw py::value_error("the sparse kernel takes no weight_dh");
  return {
      .count = count,
      .steps = steps,
      .values = buffers.required<const float>("values", count),
      .columns = buffers.required<const int64_t>("columns", count),
      .offsets = buffers.required<const int64_t>("offsets", steps + 1),
  };
}

bool grud_sparse_forward(const py::dict& named, int64_t count, int64_t steps, int64_t b, int64_t t,
                         int64_t d, int64_t h, bool forward_fill, bool bfloat16, int threads,
                         bool integer_clock) {
  const Buffers buffers(named);
  Inputs in = inputs_without_x(buffers, b, t, d, h, forward_fill);
  in.bfloat16 = bfloat16;
  const Forward out = forward_buffers(buffers, in, saved_width(0, h));
  if (!lengths_fit(in)) return false;
  const Measurements measured = measurements(buffers, in, count, steps);
  float* const passed = buffers.required<float>("passed", steps);
  return on_clock(buffers, in, integer_clock, [&](const auto& times) {
    const py::gil_scoped_release release;
    return is_sound(in, measured) &&
           sparse_forward(in, measured, times, out, passed, std::max(threads, 1));
  });
}

void grud_sparse_backward(const py::dict& named, int64_t count, int64_t steps, int64_t b, int64_t t,
                          int64_t d, int64_t h, bool forward_fill, bool bfloat16, int threads) {
  const Buffers buffers(named);
  Inputs in = inputs_without_x(buffers, b, t, d, h, forward_fill);
  in.bfloat16 = bfloat16;
  Backward io = backward_buffers(buffers, in, saved_width(0, h));
  io.grad_x = buffers.optional<float>("grad_values", count);
  if (!lengths_fit(in)) throw py::value_error("lengths changed between forward and backward");
  const Measurements measured = measurements(buffers, in, count, steps);
  if (!is_sound(in, measured)) throw py::value_error("x changed between forward and backward");
  const float* const gap = buffers.optional<const float>("gap", b * d);
  const float* const passed = buffers.required<const float>("passed", steps);
  const py::gil_scoped_release release;
  sparse_backward(in, measured, gap, passed, io, std::max(threads, 1));
}

const Bindings grud_bindings([](py::module_& module) {
  module.def("grud_saved_width", saved_width);
  module.def("grud_forward", grud_forward);
  module.def("grud_backward", grud_backward);
  module.def("grud_sparse_forward", grud_sparse_forward);
  module.def("grud_sparse_backward", grud_sparse_backward);
});

}  // namespace
}  // namespace pytsm::grud
