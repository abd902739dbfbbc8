// Keeps a query's k nearest rows during a scan.
#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/hamming.h"

namespace pytsm::hamming {

// Distances are small integers, so a histogram does a heap's job in constant time a hit. Rows at
// one distance must come in ascending order: a tie for last place then loses to the earlier row.
class Selection {
 public:
  Selection(int64_t k, int limit) : k_(k), limit_(limit), counts_(limit + 1) {}

  // Only a row nearer than this can still be among the k nearest.
  int limit() const { return limit_; }

  // Keeps those of hit(0), hit(1) ... that are below the limit, without a branch on any.
  template <class Source>
  [[gnu::always_inline]] void offer(int64_t count, Source hit) {
    if (size_ + count > capacity_) [[unlikely]]
      make_room(count);
    Hit *const first = hits_.get() + size_, *end = first;
    const Hit bound = make_hit(limit_, 0);
    for (int64_t i = 0; i < count; ++i) end += (*end = hit(i)) < bound;
    int64_t* counts = counts_.data();
    for (const Hit* kept = first; kept < end; ++kept) ++counts[distance_of(*kept)];
    size_ += end - first;
    for (nearer_ += end - first; nearer_ >= k_;) nearer_ -= counts[--limit_];
  }

  void add_later_rows(const Selection& later) {
    offer(later.size_, [&](int64_t i) { return later.hits_[i]; });
  }

  // A counting sort, which uses up the histogram.
  std::vector<Hit> sorted() && {
    drop_beaten();
    const int64_t size = std::min(k_, size_);
    std::exclusive_scan(counts_.begin(), counts_.end(), counts_.begin(), int64_t{0});
    std::vector<Hit> result(size_);
    for (const Hit hit : std::span(hits_.get(), size_)) result[counts_[distance_of(hit)]++] = hit;
    result.resize(size);
    return result;
  }

 private:
  void drop_beaten() {
    Hit* end = hits_.get();
    const Hit bound = make_hit(limit_ + 1, 0);
    for (const Hit hit : std::span(hits_.get(), size_)) end += (*end = hit) < bound;
    size_ = end - hits_.get();
  }

  [[gnu::noinline]] void make_room(int64_t count) {
    if (size_ > k_) drop_beaten();
    if (3 * size_ / 2 + count <= capacity_) return;
    capacity_ = 2 * size_ + count + std::min<int64_t>(3 * k_, 4096) + 64;
    auto larger = std::unique_ptr<Hit[]>(new Hit[capacity_]);
    std::copy_n(hits_.get(), size_, larger.get());
    hits_ = std::move(larger);
  }

  int64_t k_, nearer_ = 0;  // nearer_ counts the hits below the limit, and stays below k
  int limit_;
  std::vector<int64_t> counts_;
  std::unique_ptr<Hit[]> hits_;
  int64_t size_ = 0, capacity_ = 0;
};

}  // namespace pytsm::hamming
