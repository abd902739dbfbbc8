// How GRU-D's work is divided. Each thread takes whole rows, so threads never wait for each other
// between steps. It walks a slab of rows, longest first, through time; the rows still running at a
// step are then always the first few, and padding costs nothing. Products that do not depend on the
// state are taken over a chunk of several steps at once, which keeps their tiles full.
//
// Where a few rows meet large weights, each thread would mostly wait for those weights. One thread
// then walks all the rows, and the others join it for the products, each on its own columns.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/grud.h"
#include "cpu/matmul.h"
#include "cpu/threads.h"
#include "cpu/workspace.h"

namespace pytsm::grud {

inline constexpr int64_t kSlabRows = 48;
inline constexpr int64_t kChunkRows = 96;  // a chunk's rows, summed over its steps

using Slab = std::span<const int64_t>;

// Steps [begin, begin + count) of a slab. Step begin + i is rows [first[i], first[i + 1]) of the
// chunk's matrices. `saved` holds all chunks one after another, this one from row `offset` on.
struct Chunk {
  int64_t offset, begin = 0, count = 0;
  int64_t first[kChunkRows + 1] = {};

  int64_t rows() const { return first[count]; }
  int64_t running(int64_t i) const { return first[i + 1] - first[i]; }

  // Moves to the steps that follow, or returns false at the slab's end.
  bool advance(const Inputs& inputs, Slab slab) {
    offset += rows();
    begin += count;
    for (count = 0;; ++count) {
      const int64_t running = running_at(inputs, slab, begin + count);
      if (running == 0 || rows() + running > kChunkRows) return count > 0;
      first[count + 1] = rows() + running;
    }
  }

  // Moves to the steps before `begin`, or returns false at step 0.
  bool retreat(const Inputs& inputs, Slab slab) {
    const int64_t end = begin;
    for (int64_t rows = 0; begin > 0; --begin) {
      rows += running_at(inputs, slab, begin - 1);
      if (rows > kChunkRows) break;
    }
    for (count = 0; begin + count < end; ++count) {
      first[count + 1] = rows() + running_at(inputs, slab, begin + count);
    }
    offset -= rows();
    return count > 0;
  }

 private:
  static int64_t running_at(const Inputs& inputs, Slab slab, int64_t step) {
    const auto is_running = [&](int64_t row) { return inputs.length(row) > step; };
    return std::partition_point(slab.begin(), slab.end(), is_running) - slab.begin();
  }
};

inline std::vector<int64_t> longest_first(const Inputs& inputs) {
  std::vector<int64_t> order(inputs.batch);
  std::iota(order.begin(), order.end(), 0);
  if (inputs.lengths) {
    std::stable_sort(order.begin(), order.end(),
                     [&](int64_t a, int64_t b) { return inputs.lengths[a] > inputs.lengths[b]; });
  }
  return order;
}

inline bool splits_columns(const Inputs& inputs, int threads) {
  constexpr int64_t kLeastSize = 320, kWeightsPerRow = 300'000;  // measured break-even points
  const int64_t rows = 3 * inputs.size * inputs.size / kWeightsPerRow;
  return threads > 1 && inputs.size >= kLeastSize && inputs.batch <= threads * rows;
}

// A thread pays for its start and for its own copy of the gradients only from some size on.
inline int worthwhile_shares(const Inputs& inputs, int threads) {
  constexpr double kLeastMultiplyAdds = 200'000;
  if (splits_columns(inputs, threads)) return 1;
  const double work = 3.0 * inputs.real_steps() * inputs.size * (inputs.features() + inputs.size);
  return std::max(1.0, std::min({1.0 * threads, 1.0 * inputs.batch, work / kLeastMultiplyAdds}));
}

// A fixed division of the rows into shares, so that sums over rows repeat exactly from run to run.
class Plan {
 public:
  Plan(const Inputs& inputs, int shares, int threads)
      : inputs_(inputs),
        splits_columns_(shares == 1 && splits_columns(inputs, threads)),
        threads_(shares > 1 || splits_columns_ ? threads : 1),
        shares_(shares),
        offsets_(shares + 1) {
    const auto loads = offsets_.begin() + 1;
    for (const int64_t row : longest_first(inputs)) {
      // Equal rows go in blocks, which keeps the threads' writes to the output apart.
      const auto load = inputs.lengths ? std::min_element(loads, offsets_.end())
                                       : loads + row * shares / inputs.batch;
      *load += inputs.length(row);
      shares_[load - loads].push_back(row);
    }
    std::partial_sum(loads, offsets_.end(), loads);
  }

  // Below this width, rounding the factors to bfloat16 costs most of what it saves.
  Precision precision() const {
    constexpr int64_t kLeastSize = 32;
    return inputs_.bfloat16 && inputs_.size >= kLeastSize && has_fast_pairs() ? Precision::kPairs
                                                                              : Precision::kFloats;
  }
  int shares() const { return shares_.size(); }
  int64_t real_steps() const { return offsets_.back(); }

  // Calls work(thread, threads) on every thread, or on this one if no other is worth waking.
  template <class Work>
  void on_all_threads(Work work) const {
    parallel(threads_, [&](int thread, int threads) {
      [[maybe_unused]] const FlushDenormals flush;
      work(thread, threads);
    });
  }

  template <class Work>
  void for_each_share(Work work) const {
    if (splits_columns_) {
      [[maybe_unused]] const FlushDenormals flush;
      return work(0);
    }
    on_all_threads([&](int thread, int threads) {
      for (int share = thread; share < shares(); share += threads) work(share);
    });
  }

  // Calls product(first column, count) on whole panels of a result, from within a share's work.
  template <class Product>
  void for_columns(int64_t columns, Product product) const {
    if (!splits_columns_) return product(0, columns);
    on_all_threads([&](int thread, int threads) {
      const int64_t panels = round_up(columns, kPanel) / kPanel;
      const int64_t first = panels * thread / threads * kPanel;
      const int64_t last = std::min(columns, panels * (thread + 1) / threads * kPanel);
      if (first < last) product(first, last - first);
    });
  }

  // Calls visit(slab, its first row in `saved`, the row after its last).
  template <class Visit>
  void for_each_slab(int share, Visit visit) const {
    const Slab rows = shares_[share];
    const int64_t count = rows.size(), slabs = (count + kSlabRows - 1) / kSlabRows;
    for (int64_t i = 0, end = offsets_[share]; i < slabs; ++i) {
      const int64_t first = count * i / slabs, begin = end;
      const Slab slab = rows.subspan(first, count * (i + 1) / slabs - first);
      for (const int64_t row : slab) end += inputs_.length(row);
      visit(slab, begin, end);
    }
  }

 private:
  const Inputs& inputs_;
  const bool splits_columns_;
  const int threads_;
  std::vector<std::vector<int64_t>> shares_;
  std::vector<int64_t> offsets_;  // the real steps in all earlier shares
};

}  // namespace pytsm::grud
