// What GRU-D's kernels share: the layout of a step, the cell's arithmetic, and the stages of a
// pass.
//
// The real steps of all rows stand end to end in `saved` and in `deltas`, so no stage works on
// padding. grud.cu runs the stages in order.
#pragma once

#include "cuda/grud.h"
#include "cuda/launch.cuh"

namespace pytsm::cuda {

// The columns of one step. `saved` and `deltas` both begin with r, z, n and the decay, H each.
struct Layout {
  Layout(int variables, int size, int feature_count)
      : decay(3 * size),
        fed(4 * size),
        reset_fed(5 * size),
        features(6 * size),
        one(features + feature_count),
        delta(one + 1),
        last(delta + variables),
        saved_width(grud_saved_width(variables, size)),
        decay_x_weight(4 * size),
        decay_x_bias(decay_x_weight + variables),
        deltas_width(divide_up(decay_x_bias + variables, 8) * 8) {}

  int decay;  // before its relu

  // Only in `saved`, whose gates hold the inputs' share until the recurrence replaces it.
  int fed;        // hd after dropout
  int reset_fed;  // r * fed
  int features;   // u, m and delta as far as used, after dropout
  int one;        // a bias is the weight of this input
  int delta, last, saved_width;

  // Only in `deltas`, which holds gradients with respect to the arguments of the activations.
  int decay_x_weight;  // this step's share of that gradient; before that, the gradient of u
  int decay_x_bias;
  int deltas_width;
};

struct Pass {
  grud::Inputs in;
  Layout at;
  int variables, size;      // D, H
  int64_t* starts;          // [B+1] where each row's steps begin
  int* longest;             // the greatest length
  unsigned* rows_taken;     // hands rows to persistent blocks
  float* poison;            // [B] NaN for a bad row, else 0
  const float* transposed;  // [3,H,H] weight_hh with each gate transposed
  float* deltas;            // [B*T,deltas_width]; backward only
  float* carry;             // [B,H]; backward only

  __device__ int length(int64_t row) const { return starts[row + 1] - starts[row]; }
  __device__ float keep(int64_t row, int column) const {
    return in.keep ? in.keep[row * (in.features() + size) + column] : 1;
  }
  __device__ float keep_hidden(int64_t row, int unit) const {
    return keep(row, in.features() + unit);
  }
  __device__ float first_hidden(int64_t row, int unit) const {
    return in.hidden ? in.hidden[row * size + unit] : 0;
  }
};

// Both are within 1e-6 of the true value.
__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ __forceinline__ float fast_tanh(float x) { return 2 * sigmoid(2 * x) - 1; }

// exp(-relu(x)), keeping NaN.
__device__ __forceinline__ float decay(float x) { return __expf(x < 0 ? 0 : -x); }

// One unit's place in `saved`, or in `deltas`.
template <class Float>
struct Unit {
  Float* first;  // its r
  int size;

  __device__ Float& reset() const { return first[0]; }
  __device__ Float& update() const { return first[size]; }
  __device__ Float& candidate() const { return first[2 * size]; }
  __device__ Float& decay() const { return first[3 * size]; }
  __device__ Float& fed() const { return first[4 * size]; }
  __device__ Float& reset_fed() const { return first[5 * size]; }
};

// What forward saved of one unit at one step.
struct SavedUnit {
  float r, z, n, decay_argument, previous;

  __device__ static SavedUnit load(const Pass& p, Unit<const float> saved, float previous) {
    const float argument = p.in.parameters.decay_h_weight ? saved.decay() : 0;
    return {saved.reset(), saved.update(), saved.candidate(), argument, previous};
  }
};

// The same unit's derivatives. `g` is the gradient of the step's new state.
//
// All slopes are taken at once, which frees the registers of the SavedUnit. The next step's can
// then be loaded straight into them. Otherwise a move between registers would wait for the loads.
class Derivatives {
 public:
  // `keep` is the unit's dropout factor.
  __device__ Derivatives(const SavedUnit& s, float keep) {
    by_previous_ = decay(s.decay_argument);
    const float decayed = by_previous_ * s.previous;
    by_candidate_ = s.z * (1 - s.n * s.n);
    by_update_ = (s.n - decayed) * s.z * (1 - s.z);
    by_reset_ = decayed * keep * s.r * (1 - s.r);
    by_decay_ = s.decay_argument > 0 ? -decayed : 0;
    kept_ = 1 - s.z;
    through_reset_ = s.r * keep;
  }
  __device__ float of_candidate(float g) const { return g * by_candidate_; }
  __device__ float of_update(float g) const { return g * by_update_; }
  __device__ float of_reset(float of_reset_fed) const { return of_reset_fed * by_reset_; }
  // What is left out is `keep` times the gradient that reaches `fed` through r and z.
  __device__ float of_decayed_in_part(float g, float of_reset_fed) const {
    return g * kept_ + of_reset_fed * through_reset_;
  }
  __device__ float of_decay(float of_decayed) const { return of_decayed * by_decay_; }
  __device__ float of_previous(float of_decayed) const { return of_decayed * by_previous_; }

 private:
  float by_candidate_, by_update_, by_reset_, by_decay_, by_previous_, kept_, through_reset_;
};

// A block's threads fill the output past a row's length.
__device__ __forceinline__ void pad_output(const Pass& p, float* output, int64_t row) {
  if (!output) return;
  const float padding = p.poison[row];
  const int64_t stop = (row + 1) * p.in.steps * p.size;
#pragma unroll 1
  for (int64_t i = (row * p.in.steps + p.length(row)) * p.size + threadIdx.x; i < stop;
       i += blockDim.x) {
    output[i] = padding;
  }
}

// grud_observe.cu: from observations to features, and back.
template <class Time>
void observe(const Pass& pass, const grud::Clock<Time>& clock, const grud::Forward& out,
             Queue queue);
void observe(const Pass& pass, const grud::Backward& io, Queue queue);

// The recurrence. grud_narrow.cu keeps all weights in one block's registers; grud_wide.cu spreads
// them over the shared memory of many.
constexpr int kMostNarrowUnits = 128;
void recur_narrow(const Pass& pass, const grud::Forward& out, Queue queue);
void recur_narrow(const Pass& pass, const grud::Backward& io, Queue queue);
void recur_wide(const Pass& pass, const grud::Forward& out, Queue queue);
void recur_wide(const Pass& pass, const grud::Backward& io, Queue queue);

}  // namespace pytsm::cuda
