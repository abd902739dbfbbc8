// The runs that can still be among one query's hits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <queue>
#include <tuple>
#include <vector>

#include "cpu/find_exact.h"

namespace pytsm::find {

struct Contender {
  int64_t series, first;
  double lower, upper;  // its distance lies between them; equal once it is measured exactly
};

// A bound on the distance of the k-th hit, from runs that are seen in order of series and step.
//
// Hits are chosen best first, and each rules out the runs that it overlaps. Take k witnesses so far
// apart that no run overlaps two of them. Each hit then rules out at most one, so the k-th hit is
// no farther than the worst witness.
class Witnesses {
 public:
  explicit Witnesses(const Problem& problem)
      : k_(problem.k), apart_(problem.collapse ? 2 * problem.length - 1 : 1) {}

  double bound() const { return bound_; }

  void see(const Contender& run) {
    if (run.series != latest_.series || run.first - latest_.first >= apart_) {
      if (latest_.series >= 0) earlier_.push(latest_.upper);
      if (std::ssize(earlier_) == k_) earlier_.pop();
    } else if (run.upper >= latest_.upper) {
      return;
    }
    latest_ = run;
    if (std::ssize(earlier_) == k_ - 1) {
      bound_ = std::min(bound_, std::max(run.upper, k_ > 1 ? earlier_.top() : 0));
    }
  }

 private:
  int64_t k_, apart_;
  std::priority_queue<double> earlier_;  // the best k - 1 witnesses before the latest
  Contender latest_{-1, 0, 0, 0};
  double bound_ = INFINITY;
};

// Runs must be offered in order of series and step, since the earlier of two equal runs wins.
class Contenders {
 public:
  Contenders(const Problem& problem, const ExactQuery& query, const StopFlag& stop)
      : problem_(problem),
        query_(query),
        stop_(stop),
        witnesses_(problem),
        capacity_(std::max<int64_t>(4096, 8 * problem.k * problem.length)) {}

  // A later run must be nearer than this to count.
  double bound() const { return witnesses_.bound(); }
  const std::vector<Contender>& runs() const { return runs_; }

  void offer(const Contender& run) {
    keep_if_near(run);
    if (std::ssize(runs_) < capacity_) return;
    drop_beyond(bound());
    if (std::ssize(runs_) > capacity_ / 2) measure();  // they are tied, or nearly so
    capacity_ = std::max<int64_t>(capacity_, 2 * runs_.size());
  }

  // Takes another thread's runs. Only `finish` may follow.
  void absorb(const Contenders& other) {
    const int64_t own = runs_.size();
    runs_.insert(runs_.end(), other.runs_.begin(), other.runs_.end());
    std::inplace_merge(runs_.begin(), runs_.begin() + own, runs_.end(), [](auto& a, auto& b) {
      return std::tie(a.series, a.first) < std::tie(b.series, b.first);
    });
  }

  // Leaves the runs that can be hits, with exact distances of at most `limit`.
  void finish(double limit) {
    drop_beyond(limit);
    review();
    measure();
    drop_beyond(limit);
  }

 private:
  void keep_if_near(const Contender& run) {
    if (!(run.lower < bound())) return;
    runs_.push_back(run);
    witnesses_.see(run);
  }

  void drop_beyond(double limit) {
    std::erase_if(runs_, [&](const Contender& run) { return run.lower > limit; });
  }

  // Chooses the witnesses afresh.
  void review() {
    std::vector<Contender> offered;
    offered.swap(runs_);
    witnesses_ = Witnesses(problem_);
    for (const Contender& run : offered) keep_if_near(run);
    drop_beyond(bound());
  }

  void measure() {
    Signal scratch(problem_.length);
    const Contender* previous = nullptr;
    int64_t flat_until = 0;  // the steps from the previous run's first to this one are all equal
    for (Contender& run : runs_) {
      if (stop_) return;
      const bool follows = previous && run.first == previous->first + 1;
      const int64_t last = run.first + problem_.length - 1;
      flat_until = follows ? std::max(flat_until, previous->first) : run.first;
      while (follows && flat_until < last && equals_next(flat_until)) ++flat_until;
      if (follows && flat_until == last) {  // a stuck sensor gives the same run many times over
        run.lower = run.upper = previous->lower;
      } else if (run.lower != run.upper) {
        run.lower = run.upper = query_.distance(problem_, run.first, scratch);
      }
      previous = &run;
    }
    review();
  }

  bool equals_next(int64_t step) const {
    const float* row = problem_.table + step * problem_.width;
    return std::all_of(problem_.columns, problem_.columns + problem_.variables, [&](int64_t at) {
      return std::memcmp(row + at, row + problem_.width + at, sizeof(float)) == 0;
    });
  }

  const Problem& problem_;
  const ExactQuery& query_;
  const StopFlag& stop_;
  Witnesses witnesses_;
  int64_t capacity_;
  std::vector<Contender> runs_;
};

}  // namespace pytsm::find
