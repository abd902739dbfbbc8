// Keeps a query's k nearest rows during a scan.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/hamming.h"

namespace pytsm::hamming {

// Distances are small integers, so a histogram does a heap's job in constant time a hit. Rows at
// one distance must come in ascending order: a tie for last place then never gets in.
class Selection {
 public:
  Selection(int64_t k, int limit) : k_(k), limit_(limit), counts_(limit + 1) {
    hits_.reserve(std::min<int64_t>(4 * k + 64, 1024));
  }

  // Only a row nearer than this can still be among the k nearest.
  int limit() const { return limit_; }

  void add(int distance, int64_t row) {
    if (hits_.size() == hits_.capacity()) [[unlikely]]
      drop_beaten();
    hits_.push_back(make_hit(distance, row));
    ++counts_[distance];
    for (++nearer_; nearer_ >= k_;) nearer_ -= counts_[--limit_];
  }

  void add_later_rows(const Selection& later) {
    for (const Hit hit : later.hits_) {
      if (distance_of(hit) < limit_) add(distance_of(hit), row_of(hit));
    }
  }

  // A counting sort, which uses up the histogram.
  std::vector<Hit> sorted() && {
    const int64_t size = std::min(k_, nearer_ + counts_[limit_]);
    std::exclusive_scan(counts_.begin(), counts_.end(), counts_.begin(), int64_t{0});
    std::vector<Hit> result(size + 1);  // the spare place takes what is beaten
    for (const Hit hit : hits_) result[std::min(counts_[distance_of(hit)]++, size)] = hit;
    result.pop_back();
    return result;
  }

 private:
  [[gnu::noinline]] void drop_beaten() {
    if (int64_t(hits_.size()) < 4 * k_) return;  // at most 2k survive
    size_t kept = 0;
    for (const Hit hit : hits_) {
      hits_[kept] = hit;
      kept += distance_of(hit) <= limit_;
    }
    hits_.resize(kept);
  }

  int64_t k_, nearer_ = 0;  // nearer_ counts the hits below the limit, and stays below k
  int limit_;
  std::vector<int64_t> counts_;
  std::vector<Hit> hits_;
};

}  // namespace pytsm::hamming
