// What GRU-D's forward and backward passes have in common: the cell's four linear maps, the layout
// of what is saved, and the step from observations to the gates' inputs.
#pragma once

#include <array>
#include <deque>

#include "cpu/grud.h"
#include "cpu/grud_plan.h"
#include "cpu/matmul.h"
#include "cpu/workspace.h"

namespace pytsm::grud {

using namespace simd;

// A linear map from inputs that stand side by side in a row to one or more gates of H units. In the
// result each gate is padded to whole vectors. A bias is the weight of an input that is always 1.
template <class Float>
struct Map {
  struct Part {
    Float* weights;  // [gates*H, depth], or null
    int64_t depth;
  };
  int64_t gates;
  std::array<Part, 4> parts;

  int64_t depth() const {
    int64_t total = 0;
    for (const Part& part : parts) total += part.weights ? part.depth : 0;
    return total;
  }

  // Calls visit(weights [H, depth], depth, first input, first padded unit) for each part and gate.
  template <class Visit>
  void for_each_block(int64_t size, Visit visit) const {
    int64_t input = 0;
    for (const Part& part : parts) {
      if (!part.weights) continue;
      for (int64_t gate = 0; gate < gates; ++gate) {
        visit(part.weights + gate * size * part.depth, part.depth, input, gate * round_up(size));
      }
      input += part.depth;
    }
  }
};

enum MapName { kInput, kResetUpdate, kCandidate, kDecay, kMaps };

template <class Float>
std::array<Map<Float>, kMaps> maps(const Inputs& inputs, const Parameters<Float>& p) {
  const int64_t d = inputs.variables, h = inputs.size;
  return {{{3, {{{p.weight_ih, d}, {p.weight_dh, d}, {p.bias, 1}, {p.weight_mh, d}}}},
           {2, {{{p.weight_hh, h}}}},
           {1, {{{p.weight_hh + 2 * h * h, h}}}},
           {1, {{{p.decay_h_weight, d}, {p.decay_h_bias, 1}}}}}};
}

// Offsets in one step's row of `saved`. The gates r, z and n come first.
struct SavedLayout {
  SavedLayout(int64_t variables, int64_t size)
      : decay(3 * round_up(size)),
        last(decay + round_up(size)),
        delta(last + round_up(variables)),
        width(Rows::stride_for(4 * round_up(size, 16) + round_up(variables, 16) + variables + 2)),
        shares(width - 1) {}
  const int64_t decay;  // gh; -1 where the relu is off, so that backward can tell
  const int64_t last;   // the last observed values, this step's included
  const int64_t delta;  // followed by a 1, for the bias of kDecay
  const int64_t width;  // the same on every instruction set, since exported programs record it
  const int64_t
      shares;  // in the first row: how many shares forward made, which fixes the rows' order
};

// to[0, count) = from[0, count), then zeros to a whole vector. Null stands for all `otherwise`.
inline void load_row(float* to, const float* from, int64_t count, float otherwise = 0) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(to + i, from ? load_first(from + i, count - i) : splat(otherwise));
  }
}

// to[0, count) += factor * from[0, count)
template <class To, class From>
void add_scaled(To* __restrict to, To factor, const From* __restrict from, int64_t count) {
  for (int64_t j = 0; j < count; ++j) to[j] += factor * from[j];
}

inline const float* row_of(const float* matrix, int64_t row, int64_t width) {
  return matrix ? matrix + row * width : nullptr;
}

// Rows of the tensors that the caller laid out by batch are too many streams for the hardware.
inline void prefetch_row(const float* row, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(row + i);
  asm volatile("");  // GCC deletes a loop or a function that does nothing but prefetch
}

// gx, from decay_x_weight * delta + decay_x_bias.
inline Floats input_decay(Floats argument) { return exp(-max(Floats{}, argument)); }

// Threads that share out pieces of work. All of them make the same calls.
class Team {
 public:
  Team(int thread = 0, int threads = 1) : thread_(thread), threads_(threads) {}

  // Whether the next piece of work is this thread's.
  bool take_turn() { return turn_++ % threads_ == thread_; }

  void wait() const { barrier(threads_); }

  // Turns packed weights into pairs, in place.
  void pair(Panels panels, int64_t columns) {
    for (int64_t column = 0; column < columns; column += kPanel) {
      if (!take_turn()) continue;
      float* const panel = panels.at(0, column);
      pair_rows(panel, kPanel, {panel, kPanel}, panels.depth,
                std::min<int64_t>(kPanel, columns - column));
    }
    wait();
  }

 private:
  const int thread_, threads_;
  int turn_ = 0;
};

// Whether the weights are too many for a core's own cache.
inline bool has_large_weights(const Inputs& in) {
  return 3 * in.size * (in.features() + in.size) > 200'000;
}

// A pass for each share of the plan, with the packed weights that it reads.
template <class Weights, class Pass>
class Passes {
 public:
  template <class... Buffers>
  Passes(const Inputs& in, const Plan& plan, const Buffers&... buffers)
      : plan_(plan), shared_(has_large_weights(in)) {
    passes_.reserve(plan.shares());
    for (int share = 0; share < plan.shares(); ++share) {
      if (share > 0) gaps_.add(saved_width(in.variables, in.size));
      if (share == 0 || !shared_) weights_.emplace_back(in, plan);
      passes_.emplace_back(in, plan, weights_.back(), buffers...);
    }
  }

  const std::vector<Pass>& all() const { return passes_; }

  void run() {
    if (shared_) {
      plan_.on_all_threads(
          [&](int thread, int threads) { weights_[0].pack(plan_.precision(), {thread, threads}); });
    }
    plan_.for_each_share([&](int share) {
      if (!shared_) weights_[share].pack(plan_.precision(), Team());
      passes_[share].run(share);
    });
  }

 private:
  const Plan& plan_;
  const bool shared_;  // small weights are packed faster than fetched from another core's cache
  PrefetchGaps gaps_;
  std::deque<Weights> weights_;
  std::vector<Pass> passes_;
};

// One thread's buffers that both passes fill in the same way.
class alignas(1024) Cell {
 protected:
  Cell(const Inputs& inputs, const Plan& plan)
      : in_(inputs),
        plan_(plan),
        variables_(inputs.variables),
        size_(inputs.size),
        padded_(round_up(inputs.size)),
        slab_rows_(std::min(kSlabRows, inputs.batch)),
        chunk_rows_(std::min(kChunkRows, plan.real_steps())),
        layout_(variables_, size_),
        per_variable_(3, variables_),
        keep_(slab_rows_, 3 * round_up(variables_) + padded_),
        features_(chunk_rows_, inputs.features() + kLanes),
        pairs_(plan.precision() == Precision::kPairs ? chunk_rows_ : 0,
               std::max(inputs.features() + kLanes, 3 * padded_)) {
    load_row(per_variable_[0], inputs.mean, variables_);
    load_row(per_variable_[1], inputs.parameters.decay_x_weight, variables_);
    load_row(per_variable_[2], inputs.parameters.decay_x_bias, variables_);
  }

  // result = or += left * weights, in the plan's precision. The last `sparse` inputs are mostly
  // zero.
  void multiply(Left left, Panels weights, Result result, int64_t rows, int64_t columns, Into into,
                int64_t sparse = 0) const {
    int64_t depth = weights.depth - sparse;
    const Precision precision = plan_.precision();
    if (precision == Precision::kPairs) {
      pair_columns(left.data, left.row_stride, {pairs_[0], pairs_.stride}, rows, depth);
      left = {pairs_[0], pairs_.stride};
      depth = (depth + 1) / 2;
    }
    plan_.for_columns(columns, [&](int64_t first, int64_t count) {
      const Right right = Right(weights).from(0, first);
      matmul(left, right, result.from(0, first), rows, depth, count, into, precision);
      if (!sparse) return;
      matmul_sparse({left.data + depth, left.row_stride}, right.from(depth, 0),
                    result.from(0, first), rows, sparse, count);
    });
  }

  // The mask, with which the features of a chunk end.
  Left mask() const { return {features_[0] + in_.features() + 1 - variables_, features_.stride}; }

  // How many of the features are worth multiplying as sparse: the mask's, or none.
  int64_t sparse_features(int64_t rows) const {
    const bool applies = in_.parameters.weight_mh && plan_.precision() == Precision::kFloats;
    return applies && is_sparse(mask(), rows, variables_, 3 * padded_) ? variables_ : 0;
  }

  const float* mean() const { return per_variable_[0]; }
  // Dropout factors of a slab's i-th row: all 1 without dropout.
  float* keep_feature(int64_t i, int path) const { return keep_[i] + path * round_up(variables_); }
  float* keep_hidden(int64_t i) const { return keep_feature(i, 3); }

  void load_keep(int64_t i, int64_t row) {
    const int64_t features = in_.features();
    const float* keep = row_of(in_.keep, row, features + size_);
    for (int path = 0; path * variables_ < features; ++path) {
      load_row(keep_feature(i, path), row_of(keep, path, variables_), variables_, 1);
    }
    load_row(keep_hidden(i), row_of(keep, 1, features), size_, 1);
  }

  Floats decay_x_argument(int64_t d, Floats delta) const {
    return load(per_variable_[1] + d) * delta + load(per_variable_[2] + d);
  }

  // gx of the variables from d on.
  Floats decay_x(int64_t d, Floats delta) const {
    if (!in_.parameters.decay_x_weight) return splat(in_.forward_fill);
    return input_decay(decay_x_argument(d, delta));
  }

  // Writes the inputs of kInput for row n of the chunk, which is the slab's i-th.
  // Paths go one after another: each overwrites the spill of the last one's final vector.
  void write_features(int64_t n, int64_t i, const float* x, const float* saved) {
    const float *const last = saved + layout_.last, *const delta = saved + layout_.delta;
    const int64_t count = variables_;
    float* to = features_[n];
    const auto write_path = [&](int path, auto feature) {
      const float* const keep = keep_feature(i, path);
      for (int64_t d = 0; d < count; d += kLanes) store(to + d, feature(d) * load(keep + d));
      to += count;
    };
    const auto seen = [&](int64_t d) {
      const Floats value = load_first(x + d, count - d);
      return value == value;
    };
    write_path(0, [&](int64_t d) {
      const Floats value = load(last + d), centre = load(mean() + d);
      return seen(d) ? value : centre + decay_x(d, load(delta + d)) * (value - centre);
    });
    const bool masks = in_.parameters.weight_mh;
    if (in_.parameters.weight_dh) write_path(1 + masks, [&](int64_t d) { return load(delta + d); });
    *to++ = 1;
    if (masks) write_path(1, [&](int64_t d) { return seen(d) ? splat(1) : splat(0); });
  }

  const Inputs in_;
  const Plan& plan_;
  const int64_t variables_, size_, padded_, slab_rows_, chunk_rows_;
  const SavedLayout layout_;
  Rows per_variable_;  // mean, decay_x_weight, decay_x_bias
  Rows keep_;          // [slab] the three paths', then the state's
  Rows features_;      // [chunk] u, delta, 1 and m as far as used, after dropout
  Rows pairs_;         // [chunk] a product's left factor in bfloat16
};

}  // namespace pytsm::grud
