// The fused GRU-D cell over whole sequences, on the CPU.
#pragma once

#include "../grud.h"

namespace pytsm::grud {

// A row for each real step, series after series, that holds the gates r, z and n and then the
// hidden decay, all before their activations and each padded to whole vectors. The sparse kernel
// computes the variables' share of them itself, and runs the cell below without any variable.
struct Projections {
  float* data = nullptr;
  int64_t stride = 0;
  const int64_t* firsts = nullptr;  // [B] each series' first row

  float* at(int64_t row, int64_t step) const { return data + (firsts[row] + step) * stride; }
};

int64_t saved_width(int64_t variables, int64_t size);

// False if a real step has an infinite value or a bad time; the results are then meaningless.
// `added`, if given, is added to the gates.
template <class Time>
bool forward(const Inputs& inputs, const Clock<Time>& clock, const Forward& buffers, int threads,
             const Projections& added = {});

// `grad_added`, if given, receives the gradient of forward's `added`.
void backward(const Inputs& inputs, const Backward& buffers, int threads,
              const Projections& grad_added = {});

}  // namespace pytsm::grud
