#include "cpu/linear.h"

#include "bindings/buffers.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

void check_sizes(int64_t rows, int64_t inputs, int64_t outputs, int threads) {
  if (rows < 0 || inputs < 1 || outputs < 1 || threads < 1) {
    throw py::value_error("a dense layer needs an input, an output and a thread");
  }
}

void forward(const py::dict& named, int64_t rows, int64_t inputs, int64_t outputs, int threads) {
  check_sizes(rows, inputs, outputs, threads);
  const Buffers buffers(named);
  const Linear layer{.rows = rows,
                     .depth = inputs,
                     .columns = outputs,
                     .transposed = true,
                     .x = buffers.required<const float>("x", rows * inputs),
                     .weight = buffers.required<const float>("weight", outputs * inputs),
                     .bias = buffers.optional<const float>("bias", outputs),
                     .out = buffers.required<float>("out", rows * outputs)};
  const py::gil_scoped_release release;
  linear(layer, threads);
}

// Each gradient is optional, but the bias's comes only with the weight's.
void backward(const py::dict& named, int64_t rows, int64_t inputs, int64_t outputs, int threads) {
  check_sizes(rows, inputs, outputs, threads);
  const Buffers buffers(named);
  const float* grad_out = buffers.required<const float>("grad_out", rows * outputs);
  const Linear to_input{.rows = rows,
                        .depth = outputs,
                        .columns = inputs,
                        .transposed = false,
                        .x = grad_out,
                        .weight = buffers.required<const float>("weight", outputs * inputs),
                        .bias = nullptr,
                        .out = buffers.optional<float>("grad_x", rows * inputs)};
  const LinearGradients to_weights{
      .rows = rows,
      .inputs = inputs,
      .outputs = outputs,
      .x = buffers.required<const float>("x", rows * inputs),
      .grad_out = grad_out,
      .grad_weight = buffers.optional<float>("grad_weight", outputs * inputs),
      .grad_bias = buffers.optional<float>("grad_bias", outputs)};
  const py::gil_scoped_release release;
  if (to_input.out) linear(to_input, threads);
  if (to_weights.grad_weight) linear_gradients(to_weights, threads);
}

const Bindings linear_bindings([](py::module_& module) {
  module.def("linear_forward", forward);
  module.def("linear_backward", backward);
});

}  // namespace
}  // namespace pytsm
