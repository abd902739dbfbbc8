#include "cpu/running.h"

#include <cmath>

#include "cpu/runs.h"
#include "cpu/tasks.h"

namespace pytsm::running {
namespace {

constexpr float kUndefined = NAN;

struct Extremes {
  float low = INFINITY, high = -INFINITY;
  void add(float value) { low = std::min(low, value), high = std::max(high, value); }
};

// A variable's measurements from `begin` on. Those before `pivot` have their extremes up to the
// pivot in a table, and the others are in `newer`. So sliding costs a constant a measurement.
struct Window {
  int64_t begin, tabled, pivot, end;  // the table holds the entries from `tabled` to `pivot`
  Extremes newer;
};

// What is known of one variable after the entries from `begin` to `end`. Values and times count
// from the first measurement's, so that the sums do not cancel.
struct Totals {
  int64_t begin, end;
  double sum, squares, time_sum, time_squares, products;
  Extremes extremes;
};

class Worker {
 public:
  Worker(const Problem& problem, const Runs& runs)
      : problem_(problem),
        capacity_(runs.most_cells),
        found_(problem.stored, runs, {problem.variables, size_t(problem.slots)}),
        windows_used_(problem.slots),
        totals_(problem.slots),
        windows_(problem.slots * problem.windows),
        elapsed_(uninitialised<double>(runs.most_steps)),
        sums_(uninitialised<double>(capacity_)),
        lows_(uninitialised<float>(capacity_ * problem.windows)),
        highs_(uninitialised<float>(capacity_ * problem.windows)) {
    for (int64_t slot = 0; slot < problem.slots; ++slot) {
      for (int64_t i = problem.bounds[slot]; i < problem.bounds[slot + 1]; ++i) {
        const int64_t windowed = problem.statistics[i] - kOverall;
        if (windowed >= 0) windows_used_[slot] |= 1 << (windowed / kWindowed);
      }
    }
  }

  void run(Run rows) {
    const StoredRows& stored = problem_.stored;
    start(stored.firsts[rows.back()], stored.lengths[rows.back()]);
    for (const int64_t row : rows) {
      const int64_t length = stored.lengths[row];
      const double now = (length ? elapsed_[length - 1] : 0) + stored.waits[row];
      float* const features = problem_.features + row * problem_.stride;
      for (int64_t slot = 0; slot < problem_.slots; ++slot) {
        float results[kOverall + kMostWindows * kWindowed];
        advance(slot, length);
        describe(totals_[slot], now, results);
        for (unsigned used = windows_used_[slot]; used; used &= used - 1) {
          const int window = std::countr_zero(used);
          describe_window(slot, window, now, results + kOverall + window * kWindowed);
        }
        for (int64_t i = problem_.bounds[slot]; i < problem_.bounds[slot + 1]; ++i) {
          features[i] = results[problem_.statistics[i]];
        }
      }
    }
  }

 private:
  double time_of(int64_t entry) const { return elapsed_[found_[entry].step]; }

  void start(int64_t first, int64_t steps) {
    const StoredRows& stored = problem_.stored;
    for (int64_t step = 0; step < steps; ++step) {
      // Unsigned, because 300 years of nanoseconds do not fit a signed difference.
      const double ticks =
          stored.whole_ticks
              ? uint64_t(stored.whole_ticks[first + step]) - uint64_t(stored.whole_ticks[first])
              : stored.real_ticks[first + step] - stored.real_ticks[first];
      elapsed_[step] = ticks / stored.ticks_per_unit;
    }
    found_.gather(first, steps);
    for (int64_t slot = 0; slot < problem_.slots; ++slot) {
      const int64_t begin = found_.begin(slot);
      totals_[slot] = {begin, begin, 0, 0, 0, 0, 0, {}};
      std::fill_n(windows_.begin() + slot * problem_.windows, problem_.windows,
                  Window{begin, begin, begin, begin, {}});
    }
  }

  // Takes in a variable's measurements at the run's first `length` steps.
  void advance(int64_t slot, int64_t length) {
    const int64_t stop = found_.end(slot);
    if (totals_[slot].end == stop || found_[totals_[slot].end].step >= length) return;
    Totals totals = totals_[slot];
    const double first = found_[totals.begin].value, first_time = time_of(totals.begin);
    for (; totals.end < stop && found_[totals.end].step < length; ++totals.end) {
      const double value = found_[totals.end].value - first;
      const double time = time_of(totals.end) - first_time;
      sums_[totals.end] = totals.sum;  // of the entries before this one
      totals.sum += value;
      totals.squares += value * value;
      totals.time_sum += time;
      totals.time_squares += time * time;
      totals.products += time * value;
      totals.extremes.add(found_[totals.end].value);
    }
    totals_[slot] = totals;
  }

  void describe(const Totals& totals, double now, float* results) const {
    const double count = totals.end - totals.begin;
    std::fill_n(results, kOverall, kUndefined);
    results[kCount] = count;
    if (count == 0) return;
    const float first = found_[totals.begin].value, last = found_[totals.end - 1].value;
    const double mean = totals.sum / count;
    results[kLast] = last;
    results[kSinceLast] = now - time_of(totals.end - 1);
    results[kMean] = first + mean;
    results[kMin] = totals.extremes.low;
    results[kMax] = totals.extremes.high;
    results[kFirst] = first;
    results[kSinceFirst] = now - time_of(totals.begin);
    if (count == 1) return;
    results[kChange] = last - found_[totals.end - 2].value;
    results[kStd] = std::sqrt(std::max(totals.squares - mean * totals.sum, 0.) / (count - 1));
    const double spread = totals.time_squares - totals.time_sum * totals.time_sum / count;
    if (spread > 0) results[kTrend] = (totals.products - totals.time_sum * mean) / spread;
  }

  void describe_window(int64_t slot, int which, double now, float* results) {
    const Totals& totals = totals_[slot];
    Window& window = windows_[slot * problem_.windows + which];
    const auto inside = [&](int64_t entry) { return now - time_of(entry) < problem_.spans[which]; };
    while (window.begin < totals.end && !inside(window.begin)) ++window.begin;
    while (window.begin > totals.begin && inside(window.begin - 1)) --window.begin;

    const int64_t count = totals.end - window.begin, count_before = window.begin - totals.begin;
    std::fill_n(results, kWindowed, kUndefined);
    results[kWindowCount] = count;
    if (totals.end == totals.begin) return;
    const double first = found_[totals.begin].value;
    const double sum_before = count ? sums_[window.begin] : totals.sum;
    if (count_before) results[kMeanBefore] = first + sum_before / count_before;
    if (count == 0) return;
    results[kWindowMean] = first + (totals.sum - sum_before) / count;

    float* const lows = lows_.get() + which * capacity_;
    float* const highs = highs_.get() + which * capacity_;
    if (window.begin >= window.pivot || window.begin < window.tabled) {
      Extremes older;
      for (int64_t entry = totals.end - 1; entry >= window.begin; --entry) {
        older.add(found_[entry].value);
        lows[entry] = older.low, highs[entry] = older.high;
      }
      window = {window.begin, window.begin, totals.end, totals.end, {}};
    }
    for (; window.end < totals.end; ++window.end) window.newer.add(found_[window.end].value);
    results[kWindowMin] = std::min(lows[window.begin], window.newer.low);
    results[kWindowMax] = std::max(highs[window.begin], window.newer.high);
  }

  const Problem& problem_;
  int64_t capacity_;
  Measurements found_;
  std::vector<unsigned> windows_used_;     // [slots]: a bit for each window
  std::vector<Totals> totals_;             // [slots]
  std::vector<Window> windows_;            // [slots, windows]
  std::unique_ptr<double[]> elapsed_;      // [steps]
  std::unique_ptr<double[]> sums_;         // [entries]
  std::unique_ptr<float[]> lows_, highs_;  // [windows, entries]
};

}  // namespace

void run(const Problem& problem, int threads) {
  const Runs runs(problem.stored, threads);
  run_tasks<Worker>(runs.runs, threads, problem, runs);
}

}  // namespace pytsm::running
