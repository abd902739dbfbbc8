// CAMELOT's least-squares attention. Each cell, one step of one series, is a ridge regression of
// its state on one basis vector per variable:
//
//   R[f] = tanh(weight[f] x[f] + bias[f]), or zero where x[f] is NaN
//   coefficients = argmin_a |state - R' a|^2 + penalty |a|^2;   fitted = R' coefficients
//
// R exists only for the few cells in flight; the backward pass rebuilds it.
#pragma once

#include <algorithm>
#include <cstdint>

namespace pytsm::least_squares {

// The caller owns every buffer; all are contiguous.
struct Problem {
  int64_t cells, variables, width;
  float penalty;
  const float* states;  // [cells, width]
  const float* x;       // [cells, variables]
  const float* weight;  // [variables, width]
  const float* bias;    // [variables, width]

  // The normal equations are solved on the shorter side of R.
  int64_t order() const { return std::min(variables, width); }
  int64_t factor_size() const { return order() * (order() + 1) / 2; }
};

struct Solution {
  float* fitted;        // [cells, width]
  float* coefficients;  // [cells, variables]
  float* factors;       // cells * factor_size(), in an order of their own; null without backward
};

struct Gradients {
  const float* factors;       // from `forward`
  const float* fitted;        // [cells, width]
  const float* coefficients;  // [cells, variables]
  float* states;              // [cells, width]
  float* x;                   // [cells, variables]
  float* weight;              // [variables, width]
  float* bias;                // [variables, width]
};

void forward(const Problem& problem, const Solution& solution, int threads);
void backward(const Problem& problem, const Gradients& gradients, int threads);

}  // namespace pytsm::least_squares
