// The distance from a query to one run, in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "cpu/find.h"
#include "cpu/simd.h"

namespace pytsm::find {

// One variable of a run or a query, padded with NaN to whole vectors.
class Signal {
 public:
  struct Sum {
    double total = 0, count = 0;
  };

  explicit Signal(int64_t length)
      : length_(length), values_((length + kLanes - 1) / kLanes * kLanes, NAN) {}

  double operator[](int64_t step) const { return values_[step]; }

  void read(const float* from, int64_t stride) {
    if (stride == 1) {
      std::copy_n(from, length_, values_.begin());
    } else {
      for (int64_t step = 0; step < length_; ++step) values_[step] = from[step * stride];
    }
  }

  // NaN if nothing is observed. The sum of a constant is exact, and so is its mean.
  double mean() const {
    const Sum sum = sum_observed([&](int64_t at) { return load(at); });
    return sum.total / sum.count;
  }

  Sum squared_deviations(double center) const {
    return sum_observed([&](int64_t at) { return square(load(at) - center); });
  }

  // To a mean of 0 and a standard deviation of 1. A constant becomes 0.
  void normalise() {
    const double center = mean();
    const Sum squares = squared_deviations(center);
    const double weight = squares.total > 0 ? std::sqrt(squares.count / squares.total) : 0;
    for (double& value : values_) value = (value - center) * weight;
  }

  // Over the steps that both observe.
  Sum squared_differences(const Signal& other) const {
    return sum_observed([&](int64_t at) { return square(load(at) - other.load(at)); });
  }

 private:
  static constexpr int kLanes = simd::kLanes / 2;
  typedef double Doubles __attribute__((vector_size(8 * kLanes)));

  static Doubles square(Doubles value) { return value * value; }

  Doubles load(int64_t at) const {
    Doubles value;
    std::memcpy(&value, &values_[at], sizeof value);
    return value;
  }

  template <class Term>
  Sum sum_observed(Term term) const {
    const Doubles zero{}, one = zero + 1;
    Doubles total{}, count{};
    for (int64_t at = 0; at < length_; at += kLanes) {
      const Doubles value = term(at);
      total += value == value ? value : zero;
      count += value == value ? one : zero;
    }
    Sum sum;
    for (int lane = 0; lane < kLanes; ++lane) {
      sum.total += total[lane];
      sum.count += count[lane];
    }
    return sum;
  }

  int64_t length_;
  std::vector<double> values_;
};

// A query as the exact distance reads it.
struct ExactQuery {
  std::vector<Signal> signals;  // one a variable; normalised if shapes are compared
  double cells = 0;             // how many it observes

  ExactQuery() = default;
  ExactQuery(const Problem& problem, int64_t query)
      : signals(problem.variables, Signal(problem.length)) {
    const float* values = problem.values + query * problem.variables * problem.length;
    for (Signal& signal : signals) {
      signal.read(values, 1);
      if (!problem.weights) signal.normalise();
      cells += signal.squared_deviations(0).count;
      values += problem.length;
    }
  }

  // NaN if the run at `first` shares under half of the query's cells. `run` is scratch memory.
  double distance(const Problem& problem, int64_t first, Signal& run) const {
    double total = 0, shared = 0;
    for (int64_t variable = 0; variable < problem.variables; ++variable) {
      run.read(problem.table + first * problem.width + problem.columns[variable], problem.width);
      if (!problem.weights) run.normalise();
      const Signal::Sum sum = run.squared_differences(signals[variable]);
      const double weight = problem.weights ? problem.weights[variable] : 1;
      total += sum.total * weight * weight;
      shared += sum.count;
    }
    return 2 * shared >= cells ? std::sqrt(total * (cells / shared)) : NAN;
  }
};

}  // namespace pytsm::find
