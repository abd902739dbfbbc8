#include "cpu/filters.h"

#include <cmath>

#include "cpu/runs.h"
#include "cpu/tasks.h"

namespace pytsm::filters {
namespace {

using simd::Floats;
using simd::Ints;

class Worker {
 public:
  Worker(const Problem& problem, const Runs& runs)
      : problem_(problem),
        most_steps_(runs.most_steps),
        found_(problem.stored, runs, {problem.variables, size_t(problem.slots)}),
        signal_(2 * most_steps_) {}

  void run(Run rows) {
    const int64_t steps = problem_.stored.lengths[rows.back()];
    found_.gather(problem_.stored.firsts[rows.back()], steps);
    for (int64_t slot = 0; slot < problem_.slots; ++slot) {
      fill_signal(slot, steps);
      for (int64_t bank = 0; bank < problem_.banks; ++bank) {
        if (problem_.reads[bank] != slot) continue;
        for (int64_t filter = 0; filter < kFilters; filter += simd::kLanes) {
          count_responses(rows, bank, filter);
        }
      }
    }
  }

 private:
  // The first half of `signal_` stays zero, for the taps that reach back before the first step.
  float* signal() { return signal_.data() + most_steps_; }

  void fill_signal(int64_t slot, int64_t steps) {
    float value = 0;
    for (int64_t step = 0, entry = found_.begin(slot); step < steps; ++step) {
      for (; entry < found_.end(slot) && found_[entry].step == step; ++entry) {
        value = found_[entry].value - problem_.centers[slot];
      }
      signal()[step] = value;
    }
  }

  // One vector of neighbouring filters of a bank.
  void count_responses(Run rows, int64_t bank, int64_t filter) {
    Floats weights[kTaps], thresholds[kThresholds];
    const float* taps[kTaps];
    const int64_t dilation = std::min(problem_.dilations[bank], most_steps_);
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      weights[tap] = simd::load(problem_.weights + (bank * kTaps + tap) * kFilters + filter);
      taps[tap] = signal() - std::min(tap * dilation, most_steps_);
    }
    const int64_t place = bank * kThresholds * kFilters + filter;
    for (int64_t i = 0; i < kThresholds; ++i) {
      thresholds[i] = simd::load(problem_.thresholds + place + i * kFilters);
    }

    Ints counts[kThresholds] = {};
    const int64_t skipped = problem_.skips[bank];
    int64_t step = skipped;
    for (const int64_t row : rows) {
      for (const int64_t length = problem_.stored.lengths[row]; step < length; ++step) {
        Floats response{};
        for (int64_t tap = 0; tap < kTaps; ++tap) response += weights[tap] * taps[tap][step];
        for (int64_t i = 0; i < kThresholds; ++i) {
          counts[i] = response > thresholds[i] ? counts[i] + 1 : counts[i];
        }
      }
      const float steps = step > skipped ? float(step - skipped) : NAN;
      for (int64_t i = 0; i < kThresholds; ++i) {
        simd::store(problem_.shares + row * problem_.stride + place + i * kFilters,
                    __builtin_convertvector(counts[i], Floats) / steps);
      }
    }
  }

  const Problem& problem_;
  int64_t most_steps_;
  Measurements found_;
  std::vector<float> signal_;
};

}  // namespace

void run(const Problem& problem, int threads) {
  const Runs runs(problem.stored, threads);
  run_tasks<Worker>(runs.runs, threads, problem, runs);
}

}  // namespace pytsm::filters
