// Ragged self-attention with an online softmax. pytsm/ops/attention.py gives the formula.
#pragma once

#include <cstdint>

#include "cpu/stop.h"

namespace pytsm {

// All buffers are contiguous and the caller's. N rows, B sequences, H heads of width D.
struct Attention {
  int64_t rows, sequences, heads, dim;
  bool causal;
  const float* qkv;        // [N,3,H,D]
  const int64_t* offsets;  // [B+1], rising from 0 to N
  const float* times;      // [N], or null for no time bias
  const float* decay;      // [H], with `times`
  float* out;              // [N,H,D]  written by forward, read by backward
  float* log_total;        // [H,N]    likewise: the log of each softmax's denominator
};

struct AttentionGradients {
  const float* out;  // [N,H,D]
  float* qkv;        // [N,3,H,D]
  float* decay;      // [H,N], each query's part; with `times`
};

// About how many multiply-adds the scores take.
double attention_work(const Attention& attention);

void attention_forward(const Attention& attention, int threads, const StopFlag& stop);
void attention_backward(const Attention& attention, const AttentionGradients& grad, int threads,
                        const StopFlag& stop);

}  // namespace pytsm
