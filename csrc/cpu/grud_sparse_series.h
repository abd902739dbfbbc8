// What the sparse kernel's two passes have in common: the batch, the weights stored by variable,
// and the walk through one series.
#pragma once

#include <cmath>
#include <span>

#include "cpu/grud_cell.h"
#include "cpu/grud_sparse.h"

namespace pytsm::grud {

inline constexpr int64_t kSparseChunk = 36;  // steps of one series in a product
inline constexpr int64_t kAhead = 4;         // rows from a prefetch to its use

// The variables [begin, end).
struct Variables {
  int64_t begin, end;

  int64_t count() const { return end - begin; }
};

// A batch of measurements, and the cell without variables that runs its recurrence.
class SparseBatch {
 public:
  SparseBatch(const Inputs& inputs, const Measurements& measurements, const float* gap,
              const float* passed)
      : in(inputs),
        measurements(measurements),
        passed(passed),
        padded(round_up(inputs.size)),
        gap_(gap),
        firsts_(inputs.batch + 1),
        keep_hidden_(inputs.keep ? inputs.batch * inputs.size : 0) {
    for (int64_t row = 0; row < in.batch; ++row) {
      firsts_[row + 1] = firsts_[row] + in.length(row);
      longest = std::max(longest, in.length(row));
      most_measurements = std::max(most_measurements, offset(row + 1, 0) - offset(row, 0));
      if (!in.keep) continue;
      std::copy_n(keep_row(row) + in.features(), in.size, keep_hidden_.data() + row * in.size);
    }
  }

  Inputs recurrence() const {
    Inputs cell = in;
    cell.variables = 0;
    cell.keep = in.keep ? keep_hidden_.data() : nullptr;
    cell.parameters.weight_mh = cell.parameters.decay_x_weight = nullptr;
    return cell;
  }

  int64_t real_steps() const { return firsts_.back(); }
  int64_t first_step(int64_t row) const { return firsts_[row]; }
  // Where the measurements of a series' step begin.
  int64_t offset(int64_t row, int64_t step) const {
    return measurements.offsets[firsts_[row] + step];
  }
  Projections projections(const Rows& rows) const { return {rows[0], rows.stride, firsts_.data()}; }

  float mean(int64_t d) const { return in.mean ? in.mean[d] : 0; }
  bool has_mean() const {
    return in.mean && std::any_of(in.mean, in.mean + in.variables, [](float m) { return m != 0; });
  }
  bool has_gaps() const { return gap_; }
  // The state that a series starts from.
  float gap(int64_t row, int64_t d) const { return gap_ ? gap_[row * in.variables + d] : 0; }
  float last(int64_t row, int64_t d) const {
    return in.last ? in.last[row * in.variables + d] : mean(d);
  }
  // Dropout factors.
  float keep_value(int64_t row, int64_t d) const { return in.keep ? keep_row(row)[d] : 1; }
  float keep_mask(int64_t row, int64_t d) const { return keep_value(row, in.variables + d); }
  void prefetch_keep(int64_t row, int64_t d) const {
    if (!in.keep) return;
    prefetch_row(keep_row(row) + d, 1);
    if (in.parameters.weight_mh) prefetch_row(keep_row(row) + in.variables + d, 1);
  }

  // to [B, variables] = the means after dropout.
  void write_kept_means(Variables variables, const Rows& to) const {
    for (int64_t row = 0; row < in.batch; ++row) {
      for (int64_t d = variables.begin; d < variables.end; ++d) {
        to[row][d - variables.begin] = in.mean[d] * keep_value(row, d);
      }
    }
  }

  // Threads pay only from some amount of work on.
  int worthwhile(int threads) const {
    constexpr int64_t kLeastWork = 20'000;
    return (offset(in.batch, 0) + in.variables) * in.size < kLeastWork ? 1 : threads;
  }

  const Inputs in;
  const Measurements measurements;
  const float* const passed;                   // [N]
  const int64_t padded;                        // H in whole vectors
  int64_t longest = 0, most_measurements = 0;  // of one series

 private:
  const float* keep_row(int64_t row) const { return in.keep + row * (in.features() + in.size); }

  const float* const gap_;
  std::vector<int64_t> firsts_;
  const Scratch keep_hidden_;
};

// A weight [gates*H, D] or its gradient, transposed: a row of padded gates for each variable.
class ByVariable {
 public:
  ByVariable(const Inputs& in, Variables variables, int64_t gates)
      : size_(in.size),
        width_(in.variables),
        gates_(gates),
        first_(variables.begin),
        rows_(gates ? variables.count() : 0, gates * round_up(in.size)) {}

  float* operator[](int64_t d) const { return rows_[d - first_]; }
  int64_t stride() const { return rows_.stride; }

  void read(const float* weights, Variables variables) const {
    for_each_block(variables, [&](int64_t place, float* rows, int64_t count) {
      transpose(weights + place, width_, rows, rows_.stride, size_, count, true);
    });
  }

  void write(float* weights, Variables variables) const {
    for_each_block(variables, [&](int64_t place, float* rows, int64_t count) {
      transpose(rows, rows_.stride, weights + place, width_, count, size_, false);
    });
  }

  static constexpr int64_t kBlock = 128;  // variables that are transposed together

 private:
  template <class Visit>
  void for_each_block(Variables variables, Visit visit) const {
    for (int64_t d = variables.begin; d < variables.end; d += kBlock) {
      for (int64_t gate = 0; gate < gates_; ++gate) {
        visit(gate * size_ * width_ + d, (*this)[d] + gate * round_up(size_),
              std::min(kBlock, variables.end - d));
      }
    }
  }

  const int64_t size_, width_, gates_, first_;
  const Rows rows_;
};

// Walks through one series at a time, and looks only at some of the variables.
//
// A variable whose deviation from the mean can reach the gates gets a slot. Slots are numbered in
// the order of their first measurements, so the ones in use at a step are always the first few.
class SeriesWalk {
 public:
  static constexpr int64_t kNoSlot = -1;

  struct Measurement {
    int64_t index, variable;
  };
  // A vector of slots at one step.
  struct Filled {
    Floats deviation;  // u - mean, after dropout
    Floats gx;         // 1 where measured now
    Floats delta;
    Ints decaying;  // not measured now, and gx's relu is on
  };

  // With `every_variable`, even those at their mean get a slot, for the gradient of `last`.
  SeriesWalk(const SparseBatch& batch, Variables variables, bool every_variable)
      : capacity(batch.in.last || every_variable
                     ? variables.count()
                     : std::min(variables.count(), batch.most_measurements)),
        batch_(batch),
        variables_(variables),
        every_variable_(every_variable),
        by_slot_(kFields, capacity),
        slots_(variables.count(), kNoSlot),
        seen_at_(variables.count()),
        own_(batch.most_measurements + 1),
        own_offsets_(batch.longest + 1),
        in_use_(batch.longest) {
    slot_variables_.reserve(capacity);
  }

  void start(int64_t row) {
    row_ = row;
    now_ = 0;
    for (const int64_t d : slot_variables_) slots_[d - variables_.begin] = kNoSlot;
    slot_variables_.clear();
    for (int64_t d = variables_.begin; d < variables_.end; ++d) {
      seen_at_[d - variables_.begin] = -batch_.gap(row, d);
    }
    if (batch_.in.last || every_variable_) {
      for (int64_t d = variables_.begin; d < variables_.end; ++d) {
        if (every_variable_ || batch_.last(row, d) != batch_.mean(d)) add_slot(d);
      }
    }
    for (int64_t step = 0; step < batch_.in.length(row); ++step) select_measurements(step);
    for (int64_t step = 0; step < batch_.in.length(row); ++step) {
      for (const Measurement& each : measured(step)) {
        if (slot(each.variable) == kNoSlot) add_slot(each.variable);
      }
      in_use_[step] = slot_variables_.size();
    }
    for (int field = 0; field < kFields; ++field) {
      std::fill(by_slot_[field] + slots(), by_slot_[field] + round_up(slots()), 0.f);
    }
  }

  int64_t slots() const { return slot_variables_.size(); }
  int64_t slots_in_use(int64_t step) const { return in_use_[step]; }
  int64_t slot(int64_t d) const { return slots_[d - variables_.begin]; }
  int64_t variable(int64_t slot) const { return slot_variables_[slot]; }
  std::span<const Measurement> measured(int64_t step) const {
    return {own_.data() + own_offsets_[step], size_t(own_offsets_[step + 1] - own_offsets_[step])};
  }

  // to [slots, 3 padded gates] = each slot's row of `weights`.
  void gather(const ByVariable& weights, const Rows& to) const {
    for (int64_t k = 0; k < slots(); ++k) {
      if (k + kAhead < slots()) prefetch_row(weights[variable(k + kAhead)], 3 * batch_.padded);
      load_row(to[k], weights[variable(k)], 3 * batch_.padded);
    }
  }

  // A step is: advance(step), observe for each of its measurements, and then fill.
  float advance(int64_t step) {
    passed_ = batch_.passed[batch_.first_step(row_) + step];
    now_ += passed_;
    return passed_;
  }

  // The time since a variable was last measured.
  double wait(int64_t d) const { return now_ - seen_at_[d - variables_.begin]; }

  // Returns the wait that the measurement ends.
  double observe(Measurement each) {
    const int64_t d = each.variable, k = slot(d);
    if (k != kNoSlot) {
      const float value = batch_.measurements.values[each.index];
      by_slot_[kDeviation][k] = (value - batch_.mean(d)) * batch_.keep_value(row_, d);
      by_slot_[kGap][k] = NAN;
    }
    const double ended = wait(d);
    seen_at_[d - variables_.begin] = now_;
    return ended;
  }

  // Calls visit(first slot, Filled) for each vector of the first `count` slots.
  template <class Visit>
  void fill(int64_t count, Visit visit) {
    const bool decays = batch_.in.parameters.decay_x_weight;
    const Floats fixed = splat(batch_.in.forward_fill), passed = splat(passed_);
    const float *const deviations = by_slot_[kDeviation], *const weights = by_slot_[kDecayWeight],
                       *const biases = by_slot_[kDecayBias];
    float* const gaps = by_slot_[kGap];
    for (int64_t k = 0; k < count; k += kLanes) {
      const Floats gap = load(gaps + k);
      const Ints missing = gap == gap;
      const Floats delta = missing ? gap + passed : Floats{};
      const Floats argument = load(weights + k) * delta + load(biases + k);
      const Floats gx = missing ? (decays ? input_decay(argument) : fixed) : splat(1);
      store(gaps + k, delta);
      visit(k, Filled{gx * load(deviations + k), gx, delta, missing & (argument > 0)});
    }
  }

  const int64_t capacity;  // the most slots that a series can have

 private:
  // kDeviation is the last value's, after dropout. kGap is NaN between observe and fill.
  enum Field { kDeviation, kGap, kDecayWeight, kDecayBias, kFields };

  void add_slot(int64_t d) {
    const float keep = batch_.keep_value(row_, d);
    if (keep == 0) return;
    const int64_t k = slots_[d - variables_.begin] = slots();
    slot_variables_.push_back(d);
    const auto& parameters = batch_.in.parameters;
    by_slot_[kDeviation][k] = (batch_.last(row_, d) - batch_.mean(d)) * keep;
    by_slot_[kGap][k] = batch_.gap(row_, d);
    by_slot_[kDecayWeight][k] = parameters.decay_x_weight ? parameters.decay_x_weight[d] : 0;
    by_slot_[kDecayBias][k] = parameters.decay_x_weight ? parameters.decay_x_bias[d] : 0;
  }

  // Without a branch, which could not be predicted.
  void select_measurements(int64_t step) {
    const Measurements& all = batch_.measurements;
    int64_t count = own_offsets_[step];
    for (int64_t i = batch_.offset(row_, step); i < batch_.offset(row_, step + 1); ++i) {
      const int64_t d = all.columns[i];
      batch_.prefetch_keep(row_, d);
      own_[count] = {i, d};
      count += (d >= variables_.begin) & (d < variables_.end) & !std::isnan(all.values[i]);
    }
    own_offsets_[step + 1] = count;
  }

  const SparseBatch& batch_;
  const Variables variables_;
  const bool every_variable_;
  int64_t row_ = 0;
  double now_ = 0;  // since the series' start
  float passed_ = 0;
  Rows by_slot_;  // [field]
  std::vector<int64_t> slot_variables_;
  std::vector<int64_t> slots_;   // [variable]
  std::vector<double> seen_at_;  // [variable] on the clock of now_
  std::vector<Measurement> own_;
  std::vector<int64_t> own_offsets_, in_use_;  // [step]
};

}  // namespace pytsm::grud
