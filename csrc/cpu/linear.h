// A dense layer and its gradients on several threads. All matrices are row-major and contiguous.
#pragma once

#include <cstdint>

namespace pytsm {

// out [rows, columns] = x [rows, depth] * weight + bias. The weight is [columns, depth] if
// `transposed` (the layer itself) and [depth, columns] if not (its input's gradient).
struct Linear {
  int64_t rows, depth, columns;
  bool transposed;
  const float* x;
  const float* weight;
  const float* bias;  // [columns], or null
  float* out;
};

// grad_weight [outputs, inputs] = transpose of grad_out [rows, outputs] * x [rows, inputs].
struct LinearGradients {
  int64_t rows, inputs, outputs;
  const float* x;
  const float* grad_out;
  float* grad_weight;
  float* grad_bias;  // [outputs], or null
};

void linear(const Linear& linear, int threads);
void linear_gradients(const LinearGradients& gradients, int threads);

}  // namespace pytsm
