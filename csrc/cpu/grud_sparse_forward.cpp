// Each thread projects whole series; the dense cell then runs the recurrence on the projections.
#include "cpu/grud_sparse_series.h"
#include "cpu/tasks.h"

namespace pytsm::grud {
namespace {

// The weights on the variables, and the products that are the same at every step.
struct SparseWeights {
  SparseWeights(const SparseBatch& batch, int threads)
      : all{0, batch.in.variables},
        values(batch.in, all, 3),
        masks(batch.in, all, batch.in.parameters.weight_mh ? 3 : 0),
        decays(batch.in, all, batch.in.parameters.decay_h_weight ? 1 : 0),
        of_means(batch.in.batch, 3 * batch.padded),
        decay_rate(batch.padded) {
    const auto& parameters = batch.in.parameters;
    constexpr int64_t kBlock = ByVariable::kBlock;
    parallel_for(round_up(all.end, kBlock) / kBlock, threads, [&](int64_t i) {
      const Variables block{i * kBlock, std::min(all.end, (i + 1) * kBlock)};
      values.read(parameters.weight_ih, block);
      masks.read(parameters.weight_mh, block);
      decays.read(parameters.decay_h_weight, block);
    });
    for (int64_t d = 0; parameters.decay_h_weight && d < all.end; ++d) {
      add_scaled(decay_rate.data(), 1.0, decays[d], batch.padded);
    }
    const int64_t depth = batch.has_mean() ? all.end : 0;
    const Rows means(batch.in.batch, depth);
    batch.write_kept_means({0, depth}, means);
    matmul({means[0], means.stride}, {values[0], values.stride()}, {of_means[0], of_means.stride},
           batch.in.batch, depth, 3 * batch.padded);
  }

  const Variables all;
  const ByVariable values, masks, decays;  // weight_ih, weight_mh, decay_h_weight
  const Rows of_means;                     // [B] weight_ih times the means after dropout
  std::vector<double> decay_rate;          // [H] decay_h_weight summed over the variables
};

class Projector {
 public:
  Projector(const SparseBatch& batch, const SparseWeights& weights, const Forward& buffers,
            const Projections& projections)
      : batch_(batch),
        weights_(weights),
        out_(buffers),
        projections_(projections),
        walk_(batch, weights.all, false),
        slot_weights_(walk_.capacity, 3 * batch.padded),
        deviations_(kSparseChunk, walk_.capacity),
        decay_(batch.padded) {}

  void run(int64_t row) {
    const int64_t variables = batch_.in.variables, length = batch_.in.length(row);
    start(row);
    for (int64_t begin = 0; begin < length; begin += kSparseChunk) {
      const int64_t end = std::min(length, begin + kSparseChunk);
      const int64_t slots = walk_.slots_in_use(end - 1);
      for (int64_t step = begin; step < end; ++step) {
        if (step + 1 < length) prefetch(row, step + 1);
        observe(row, step);
        float* const to = deviations_[step - begin];
        walk_.fill(slots, [&](int64_t k, const auto& filled) { store(to + k, filled.deviation); });
      }
      matmul({deviations_[0], deviations_.stride}, {slot_weights_[0], slot_weights_.stride},
             {projections_.at(row, begin), projections_.stride}, end - begin, slots,
             3 * batch_.padded, Into::kAdd);
    }
    for (int64_t d = 0; d < variables; ++d) out_.new_gap[row * variables + d] = walk_.wait(d);
  }

 private:
  bool masks() const { return batch_.in.parameters.weight_mh; }
  bool decays() const { return batch_.in.parameters.decay_h_weight; }

  void start(int64_t row) {
    const int64_t variables = batch_.in.variables;
    walk_.start(row);
    walk_.gather(weights_.values, slot_weights_);
    for (int64_t d = 0; d < variables; ++d)
      out_.new_last[row * variables + d] = batch_.last(row, d);
    std::fill(decay_.begin(), decay_.end(), 0.0);
    for (int64_t d = 0; decays() && batch_.has_gaps() && d < variables; ++d) {
      add_scaled(decay_.data(), walk_.wait(d), weights_.decays[d], batch_.padded);
    }
  }

  void prefetch(int64_t row, int64_t step) const {
    prefetch_row(projections_.at(row, step + 1), 4 * batch_.padded);
    for (const auto& each : walk_.measured(step)) {
      if (masks()) prefetch_row(weights_.masks[each.variable], 3 * batch_.padded);
      if (decays()) prefetch_row(weights_.decays[each.variable], batch_.padded);
    }
  }

  // Writes all of a step's projection but the deviations' share.
  void observe(int64_t row, int64_t step) {
    const int64_t padded = batch_.padded;
    float* const gates = projections_.at(row, step);
    load_row(gates, weights_.of_means[row], 3 * padded);
    add_scaled<double>(decay_.data(), walk_.advance(step), weights_.decay_rate.data(), padded);
    std::copy(decay_.begin(), decay_.end(), gates + 3 * padded);
    for (const auto& each : walk_.measured(step)) {
      const int64_t d = each.variable;
      const double wait = walk_.observe(each);
      out_.new_last[row * batch_.in.variables + d] = batch_.measurements.values[each.index];
      if (masks()) add_scaled(gates, batch_.keep_mask(row, d), weights_.masks[d], 3 * padded);
      if (decays()) add_scaled(decay_.data(), -wait, weights_.decays[d], padded);
    }
  }

  const SparseBatch& batch_;
  const SparseWeights& weights_;
  const Forward out_;
  const Projections projections_;
  SeriesWalk walk_;
  Rows slot_weights_;          // [slot]
  Rows deviations_;            // [step of the chunk, slot]
  std::vector<double> decay_;  // decay_h_weight times the gaps
};

}  // namespace

bool is_sound(const Inputs& inputs, const Measurements& measurements) {
  const int64_t steps = measurements.steps, *const offsets = measurements.offsets;
  if (steps != inputs.real_steps() || offsets[0] != 0 || offsets[steps] != measurements.count ||
      !std::is_sorted(offsets, offsets + steps + 1)) {
    return false;
  }
  std::vector<int64_t> last_step(inputs.variables, -1);
  for (int64_t step = 0; step < steps; ++step) {
    for (int64_t i = offsets[step]; i < offsets[step + 1]; ++i) {
      const int64_t d = measurements.columns[i];
      if (d < 0 || d >= inputs.variables || last_step[d] == step) return false;
      if (std::isinf(measurements.values[i])) return false;
      last_step[d] = step;
    }
  }
  return true;
}

template <class Time>
bool sparse_forward(const Inputs& inputs, const Measurements& measurements,
                    const Clock<Time>& clock, const Forward& buffers, float* passed, int threads) {
  const SparseBatch batch(inputs, measurements, buffers.gap, passed);
  for (int64_t row = 0; row < inputs.batch; ++row) {
    Time time = clock.time ? clock.time[row] : no_time<Time>();
    for (int64_t step = 0; step < inputs.length(row); ++step) {
      const Time* const next = clock.times ? clock.times + row * inputs.steps + step : nullptr;
      passed[batch.first_step(row) + step] = advance(time, next);
    }
  }

  const Rows rows(batch.real_steps(), 4 * batch.padded);
  const SparseWeights weights(batch, batch.worthwhile(threads));
  run_tasks<Projector>(longest_first(inputs), batch.worthwhile(threads), batch, weights, buffers,
                       batch.projections(rows));
  return forward(batch.recurrence(), clock, buffers, threads, batch.projections(rows));
}

template bool sparse_forward(const Inputs&, const Measurements&, const Clock<double>&,
                             const Forward&, float*, int);
template bool sparse_forward(const Inputs&, const Measurements&, const Clock<int64_t>&,
                             const Forward&, float*, int);

}  // namespace pytsm::grud
