// The fused GRU-D cell over whole sequences, on the CPU.
#pragma once

#include "../grud.h"

namespace pytsm::grud {

int64_t saved_width(int64_t variables, int64_t size);

// False if a real step has an infinite value or a bad time; the results are then meaningless.
template <class Time>
bool forward(const Inputs& inputs, const Clock<Time>& clock, const Forward& buffers, int threads);

void backward(const Inputs& inputs, const Backward& buffers, int threads);

}  // namespace pytsm::grud
