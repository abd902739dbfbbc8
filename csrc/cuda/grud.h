// The fused GRU-D cell over whole sequences, on the GPU: four launches forward and at most six
// backward, whatever the length. No sum is atomic, so results repeat exactly.
#pragma once

#include "../grud.h"
#include "cuda/queue.h"

namespace pytsm::cuda {

// The floats that `saved` has for each step. Forward needs it even when no backward follows.
int64_t grud_saved_width(int64_t variables, int64_t size);

// The size of a pass's workspace, which must be aligned to 8 bytes and may hold anything.
int64_t grud_workspace_bytes(const grud::Inputs& inputs, bool backward);

// A row with an infinite value, a bad time or a bad length gives NaN.
template <class Time>
void grud_forward(const grud::Inputs& inputs, const grud::Clock<Time>& clock,
                  const grud::Forward& buffers, void* workspace, Queue queue);

void grud_backward(const grud::Inputs& inputs, const grud::Backward& buffers, void* workspace,
                   Queue queue);

}  // namespace pytsm::cuda
