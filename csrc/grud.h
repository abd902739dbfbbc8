// What the CPU and CUDA kernels of GRU-D both take. pytsm/ops/grud_reference.py defines what they
// compute and what each absent input means. All buffers are contiguous and belong to the caller.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

namespace pytsm::grud {

// The trained parameters, or their gradients. Gates are stacked r, z, n.
template <class Float>
struct Parameters {
  Float* weight_ih;       // [3H,D]
  Float* weight_hh;       // [3H,H]
  Float* bias;            // [3H]
  Float* weight_mh;       // [3H,D] or null
  Float* weight_dh;       // [3H,D] or null
  Float* decay_x_weight;  // [D] or null, with its bias
  Float* decay_x_bias;    // [D]
  Float* decay_h_weight;  // [H,D] or null, with its bias
  Float* decay_h_bias;    // [H]
};

struct Inputs {
  int64_t batch, steps, variables, size;  // B, T, D, H
  bool forward_fill;
  const float* x;          // [B,T,D]
  const int64_t* lengths;  // [B] or null; on the CPU, each between 0 and T
  const float* keep;       // [B,features()+H] or null
  const float* hidden;     // [B,H] or null
  const float* last;       // [B,D] or null
  const float* mean;       // [D] or null
  Parameters<const float> parameters;
  bool bfloat16;  // the products may round their factors to bfloat16

  constexpr int64_t length(int64_t row) const { return lengths ? lengths[row] : steps; }
  constexpr int64_t real_steps() const {
    if (!lengths) return batch * steps;
    int64_t total = 0;
    for (int64_t row = 0; row < batch; ++row) total += lengths[row];
    return total;
  }
  // How many inputs the gates see: the filled values, then the mask and the gaps if they are used.
  constexpr int64_t features() const {
    return variables * (1 + !!parameters.weight_mh + !!parameters.weight_dh);
  }
};

// Time is double or int64_t.
template <class Time>
struct Clock {
  const Time* times;  // [B,T] or null
  const Time* time;   // [B] or null
  Time* new_time;     // [B]
};

struct Forward {
  const float* gap;   // [B,D] or null
  float* output;      // [B,T,H] or null; backward needs it
  float* saved;       // [B*T,saved_width] or null; only the real steps' rows are touched
  float* new_hidden;  // [B,H]
  float* new_last;    // [B,D]
  float* new_gap;     // [B,D]
};

struct Backward {
  const float* output;           // as forward left it
  const float* saved;            // as forward left it, on the same backend
  const float* grad_output;      // [B,T,H] or null
  const float* grad_new_hidden;  // [B,H] or null
  const float* grad_new_last;    // [B,D] or null
  float* grad_x;                 // [B,T,D] or null
  float* grad_hidden;            // [B,H] or null
  float* grad_last;              // [B,D] or null
  Parameters<float> gradients;   // null where the parameter is
};

// The time of a row that has had no step yet.
template <class Time>
constexpr Time no_time() {
  using Limits = std::numeric_limits<Time>;
  return std::is_integral_v<Time> ? Limits::min() : Limits::quiet_NaN();
}

template <class Time>
constexpr bool is_fresh(Time time) {
  return time != time || time == no_time<Time>();
}

// Moves `time` to a row's next step, which without `next` is 1 later. Returns the time that passed:
// negative or not finite if bad.
template <class Time>
constexpr float advance(Time& time, const Time* next) {
  const bool fresh = is_fresh(time);
  const Time now = next ? *next : fresh ? 0 : time + 1, before = fresh ? now : time;
  time = now;
  if constexpr (std::is_integral_v<Time>) {
    return now < before ? -1 : Time(uint64_t(now) - uint64_t(before));  // an overflow is negative
  } else {
    return now - before;
  }
}

}  // namespace pytsm::grud
