#include "cpu/least_squares.h"

#include "bindings/buffers.h"
#include "bindings/registry.h"

namespace pytsm::least_squares {
namespace {

Problem read_problem(const Buffers& buffers, int64_t cells, int64_t variables, int64_t width,
                     float penalty) {
  if (variables < 1 || width < 1) throw py::value_error("variables and width must be positive");
  return {.cells = cells,
          .variables = variables,
          .width = width,
          .penalty = penalty,
          .states = buffers.required<const float>("states", cells * width),
          .x = buffers.required<const float>("x", cells * variables),
          .weight = buffers.required<const float>("weight", variables * width),
          .bias = buffers.required<const float>("bias", variables * width)};
}

void run_forward(const py::dict& named, int64_t cells, int64_t variables, int64_t width,
                 float penalty, int threads) {
  const Buffers buffers(named);
  const Problem problem = read_problem(buffers, cells, variables, width, penalty);
  const Solution solution{
      .fitted = buffers.required<float>("fitted", cells * width),
      .coefficients = buffers.required<float>("coefficients", cells * variables),
      .factors = buffers.optional<float>("factors", cells * problem.factor_size())};
  const py::gil_scoped_release release;
  forward(problem, solution, threads);
}

void run_backward(const py::dict& named, int64_t cells, int64_t variables, int64_t width,
                  float penalty, int threads) {
  const Buffers buffers(named);
  const Problem problem = read_problem(buffers, cells, variables, width, penalty);
  const Gradients gradients{
      .factors = buffers.required<const float>("factors", cells * problem.factor_size()),
      .fitted = buffers.required<const float>("grad_fitted", cells * width),
      .coefficients = buffers.required<const float>("grad_coefficients", cells * variables),
      .states = buffers.required<float>("grad_states", cells * width),
      .x = buffers.required<float>("grad_x", cells * variables),
      .weight = buffers.required<float>("grad_weight", variables * width),
      .bias = buffers.required<float>("grad_bias", variables * width)};
  const py::gil_scoped_release release;
  backward(problem, gradients, threads);
}

const Bindings least_squares_bindings([](py::module_& module) {
  module.def("least_squares_forward", run_forward);
  module.def("least_squares_backward", run_backward);
});

}  // namespace
}  // namespace pytsm::least_squares
