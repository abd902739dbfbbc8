#include "cpu/grud_cell.h"

namespace pytsm::grud {
namespace {

// Carries a gradient from `gates` padded gates back to the inputs of weights [gates*H, columns].
class Transposed {
 public:
  Transposed(const float* weights, int64_t gates, int64_t size, int64_t columns)
      : weights_(weights),
        gates_(gates),
        size_(size),
        columns_(columns),
        depth_((gates - 1) * round_up(size) + size),
        storage_(Panels::floats(depth_, columns)),
        panels_{storage_.data(), depth_} {}

  void pack(Team& team) const {
    for (int64_t gate = 0, padded = round_up(size_); gate < gates_; ++gate) {
      if (!team.take_turn()) continue;
      pytsm::pack(weights_ + gate * size_ * columns_, size_, columns_, panels_, gate * padded);
      for (int64_t column = 0; gate + 1 < gates_ && column < columns_; column += kPanel) {
        std::fill_n(panels_.at(gate * padded + size_, column), (padded - size_) * kPanel, 0.f);
      }
    }
  }

  Panels panels() const { return panels_; }
  int64_t columns() const { return columns_; }

 private:
  const float* const weights_;
  const int64_t gates_, size_, columns_;
  const int64_t depth_;  // the last gate needs no padding
  const Scratch storage_;
  const Panels panels_;
};

struct Weights {
  Weights(const Inputs& in, const Plan&)
      : input(in.parameters.weight_ih, 3, in.size, in.variables),
        reset_update(in.parameters.weight_hh, 2, in.size, in.size),
        candidate(in.parameters.weight_hh + 2 * in.size * in.size, 1, in.size, in.size) {}

  void pack(Precision precision, Team team) const {
    const auto all = {&input, &reset_update, &candidate};
    for (const Transposed* map : all) map->pack(team);
    team.wait();
    if (precision == Precision::kFloats) return;
    for (const Transposed* map : all) team.pair(map->panels(), map->columns());
  }

  const Transposed input, reset_update, candidate;
};

class BackwardPass : Cell {
 public:
  BackwardPass(const Inputs& inputs, const Plan& plan, const Weights& weights,
               const Backward& buffers, const Projections& grad_added)
      : Cell(inputs, plan),
        weights_(weights),
        io_(buffers),
        grad_added_(grad_added),
        maps_(maps(inputs, inputs.parameters)),
        grad_hidden_(slab_rows_, size_),
        grad_last_(slab_rows_, variables_),
        decayed_(slab_rows_, size_),
        grad_fed_(slab_rows_, size_),
        fed_(chunk_rows_, 2 * padded_),
        grad_gates_(chunk_rows_, 4 * padded_),
        grad_filled_(chunk_rows_, variables_),
        mask_by_variable_(variables_, chunk_rows_),
        decay_x_sums_(2, variables_) {
    for (const auto& map : maps_) {
      sums_.emplace_back(map.depth(), map.gates * padded_);
    }
  }

  void run(int share) {
    for (int name = 0; name < kMaps; ++name) {
      std::fill(sums_[name][0], sums_[name][maps_[name].depth()], 0.f);
    }
    std::fill(decay_x_sums_[0], decay_x_sums_[2], 0.f);
    plan_.for_each_slab(share, [&](Slab slab, int64_t, int64_t end) { run(slab, end); });
  }

  // A map's gradient, transposed: [depth, padded gates].
  const Rows& sums(int name) const { return sums_[name]; }
  // The gradients of decay_x_weight and decay_x_bias.
  const Rows& decay_x_sums() const { return decay_x_sums_; }

 private:
  void run(Slab slab, int64_t end) {
    const int64_t width = layout_.width;
    for (size_t i = 0; i < slab.size(); ++i) start_row(i, slab[i]);
    for (Chunk chunk{end, in_.length(slab[0])}; chunk.retreat(in_, slab);) {
      const float* const saved = io_.saved + chunk.offset * width;
      // Calls visit(row of the chunk, row of the slab, step of [B*T]), the latest step first.
      const auto for_each_row = [&](auto visit) {
        for (int64_t s = chunk.count - 1; s >= 0; --s) {
          for (int64_t i = 0; i < chunk.running(s); ++i) {
            visit(chunk.first[s] + i, i, slab[i] * in_.steps + chunk.begin + s);
          }
        }
      };
      for (int64_t s = chunk.count - 1; s >= 0; --s) {
        step(slab.first(chunk.running(s)), chunk.begin + s, chunk.first[s],
             saved + chunk.first[s] * width);
      }
      for_each_row([&](int64_t n, int64_t i, int64_t at) {
        write_features(n, i, in_.x + at * variables_, saved + n * width);
      });
      if (io_.grad_x || io_.grad_last || in_.parameters.decay_x_weight) {
        apply(weights_.input, {grad_gates_[0], grad_gates_.stride}, grad_filled_, chunk.rows());
        for_each_row(
            [&](int64_t n, int64_t i, int64_t at) { unfill(n, i, at, saved + n * width); });
      }
      add_to_sums(chunk.rows(), saved);
    }
    for (size_t i = 0; i < slab.size(); ++i) finish_row(i, slab[i]);
  }

  void start_row(int64_t i, int64_t row) {
    load_keep(i, row);
    load_row(grad_hidden_[i], row_of(io_.grad_new_hidden, row, size_), size_);
    load_row(grad_last_[i], row_of(io_.grad_new_last, row, variables_), variables_);
  }

  void finish_row(int64_t i, int64_t row) {
    if (io_.grad_hidden) std::copy_n(grad_hidden_[i], size_, io_.grad_hidden + row * size_);
    if (io_.grad_last) std::copy_n(grad_last_[i], variables_, io_.grad_last + row * variables_);
    if (!io_.grad_x) return;
    float* const grad_x = io_.grad_x + row * in_.steps * variables_;
    std::fill(grad_x + in_.length(row) * variables_, grad_x + in_.steps * variables_, 0.f);
  }

  // Undoes step t of the recurrence for `rows`, which stand in the chunk from row `first` on.
  void step(Slab rows, int64_t t, int64_t first, const float* saved) {
    const int64_t count = rows.size(), padded = padded_, size = size_;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t at = rows[i] * in_.steps + t;
      const float *const save = saved + i * layout_.width, *const keep = keep_hidden(i);
      const float* const upstream = row_of(io_.grad_output, at, size);
      const float* const previous =
          t ? io_.output + (at - 1) * size : row_of(in_.hidden, rows[i], size);
      float *const grad_hidden = grad_hidden_[i], *const grad_gates = grad_gates_[first + i];
      float *const fed = fed_[first + i], *const all_decayed = decayed_[i];
      for (int64_t j = 0; j < padded; j += kLanes) {
        const Floats update = load(save + padded + j), candidate = load(save + 2 * padded + j);
        Floats grad = load(grad_hidden + j), decayed = {};
        if (upstream) grad += load_first(upstream + j, size - j);
        if (previous)
          decayed = load_first(previous + j, size - j) * abs(load(save + 3 * padded + j));
        const Floats grad_decayed = grad * (1.f - update), kept = decayed * load(keep + j);
        store(grad_gates + padded + j, grad_decayed * update * (candidate - decayed));
        store(grad_gates + 2 * padded + j, grad * update * (1.f - candidate * candidate));
        store(grad_hidden + j, grad_decayed);
        store(all_decayed + j, decayed);
        store(fed + j, kept);
        store(fed + padded + j, kept * load(save + j));
      }
    }

    apply(weights_.candidate, {grad_gates_[first] + 2 * padded, grad_gates_.stride}, grad_fed_,
          count);
    for (int64_t i = 0; i < count; ++i) {
      const float *const save = saved + i * layout_.width, *const keep = keep_hidden(i);
      const float *const grad_fed = grad_fed_[i], *const fed = fed_[first + i];
      const int64_t at = rows[i] * in_.steps + t;
      prefetch_row(in_.x + at * variables_, variables_);
      if (t > 1) prefetch_row(io_.output + (at - 2) * size, size);
      if (t > 0 && io_.grad_output) prefetch_row(io_.grad_output + (at - 1) * size, size);
      float *const grad_hidden = grad_hidden_[i], *const grad_gates = grad_gates_[first + i];
      for (int64_t j = 0; j < padded; j += kLanes) {
        const Floats reset = load(save + j), grad = load(grad_fed + j);
        store(grad_gates + j, grad * load(fed + padded + j) * (1.f - reset));
        store(grad_hidden + j, load(grad_hidden + j) + grad * reset * load(keep + j));
      }
    }

    apply(weights_.reset_update, {grad_gates_[first], grad_gates_.stride}, grad_fed_, count);
    for (int64_t i = 0; i < count; ++i) {
      const float *const save = saved + i * layout_.width, *const keep = keep_hidden(i);
      const float *const grad_fed = grad_fed_[i], *const decayed = decayed_[i];
      float *const grad_hidden = grad_hidden_[i], *const grad_gates = grad_gates_[first + i];
      for (int64_t j = 0; j < padded; j += kLanes) {
        const Floats decay = load(save + 3 * padded + j);
        const Floats grad = load(grad_hidden + j) + load(grad_fed + j) * load(keep + j);
        store(grad_gates + 3 * padded + j, decay < 0 ? Floats{} : -grad * load(decayed + j));
        store(grad_hidden + j, grad * abs(decay));
      }
      if (grad_added_.data) load_row(grad_added_.at(rows[i], t), grad_gates, 4 * padded);
    }
  }

  void apply(const Transposed& weights, Left left, const Rows& result, int64_t rows) const {
    multiply(left, weights.panels(), {result[0], result.stride}, rows, weights.columns(),
             Into::kReplace);
  }

  // Adds the chunk's part of each map's gradient. Leaves `grad_gates_` undefined.
  void add_to_sums(int64_t rows, const float* saved) {
    const bool paired = plan_.precision() == Precision::kPairs;
    if (paired)
      pair_rows(grad_gates_[0], grad_gates_.stride, {grad_gates_[0], grad_gates_.stride}, rows,
                4 * padded_);
    const auto add = [&](MapName name, const float* inputs, int64_t stride, int64_t first_gate,
                         int64_t sparse = 0) {
      const int64_t depth = maps_[name].depth() - sparse;
      if (paired) pair_rows(inputs, stride, {pairs_[0], pairs_.stride}, rows, depth);
      const Left left = paired ? Left{pairs_[0], 1, pairs_.stride} : Left{inputs, 1, stride};
      plan_.for_columns(maps_[name].gates * padded_, [&](int64_t first, int64_t count) {
        const Right gates{grad_gates_[0] + first_gate * padded_ + first, grad_gates_.stride};
        const Result sums{sums_[name][0] + first, sums_[name].stride};
        matmul(left, gates, sums, depth, paired ? (rows + 1) / 2 : rows, count, Into::kAdd,
               plan_.precision());
        matmul_sparse({mask_by_variable_[0], mask_by_variable_.stride}, gates, sums.from(depth, 0),
                      sparse, rows, count);
      });
    };
    const int64_t sparse = sparse_features(rows);
    transpose(mask().data, features_.stride, mask_by_variable_[0], mask_by_variable_.stride, rows,
              sparse, true);
    add(kInput, features_[0], features_.stride, 0, sparse);
    add(kResetUpdate, fed_[0], fed_.stride, 0);
    add(kCandidate, fed_[0] + padded_, fed_.stride, 2);
    add(kDecay, saved + layout_.delta, layout_.width, 3);
  }

  // Passes the gradient of one step's filled values on to x, the last values and the input decay.
  void unfill(int64_t n, int64_t i, int64_t at, const float* saved) {
    const int64_t count = variables_;
    const float *const values = in_.x + at * count, *const grad_filled = grad_filled_[n],
                       *const keep = keep_feature(i, 0);
    const float *const last = saved + layout_.last, *const deltas = saved + layout_.delta;
    float *const grad_last = grad_last_[i], *const grad_weight = decay_x_sums_[0],
                 *const grad_bias = decay_x_sums_[1];
    float* const grad_x = io_.grad_x ? io_.grad_x + at * count : nullptr;
    for (int64_t d = 0; d < count; d += kLanes) {
      const Floats value = load_first(values + d, count - d), delta = load(deltas + d);
      const auto seen = value == value;
      const Floats grad = load(grad_filled + d) * load(keep + d), later = load(grad_last + d);
      const Floats to_last = seen ? Floats{} : grad * decay_x(d, delta);
      if (grad_x) store_first(grad_x + d, seen ? grad + later : Floats{}, count - d);
      store(grad_last + d, seen ? Floats{} : later + to_last);
      const Floats to_argument =
          decay_x_argument(d, delta) > 0 ? to_last * (load(mean() + d) - load(last + d)) : Floats{};
      store(grad_weight + d, load(grad_weight + d) + to_argument * delta);
      store(grad_bias + d, load(grad_bias + d) + to_argument);
    }
  }

  const Weights& weights_;
  const Backward io_;
  const Projections grad_added_;
  const std::array<Map<const float>, kMaps> maps_;
  Rows grad_hidden_;       // [slab]
  Rows grad_last_;         // [slab]
  Rows decayed_;           // [slab] hd
  Rows grad_fed_;          // [slab] the result of the last recurrent product
  Rows fed_;               // [chunk] the inputs of kResetUpdate and kCandidate
  Rows grad_gates_;        // [chunk] of r, z, n and gh before their activations
  Rows grad_filled_;       // [chunk] of u after dropout
  Rows mask_by_variable_;  // [variable] the chunk's mask, transposed
  Rows decay_x_sums_;
  std::vector<Rows> sums_;
};

// Adds a block of every pass's sums into the first pass's.
template <class Select>
void gather(const std::vector<BackwardPass>& passes, Select sums, int64_t row, int64_t rows,
            int64_t column, int64_t columns) {
  for (size_t other = 1; other < passes.size(); ++other) {
    for (int64_t i = row; i < row + rows; ++i) {
      float* const to = sums(passes[0])[i] + column;
      const float* const from = sums(passes[other])[i] + column;
      for (int64_t j = 0; j < columns; j += kLanes) store(to + j, load(to + j) + load(from + j));
    }
  }
}

// Writes this thread's part of the parameters' gradients.
void write_gradients(const Inputs& in, const Parameters<float>& gradients,
                     const std::vector<BackwardPass>& passes, Team team) {
  const auto all = maps(in, gradients);
  for (int name = 0; name < kMaps; ++name) {
    const auto sums = [&](const BackwardPass& pass) -> const Rows& { return pass.sums(name); };
    all[name].for_each_block(in.size, [&](float* gradient, auto depth, auto input, auto unit) {
      if (!team.take_turn()) return;
      gather(passes, sums, input, depth, unit, in.size);
      const Rows& total = sums(passes[0]);
      transpose(total[input] + unit, total.stride, gradient, depth, depth, in.size, false);
    });
  }
  if (!gradients.decay_x_weight || !team.take_turn()) return;
  const auto sums = [](const BackwardPass& pass) -> const Rows& { return pass.decay_x_sums(); };
  gather(passes, sums, 0, 2, 0, in.variables);
  std::copy_n(sums(passes[0])[0], in.variables, gradients.decay_x_weight);
  std::copy_n(sums(passes[0])[1], in.variables, gradients.decay_x_bias);
}

}  // namespace

void backward(const Inputs& inputs, const Backward& buffers, int threads,
              const Projections& grad_added) {
  const SavedLayout layout(inputs.variables, inputs.size);
  const float shares = inputs.real_steps() ? buffers.saved[layout.shares] : 1;
  const Plan plan(inputs, shares >= 1 && shares <= inputs.batch ? int(shares) : 1, threads);
  Passes<Weights, BackwardPass> passes(inputs, plan, buffers, grad_added);
  prefer_huge_pages(buffers.grad_x, inputs.batch * inputs.steps * inputs.variables);

  passes.run();
  plan.on_all_threads([&](int thread, int threads) {
    write_gradients(inputs, buffers.gradients, passes.all(), {thread, threads});
  });
}

}  // namespace pytsm::grud
