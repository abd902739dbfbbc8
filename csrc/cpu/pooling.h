// HiTANet's pooling on a ragged batch. pytsm/ops/pooling.py gives the formula.
#pragma once

#include <cstdint>

namespace pytsm {

// All buffers are contiguous and the caller's. N rows, B sequences, width E, key size S, F
// features.
struct Pooling {
  int64_t sequences, rows, width, key_size, features;
  const float* hidden;        // [N,E]
  const int64_t* offsets;     // [B+1], rising from 0 to N
  const float* ages;          // [N]
  const float* query;         // [B,S]
  const float* gate;          // [B,2]
  const float* local_weight;  // [E]
  const float* time_weight;   // [F]
  const float* time_bias;     // [F]
  const float* key_weight;    // [S,F]
  const float* key_bias;      // [S]
  float* weights;             // [N,3] local, global, fused: written by forward, read by backward

  int64_t parameter_count() const { return width + 2 * features + key_size * (features + 1); }
};

struct PoolingGradients {
  const float* pooled;   // [B,E]
  const float* weights;  // [N,3]
  float* hidden;         // [N,E]
  float* query;          // [B,S]
  float* gate;           // [B,2]
  float* parameters;     // [parameter_count()]: the five parameters', in the order above
};

void pooling_forward(const Pooling& pooling, float* pooled, int threads);  // pooled: [B,E]
void pooling_backward(const Pooling& pooling, const PoolingGradients& grad, int threads);

}  // namespace pytsm
