// Reads stored rows for the running summaries. Rows that share a first step form a run, whose
// measurements are gathered once, variable by variable.
#pragma once

#include <algorithm>
#include <bit>
#include <memory>
#include <numeric>
#include <span>
#include <tuple>
#include <vector>

#include "cpu/simd.h"
#include "cpu/stored_rows.h"

namespace pytsm {

// The numbers of rows that share a first step, from the earliest prediction time to the latest.
using Run = std::span<const int64_t>;

// Uninitialised memory, of which only the pages that are used are ever touched.
template <class T>
std::unique_ptr<T[]> uninitialised(int64_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

struct Runs {
  std::vector<int64_t> order;
  std::vector<Run> runs;
  int64_t most_steps = 0, most_cells = 0;  // of any one run

  Runs(const StoredRows& stored, int threads) : order(stored.rows) {
    const auto earlier = [&](int64_t a, int64_t b) {
      return std::tie(stored.firsts[a], stored.lengths[a], stored.waits[a]) <
             std::tie(stored.firsts[b], stored.lengths[b], stored.waits[b]);
    };
    std::iota(order.begin(), order.end(), 0);
    if (!std::is_sorted(order.begin(), order.end(), earlier)) {
      std::sort(order.begin(), order.end(), earlier);
    }

    // One very long series is cut into a run for each thread.
    const int64_t most_rows = std::max<int64_t>(4096, stored.rows / std::max(threads, 1) + 1);
    for (int64_t begin = 0, end = 0; begin < stored.rows; begin = end) {
      const int64_t first = stored.firsts[order[begin]];
      while (end < stored.rows && end - begin < most_rows && stored.firsts[order[end]] == first) {
        ++end;
      }
      runs.emplace_back(order.data() + begin, end - begin);
      const int64_t steps = stored.lengths[order[end - 1]];
      if (steps == 0) continue;
      most_steps = std::max(most_steps, steps);
      most_cells = std::max(most_cells,
                            stored.table ? steps * stored.variables
                                         : stored.offsets[first + steps] - stored.offsets[first]);
    }
  }
};

// The measurements of one run. Each wanted variable has a slot, and slot s holds the entries from
// begin(s) to end(s), in order of time.
class Measurements {
 public:
  struct Entry {
    int32_t step;  // counted from the run's first
    float value;
  };

  Measurements(const StoredRows& stored, const Runs& runs, std::span<const int64_t> wanted)
      : stored_(stored),
        slots_(stored.variables, wanted.size()),  // a spare last slot takes the other variables
        bounds_(wanted.size() + 3),
        found_(uninitialised<Found>(runs.most_cells)),
        entries_(uninitialised<Entry>(runs.most_cells)) {
    for (size_t slot = 0; slot < wanted.size(); ++slot) slots_[wanted[slot]] = slot;
  }

  void gather(int64_t first, int64_t steps) {
    std::fill(bounds_.begin(), bounds_.end(), 0);
    Found* end = found_.get();
    const auto add = [&](int32_t step, int64_t column, float value) {
      *end++ = {slots_[column], {step, value}};
      ++bounds_[slots_[column] + 2];
    };
    for (int32_t step = 0; step < steps; ++step) {
      if (stored_.table) {
        read_dense(first + step, [&](int64_t column, float value) { add(step, column, value); });
        continue;
      }
      for (int64_t i = stored_.offsets[first + step]; i < stored_.offsets[first + step + 1]; ++i) {
        const float value = stored_.values[i];
        if (value == value) add(step, stored_.columns[i], value);
      }
    }
    // A counting sort: bounds_[s + 1] moves from the beginning of slot s to its end.
    std::partial_sum(bounds_.begin(), bounds_.end(), bounds_.begin());
    for (const Found* found = found_.get(); found != end; ++found) {
      entries_[bounds_[found->slot + 1]++] = found->entry;
    }
  }

  int64_t begin(int64_t slot) const { return bounds_[slot]; }
  int64_t end(int64_t slot) const { return bounds_[slot + 1]; }
  const Entry& operator[](int64_t place) const { return entries_[place]; }

 private:
  struct Found {
    int32_t slot;
    Entry entry;
  };

  void read_dense(int64_t step, auto&& add) const {
    const float* cells = stored_.table + step * stored_.variables;
    for (int64_t column = 0; column < stored_.variables; column += simd::kLanes) {
      const int64_t left = stored_.variables - column;
      const simd::Floats values = simd::load_first(cells + column, left);
      uint64_t seen = simd::nonzero_bits(values == values ? simd::splat(1.f) : simd::Floats{});
      if (left < simd::kLanes) seen &= (uint64_t{1} << left) - 1;
      for (; seen; seen &= seen - 1) {
        const int64_t found = column + std::countr_zero(seen);
        add(found, cells[found]);
      }
    }
  }

  const StoredRows& stored_;
  std::vector<int32_t> slots_;
  std::vector<int64_t> bounds_;
  std::unique_ptr<Found[]> found_;
  std::unique_ptr<Entry[]> entries_;
};

}  // namespace pytsm
