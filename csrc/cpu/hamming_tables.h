// Multi-index hashing (Norouzi, Punjani and Fleet, 2012): exact search without a scan.
//
// With m tables, step j opens the buckets of table j % m whose key is j / m bits from the query's.
// The keys share no bit, so a code that steps 0 to j all missed is more than j bits away. The
// search ends with the step that reaches the distance of the k-th hit.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/hamming_scan.h"

namespace pytsm::hamming {

inline uint32_t key_of(const uint8_t* code, int width, Key key) {
  const int at = std::clamp(key.first_bit / 8, 0, std::max(width - 8, 0));
  return load_word(code + at, width) >> (key.first_bit - 8 * at) & low_bits(key.bits);
}

// One query's search through the tables of one segment after another.
template <int kWidth>
class Prober {
 public:
  Prober(const Search& search, int64_t index)
      : query_(search, index),
        distance_(query_.code, search.width),
        k_(search.k),
        bound_(make_hit(search.radius + 1, 0)) {}

  // Returns false, keeping what it has found, when the segment would take over `budget` cycles.
  bool probe(const Segment& segment, double budget) {
    for (int table = 0; table < segment.table_count; ++table) {
      keys_[table] = key_of(query_.code, width(), segment.tables[table].key);
    }
    spent_ = 0;
    for (int step = 0; step < limit(segment.first_row); ++step) {
      const int bits = segment.tables[step % segment.table_count].key.bits;
      const int flips = step / segment.table_count;
      if (flips > bits) break;  // that table has been read whole
      // Until the end is in sight, risk only a little on the chance that near rows turn up.
      if (spent_ + expected_cost(segment, step) > budget * kRiskedShare) {
        double rest = 0;
        for (int later = step; later < limit(segment.first_row) && rest <= budget; ++later) {
          rest += expected_cost(segment, later);
        }
        if (rest > budget) return false;
      }
      if (!read_step(segment, step, budget)) return false;
    }
    return true;
  }

  std::vector<Hit> sorted() && {
    std::sort(heap_.begin(), heap_.end());
    return std::move(heap_);
  }

 private:
  struct Bucket {
    uint32_t begin, end;
  };

  static constexpr double kRiskedShare = 0.1;
  static constexpr double kBucketCycles = 200, kByteCycles = 0.25, kCandidateCycles = 100;
  static constexpr int kRowsAtOnce = 16, kBucketsAtOnce = 1024, kBucketsAhead = 12;
  static constexpr int64_t kBytesAhead = 1024;

  int width() const { return distance_.width(); }

  // Rows from `row` on must be nearer than this to get in.
  int limit(int64_t row) const { return distance_of(bound_) + (row < row_of(bound_)); }

  double expected_cost(const Segment& segment, int step) const {
    const int bits = segment.tables[step % segment.table_count].key.bits;
    double buckets = 1;
    for (int i = 0; i < step / segment.table_count; ++i) buckets *= double(bits - i) / (i + 1);
    return buckets * (kBucketCycles + kByteCycles * width() * segment.count / (1 << bits));
  }

  bool read_step(const Segment& segment, int step, double budget) {
    const int index = step % segment.table_count;
    const Table& table = segment.tables[index];
    const uint64_t key_count = 1ull << table.key.bits;
    for (uint64_t flipped = low_bits(step / segment.table_count); flipped < key_count;) {
      Bucket buckets[kBucketsAtOnce];
      int count = 0;
      for (; count < kBucketsAtOnce && flipped < key_count; flipped = next_pattern(flipped)) {
        const uint32_t* start = table.starts + (keys_[index] ^ flipped);
        const uint32_t end = std::min<int64_t>(start[1], segment.count);
        buckets[count++] = {std::min(start[0], end), end};
      }
      for (int i = 0, fetched = 0; i < count; ++i) {
        while (fetched < count && fetched <= i + kBucketsAhead) {
          const auto [begin, end] = buckets[fetched++];
          const int64_t bytes = int64_t(end - begin) * width();
          prefetch(table.codes + int64_t(begin) * width(),
                   std::min(bytes + kCacheLine, kBytesAhead));
        }
        if (!read_bucket(segment, step, buckets[i], budget)) return false;
      }
    }
    return true;
  }

  // The next larger number with as many bits set.
  static uint64_t next_pattern(uint64_t pattern) {
    if (!pattern) return ~0ull;
    const uint64_t carried = pattern + (pattern & -pattern);
    return carried | (pattern ^ carried) >> (std::countr_zero(pattern) + 2);
  }

  bool read_bucket(const Segment& segment, int step, Bucket bucket, double budget) {
    const Table& table = segment.tables[step % segment.table_count];
    spent_ += kBucketCycles;
    // Rows ascend within a bucket, so one tie that comes too late shuts out all the rest.
    int nearer_than = limit(segment.first_row);
    for (int64_t first = bucket.begin; first < bucket.end && nearer_than > step;
         first += kRowsAtOnce) {
      if ((spent_ += kByteCycles * kRowsAtOnce * width()) > budget) return false;
      const uint8_t* codes = table.codes + first * width();
      uint64_t mask = low_bits(std::min<int64_t>(bucket.end - first, kRowsAtOnce));
      if (first + kRowsAtOnce + distance_.kSpareRows <= segment.count) {
        mask &= distance_.template nearer<kRowsAtOnce>(codes, nearer_than);
      }
      for (; mask; mask &= mask - 1) {
        const int i = std::countr_zero(mask);
        const uint8_t* code = codes + i * width();
        const int found = distance_(code);
        if (found >= nearer_than || first_step(segment, code) != step) continue;
        spent_ += kCandidateCycles;
        const int64_t row = table.rows[first + i];
        if (row >= segment.count) continue;
        const Hit hit = make_hit(found, segment.first_row + row);
        const bool live = !segment.live || segment.live[row / 8] >> row % 8 & 1;
        if (hit < bound_ && live && query_.admits(segment, row)) add(hit);
        nearer_than = limit(segment.first_row + row);
      }
    }
    return true;
  }

  // A code stands in every table, and counts only at the step that meets it first.
  int first_step(const Segment& segment, const uint8_t* code) const {
    int first = INT32_MAX;
    for (int table = 0; table < segment.table_count; ++table) {
      const uint32_t key = key_of(code, width(), segment.tables[table].key);
      first = std::min(first, std::popcount(key ^ keys_[table]) * segment.table_count + table);
    }
    return first;
  }

  void add(Hit hit) {
    if (int64_t(heap_.size()) == k_) {
      std::pop_heap(heap_.begin(), heap_.end());
      heap_.back() = hit;
      std::push_heap(heap_.begin(), heap_.end());
    } else {
      heap_.push_back(hit);
      if (int64_t(heap_.size()) < k_) return;
      std::make_heap(heap_.begin(), heap_.end());
    }
    bound_ = heap_.front();
  }

  Query query_;
  Distance<kWidth> distance_;
  int64_t k_;
  Hit bound_;  // only a smaller hit gets in
  std::vector<Hit> heap_;
  uint32_t keys_[kMaxTables];
  double spent_ = 0;
};

}  // namespace pytsm::hamming
