#include <cmath>

#include "cpu/grud_cell.h"

namespace pytsm::grud {
namespace {

// The cell's maps, ready to apply. Shared by all threads.
class Weights {
 public:
  Weights(const Inputs& inputs, const Plan& plan)
      : maps_(maps(inputs, inputs.parameters)),
        size_(inputs.size),
        packed_(plan.real_steps() >
                (inputs.steps == 1 && has_large_weights(inputs) ? kFewRowsOfLarge : kFewSteps)) {
    for (int name = 0; packed_ && name < kMaps; ++name) {
      storage_[name] = Scratch(Panels::floats(maps_[name].depth(), columns(name)));
      panels_[name] = {storage_[name].data(), maps_[name].depth()};
    }
  }

  void pack(Precision precision, Team team) const {
    if (!packed_) return;
    for (int name = 0; name < kMaps; ++name) {
      maps_[name].for_each_block(size_, [&](auto weights, auto depth, auto input, auto unit) {
        if (team.take_turn()) pack_transposed(weights, size_, depth, panels_[name], input, unit);
      });
    }
    team.wait();
    if (precision == Precision::kFloats) return;
    for (int name = 0; name < kMaps; ++name) team.pair(panels_[name], columns(name));
  }

  bool packed() const { return packed_; }
  Panels panels(MapName name) const { return panels_[name]; }
  int64_t columns(int name) const { return maps_[name].gates * round_up(size_); }

  // For `count` units of each gate, from unit `first` on.
  void apply_unpacked(MapName name, Left left, Result result, int64_t rows, int64_t first,
                      int64_t count, Into into) const {
    maps_[name].for_each_block(size_, [&](auto weights, auto depth, auto input, auto unit) {
      matmul_transposed({left.data + input, left.row_stride}, weights + first * depth,
                        result.from(0, unit + first), rows, depth, count,
                        input ? Into::kAdd : into);
    });
  }

 private:
  // Up to here, packing costs more than it saves.
  static constexpr int64_t kFewSteps = 2, kFewRowsOfLarge = 40;

  const std::array<Map<const float>, kMaps> maps_;
  const int64_t size_;
  const bool packed_;
  Scratch storage_[kMaps];
  Panels panels_[kMaps] = {};
};

template <class Time>
class ForwardPass : Cell {
 public:
  ForwardPass(const Inputs& inputs, const Plan& plan, const Weights& weights,
              const Clock<Time>& clock, const Forward& buffers, const Projections& added)
      : Cell(inputs, plan),
        weights_(weights),
        clock_(clock),
        out_(buffers),
        added_(added),
        hidden_(slab_rows_, size_),
        fed_(slab_rows_, size_),
        last_(slab_rows_, variables_),
        gap_(slab_rows_, variables_),
        unsaved_(buffers.saved ? 0 : chunk_rows_, layout_.width) {}

  void run(int share) {
    plan_.for_each_slab(share, [&](Slab slab, int64_t begin, int64_t) { run(slab, begin); });
  }

  bool good() const { return !bad_time_ && sum(infinities_) == 0; }

 private:
  void run(Slab slab, int64_t offset) {
    const int64_t width = layout_.width;
    for (size_t i = 0; i < slab.size(); ++i) start_row(i, slab[i]);
    for (Chunk chunk{offset}; chunk.advance(in_, slab);) {
      float* const saved = out_.saved ? out_.saved + chunk.offset * width : unsaved_[0];
      for (int64_t s = 0; s < chunk.count; ++s) {
        for (int64_t i = 0, n = chunk.first[s]; i < chunk.running(s); ++i, ++n) {
          observe(n, i, slab[i] * in_.steps + chunk.begin + s, saved + n * width);
        }
      }
      apply(kInput, {features_[0], features_.stride}, {saved, width}, chunk.rows(), Into::kReplace);
      if (in_.parameters.decay_h_weight) {
        apply(kDecay, {saved + layout_.delta, width}, {saved + layout_.decay, width}, chunk.rows(),
              Into::kReplace);
      }
      for (int64_t s = 0; s < chunk.count; ++s) {
        step(slab.first(chunk.running(s)), chunk.begin + s, saved + chunk.first[s] * width);
      }
    }
    for (size_t i = 0; i < slab.size(); ++i) finish_row(i, slab[i]);
  }

  void apply(MapName name, Left left, Result result, int64_t rows, Into into) const {
    if (weights_.packed()) {
      return multiply(left, weights_.panels(name), result, rows, weights_.columns(name), into,
                      name == kInput ? sparse_features(rows) : 0);
    }
    plan_.for_columns(size_, [&](int64_t first, int64_t count) {
      weights_.apply_unpacked(name, left, result, rows, first, count, into);
    });
  }

  void start_row(int64_t i, int64_t row) {
    load_keep(i, row);
    load_row(hidden_[i], row_of(in_.hidden, row, size_), size_);
    load_row(last_[i], in_.last ? in_.last + row * variables_ : in_.mean, variables_);
    load_row(gap_[i], row_of(out_.gap, row, variables_), variables_);
    time_[i] = clock_.time ? clock_.time[row] : no_time<Time>();
  }

  void finish_row(int64_t i, int64_t row) {
    std::copy_n(hidden_[i], size_, out_.new_hidden + row * size_);
    std::copy_n(last_[i], variables_, out_.new_last + row * variables_);
    std::copy_n(gap_[i], variables_, out_.new_gap + row * variables_);
    clock_.new_time[row] = time_[i];
    if (!out_.output) return;
    float* const output = out_.output + row * in_.steps * size_;
    std::fill(output + in_.length(row) * size_, output + in_.steps * size_, 0.f);
  }

  // Brings the gaps and last values of the slab's i-th row up to step `at` of [B*T], which is the
  // chunk's row n, and writes its features.
  void observe(int64_t n, int64_t i, int64_t at, float* saved) {
    const int64_t count = variables_;
    const float passed = advance(time_[i], clock_.times ? clock_.times + at : nullptr);
    bad_time_ |= !(passed >= 0 && std::isfinite(passed));
    const float* const x = in_.x + at * count;
    prefetch_row(x + count, count);
    float *const last = last_[i], *const gap = gap_[i];
    float *const saved_last = saved + layout_.last, *const saved_delta = saved + layout_.delta;
    Floats infinities = infinities_;
    for (int64_t d = 0; d < count; d += kLanes) {
      const Floats value = load_first(x + d, count - d), delta = load(gap + d) + passed;
      const auto seen = value == value;
      infinities += (seen ? value : Floats{}) * 0.f;  // NaN from the first infinite value on
      const Floats latest = seen ? value : load(last + d);
      store(last + d, latest);
      store(gap + d, seen ? Floats{} : delta);
      store(saved_last + d, latest);
      store(saved_delta + d, delta);
    }
    infinities_ = infinities;
    write_features(n, i, x, saved);
    for (int64_t d = round_up(count); d < layout_.width - layout_.delta; d += kLanes) {
      store(saved_delta + d, Floats{});
    }
    saved_delta[count] = 1;
  }

  // Step t of the recurrence for `rows`. Their gates arrive as the projections of the inputs, and
  // are activated in place.
  void step(Slab rows, int64_t t, float* saved) {
    const int64_t count = rows.size(), padded = padded_, size = size_, width = layout_.width;
    const bool decays = in_.parameters.decay_h_weight;
    const auto output_of = [&](int64_t i) {
      return out_.output + (rows[i] * in_.steps + t) * size;
    };
    const Left fed_left{fed_[0], fed_.stride};
    for (int64_t i = 0; added_.data && i < count; ++i) {
      add_scaled(saved + i * width, 1.f, added_.at(rows[i], t), 4 * padded);
      prefetch_row(added_.at(rows[i], t + 1), 4 * padded);
    }
    for (int64_t i = 0; i < count; ++i) {
      const float* const keep = keep_hidden(i);
      float *const hidden = hidden_[i], *const fed = fed_[i],
                   *const gh = saved + i * width + layout_.decay;
      for (int64_t j = 0; j < padded; j += kLanes) {
        const Floats argument = decays ? load(gh + j) : Floats{};
        const Floats decay = argument <= 0 ? splat(-1) : exp(-argument);
        const Floats decayed = abs(decay) * load(hidden + j);
        store(hidden + j, decayed);
        store(fed + j, decayed * load(keep + j));
        store(gh + j, decay);
      }
    }

    apply(kResetUpdate, fed_left, {saved, width}, count, Into::kAdd);
    for (int64_t i = 0; i < count; ++i) {
      if (out_.output) prefetch_row(output_of(i), size);
      float *const gates = saved + i * width, *const fed = fed_[i];
      for (int64_t j = 0; j < padded; j += kLanes) {
        const Floats reset = sigmoid(load(gates + j)), update = sigmoid(load(gates + padded + j));
        store(fed + j, load(fed + j) * reset);
        store(gates + j, reset);
        store(gates + padded + j, update);
      }
    }

    apply(kCandidate, fed_left, {saved + 2 * padded, width}, count, Into::kAdd);
    for (int64_t i = 0; i < count; ++i) {
      float *const gates = saved + i * width, *const hidden = hidden_[i];
      float* const output = out_.output ? output_of(i) : nullptr;
      for (int64_t j = 0; j < padded; j += kLanes) {
        const Floats candidate = tanh(load(gates + 2 * padded + j)), decayed = load(hidden + j);
        const Floats next = decayed + load(gates + padded + j) * (candidate - decayed);
        store(hidden + j, next);
        store(gates + 2 * padded + j, candidate);
        if (output) store_first(output + j, next, size - j);
      }
    }
  }

  const Weights& weights_;
  const Clock<Time> clock_;
  const Forward out_;
  const Projections added_;
  Rows hidden_;   // [slab]
  Rows fed_;      // [slab] the input of the next recurrent product
  Rows last_;     // [slab]
  Rows gap_;      // [slab]
  Rows unsaved_;  // [chunk] stands in for `saved` when there is none
  Time time_[kSlabRows];
  Floats infinities_ = {};
  bool bad_time_ = false;
};

}  // namespace

int64_t saved_width(int64_t variables, int64_t size) { return SavedLayout(variables, size).width; }

template <class Time>
bool forward(const Inputs& inputs, const Clock<Time>& clock, const Forward& buffers, int threads,
             const Projections& added) {
  const Plan plan(inputs, worthwhile_shares(inputs, threads), threads);
  Passes<Weights, ForwardPass<Time>> passes(inputs, plan, clock, buffers, added);
  const SavedLayout layout(inputs.variables, inputs.size);
  prefer_huge_pages(buffers.output, inputs.batch * inputs.steps * inputs.size);
  prefer_huge_pages(buffers.saved, plan.real_steps() * layout.width);

  passes.run();
  if (buffers.saved && plan.real_steps()) buffers.saved[layout.shares] = plan.shares();
  return std::all_of(passes.all().begin(), passes.all().end(),
                     [](const auto& pass) { return pass.good(); });
}

template bool forward(const Inputs&, const Clock<double>&, const Forward&, int, const Projections&);
template bool forward(const Inputs&, const Clock<int64_t>&, const Forward&, int,
                      const Projections&);

}  // namespace pytsm::grud
