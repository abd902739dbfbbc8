// HiTANet's pooling at every step. pytsm/ops/running_pooling.py gives the formula.
#pragma once

#include <cstdint>

namespace pytsm {

// All buffers are contiguous and the caller's. N rows, B sequences, width E.
struct RunningPooling {
  int64_t sequences, rows, width;
  const float* hidden;     // [N,E]
  const int64_t* offsets;  // [B+1], rising from 0 to N
  const float* scores;     // [N]
  const float* fades;      // [N]
  const float* shares;     // [N]
  float* rates;            // [N,2] local, global: written by forward, read by backward
};

struct RunningPoolingGradients {
  const float* pooled;             // [N,E]
  float* hidden;                   // [N,E]
  float *scores, *fades, *shares;  // [N]
};

void running_pooling_forward(const RunningPooling& pooling, float* pooled, int threads);  // [N,E]
void running_pooling_backward(const RunningPooling& pooling, const RunningPoolingGradients& grad,
                              int threads);

}  // namespace pytsm
