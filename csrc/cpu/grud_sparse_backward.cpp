// The dense cell undoes the recurrence. Each thread then takes some of the variables through every
// series, so no two threads add to one gradient, and none needs a copy of them all.
#include <utility>

#include "cpu/grud_sparse_series.h"

namespace pytsm::grud {
namespace {

class VariablesBackward {
 public:
  VariablesBackward(const SparseBatch& batch, Variables variables, const Backward& buffers,
                    const Projections& grad_projections)
      : batch_(batch),
        variables_(variables),
        io_(buffers),
        grad_projections_(grad_projections),
        padded_(batch.padded),
        masks_(batch.in.parameters.weight_mh),
        decays_(batch.in.parameters.decay_h_weight),
        to_values_(buffers.grad_x || buffers.grad_last),
        unfills_(to_values_ || batch.in.parameters.decay_x_weight),
        walk_(batch, variables, buffers.grad_last),
        weights_(batch.in, variables, unfills_ ? 3 : 0),
        grad_weights_(batch.in, variables, 3),
        grad_masks_(batch.in, variables, masks_ ? 3 : 0),
        grad_decays_(batch.in, variables, decays_ ? 1 : 0),
        decay_sums_(decays_ ? variables.count() : 0, 2 * padded_),
        slot_rows_(walk_.capacity, 3 * padded_),
        slot_weights_(3 * padded_, walk_.capacity),
        deviations_(kSparseChunk, walk_.capacity),
        grad_deviations_(kSparseChunk, walk_.capacity),
        slot_sums_(kSlotSums, walk_.capacity),
        means_(batch.has_mean() ? batch.in.batch : 0, variables.count()),
        gate_totals_(batch.in.batch, 3 * padded_),
        sources_(to_values_ ? variables.count() : 0),
        later_(padded_),
        unmeasured_(padded_) {}

  void run() {
    const Parameters<float>& gradients = io_.gradients;
    weights_.read(batch_.in.parameters.weight_ih, variables_);
    for (int64_t d = variables_.begin; d < variables_.end; ++d) {
      std::fill_n(grad_weights_[d], 3 * padded_, 0.f);
      if (masks_) std::fill_n(grad_masks_[d], 3 * padded_, 0.f);
      if (decays_) std::fill_n(decay_sum(d), padded_, 0.0);
      if (gradients.decay_x_weight) gradients.decay_x_weight[d] = gradients.decay_x_bias[d] = 0;
    }
    for (int64_t row = 0; row < batch_.in.batch; ++row) run(row);
    if (batch_.has_mean()) add_means();
    for (int64_t d = variables_.begin; decays_ && d < variables_.end; ++d) {
      for (int64_t j = 0; j < padded_; ++j) grad_decays_[d][j] = decay_sum(d)[j] + unmeasured_[j];
    }
    grad_weights_.write(gradients.weight_ih, variables_);
    grad_masks_.write(gradients.weight_mh, variables_);
    grad_decays_.write(gradients.decay_h_weight, variables_);
  }

 private:
  // Gradients summed over a series' steps; kValue's only since the slot's last measurement.
  enum SlotSum { kValue, kDecayWeight, kDecayBias, kSlotSums };
  static constexpr int64_t kFromState = -1;

  double* decay_sum(int64_t d) const {
    return reinterpret_cast<double*>(decay_sums_[d - variables_.begin]);
  }

  void run(int64_t row) {
    const int64_t length = batch_.in.length(row);
    start(row);
    for (int64_t begin = 0; begin < length; begin += kSparseChunk) {
      const int64_t end = std::min(length, begin + kSparseChunk);
      const int64_t slots = walk_.slots_in_use(end - 1), stride = grad_projections_.stride;
      const float* const grad_gates = grad_projections_.at(row, begin);
      matmul({grad_gates, stride}, {slot_weights_[0], slot_weights_.stride},
             {grad_deviations_[0], grad_deviations_.stride}, end - begin,
             unfills_ ? 3 * padded_ : 0, slots);
      for (int64_t step = begin; step < end; ++step) {
        if (step + 1 < length) prefetch(step + 1);
        observe(row, step);
        unfill(step - begin, slots);
      }
      matmul({deviations_[0], 1, deviations_.stride}, {grad_gates, stride},
             {slot_rows_[0], slot_rows_.stride}, slots, end - begin, 3 * padded_, Into::kAdd);
    }
    finish(row);
  }

  void start(int64_t row) {
    walk_.start(row);
    const int64_t slots = walk_.slots();
    if (unfills_) {
      walk_.gather(weights_, slot_rows_);
      transpose(slot_rows_[0], slot_rows_.stride, slot_weights_[0], slot_weights_.stride, slots,
                3 * padded_, true);
    }
    std::fill(slot_rows_[0], slot_rows_[slots], 0.f);
    for (int sum = 0; sum < kSlotSums; ++sum) std::fill_n(slot_sums_[sum], round_up(slots), 0.f);
    std::fill(sources_.begin(), sources_.end(), kFromState);
    if (!decays_) return;
    std::fill(later_.begin(), later_.end(), 0.0);
    for (int64_t step = 0; step < batch_.in.length(row); ++step) {
      prefetch_row(grad_projections_.at(row, step + kAhead), 4 * padded_);
      add_scaled(later_.data(), 1.0, grad_projections_.at(row, step) + 3 * padded_, padded_);
    }
    for (int64_t d = variables_.begin; batch_.has_gaps() && d < variables_.end; ++d) {
      add_scaled(decay_sum(d), walk_.wait(d), later_.data(), padded_);
    }
  }

  void prefetch(int64_t step) const {
    for (const auto& each : walk_.measured(step)) {
      if (masks_) prefetch_row(grad_masks_[each.variable], 3 * padded_);
      if (decays_) prefetch_row(decay_sums_[each.variable - variables_.begin], 2 * padded_);
    }
  }

  // Time that passes lengthens every gap from this step on. A measurement takes its wait off its
  // own variable's gap at all later steps.
  void observe(int64_t row, int64_t step) {
    const float* const grad_gates = grad_projections_.at(row, step);
    add_scaled<double>(unmeasured_.data(), walk_.advance(step), later_.data(), padded_);
    if (decays_) add_scaled(later_.data(), -1.0, grad_gates + 3 * padded_, padded_);
    for (const auto& each : walk_.measured(step)) {
      const int64_t d = each.variable;
      const double wait = walk_.observe(each);
      if (masks_) add_scaled(grad_masks_[d], batch_.keep_mask(row, d), grad_gates, 3 * padded_);
      if (decays_) add_scaled(decay_sum(d), -wait, later_.data(), padded_);
      if (!to_values_) continue;
      settle(row, d, 0);
      sources_[d - variables_.begin] = each.index;
    }
  }

  // Fills row n of the chunk again, and passes its gradient on to the values and the input decay.
  void unfill(int64_t n, int64_t slots) {
    float *const deviations = deviations_[n], *const to_value = slot_sums_[kValue],
                 *const to_weight = slot_sums_[kDecayWeight],
                 *const to_bias = slot_sums_[kDecayBias];
    const float* const grad_deviations = grad_deviations_[n];
    walk_.fill(slots, [&](int64_t k, const SeriesWalk::Filled& filled) {
      const Floats grad = load(grad_deviations + k);
      const Floats to_argument = filled.decaying ? -grad * filled.deviation : Floats{};
      store(deviations + k, filled.deviation);
      store(to_value + k, load(to_value + k) + grad * filled.gx);
      store(to_weight + k, load(to_weight + k) + to_argument * filled.delta);
      store(to_bias + k, load(to_bias + k) + to_argument);
    });
  }

  // Writes the gradient of a variable's latest value, which no later step reads.
  void settle(int64_t row, int64_t d, float gradient) {
    if (const int64_t k = walk_.slot(d); k != SeriesWalk::kNoSlot) {
      gradient += std::exchange(slot_sums_[kValue][k], 0.f) * batch_.keep_value(row, d);
    }
    const int64_t source = sources_[d - variables_.begin];
    if (source != kFromState && io_.grad_x) io_.grad_x[source] = gradient;
    if (source == kFromState && io_.grad_last)
      io_.grad_last[row * batch_.in.variables + d] = gradient;
  }

  void finish(int64_t row) {
    for (int64_t k = 0; k < walk_.slots(); ++k) {
      if (k + kAhead < walk_.slots()) {
        prefetch_row(grad_weights_[walk_.variable(k + kAhead)], 3 * padded_);
      }
      const int64_t d = walk_.variable(k);
      add_scaled(grad_weights_[d], 1.f, slot_rows_[k], 3 * padded_);
      if (!io_.gradients.decay_x_weight) continue;
      io_.gradients.decay_x_weight[d] += slot_sums_[kDecayWeight][k];
      io_.gradients.decay_x_bias[d] += slot_sums_[kDecayBias][k];
    }
    const float* const upstream = row_of(io_.grad_new_last, row, batch_.in.variables);
    for (int64_t d = variables_.begin; to_values_ && d < variables_.end; ++d) {
      settle(row, d, upstream ? upstream[d] : 0);
    }
  }

  // The means are inputs at every step.
  void add_means() {
    batch_.write_kept_means(variables_, means_);
    for (int64_t row = 0; row < batch_.in.batch; ++row) {
      std::fill_n(gate_totals_[row], 3 * padded_, 0.f);
      for (int64_t step = 0; step < batch_.in.length(row); ++step) {
        add_scaled(gate_totals_[row], 1.f, grad_projections_.at(row, step), 3 * padded_);
      }
    }
    matmul({means_[0], 1, means_.stride}, {gate_totals_[0], gate_totals_.stride},
           {grad_weights_[variables_.begin], grad_weights_.stride()}, variables_.count(),
           batch_.in.batch, 3 * padded_, Into::kAdd);
  }

  const SparseBatch& batch_;
  const Variables variables_;
  const Backward io_;
  const Projections grad_projections_;
  const int64_t padded_;
  const bool masks_, decays_;
  const bool to_values_;  // grad_x or grad_last is wanted
  const bool unfills_;    // anything needs the gradient of the filled values
  SeriesWalk walk_;
  ByVariable weights_, grad_weights_, grad_masks_, grad_decays_;
  Rows decay_sums_;                 // [variable] doubles: grad_decays_ less unmeasured_
  Rows slot_rows_;                  // [slot] weight_ih at first, and then its gradient
  Rows slot_weights_;               // [gate unit, slot]
  Rows deviations_;                 // [step of the chunk, slot]
  Rows grad_deviations_;            // [step of the chunk, slot]
  Rows slot_sums_;                  // [SlotSum, slot]
  Rows means_;                      // [B, variable] after dropout
  Rows gate_totals_;                // [B] the gates' gradients summed over the steps
  std::vector<int64_t> sources_;    // [variable] the measurement that gave its latest value
  std::vector<double> later_;       // the hidden decay's gradient summed over the steps to come
  std::vector<double> unmeasured_;  // decay_h_weight's gradient for a variable never measured
};

// Up to `count` runs of variables with about equal work. Each series that has a variable is work.
std::vector<Variables> divide(const SparseBatch& batch, int count) {
  const int64_t variables = batch.in.variables;
  if (count == 1) return {{0, variables}};
  std::vector<int64_t> work(variables, 1), last_row(variables, -1);
  for (int64_t row = 0; row < batch.in.batch; ++row) {
    for (int64_t i = batch.offset(row, 0); i < batch.offset(row + 1, 0); ++i) {
      const int64_t d = batch.measurements.columns[i];
      work[d] += std::exchange(last_row[d], row) != row;
    }
  }
  std::partial_sum(work.begin(), work.end(), work.begin());
  std::vector<Variables> parts;
  for (int64_t part = 1, begin = 0; part <= count; ++part) {
    const auto end = std::upper_bound(work.begin(), work.end(), work.back() * part / count);
    if (end - work.begin() == begin) continue;
    parts.push_back({begin, end - work.begin()});
    begin = parts.back().end;
  }
  return parts;
}

}  // namespace

void sparse_backward(const Inputs& inputs, const Measurements& measurements, const float* gap,
                     const float* passed, const Backward& buffers, int threads) {
  const SparseBatch batch(inputs, measurements, gap, passed);
  const Rows rows(batch.real_steps(), 4 * batch.padded);
  Backward recurrence = buffers;
  recurrence.grad_x = recurrence.grad_last = nullptr;
  backward(batch.recurrence(), recurrence, threads, batch.projections(rows));

  if (buffers.grad_x) std::fill_n(buffers.grad_x, batch.offset(inputs.batch, 0), 0.f);
  std::deque<VariablesBackward> parts;
  for (const Variables variables : divide(batch, batch.worthwhile(threads))) {
    parts.emplace_back(batch, variables, buffers, batch.projections(rows));
  }
  parallel_for(parts.size(), threads, [&](int64_t part) {
    [[maybe_unused]] const FlushDenormals flush;
    parts[part].run();
  });
}

}  // namespace pytsm::grud
