// The linear scan: a stretch of one segment against a group of queries, with the filters inside.
#pragma once

#include <optional>
#include <span>

#include "cpu/hamming.h"
#include "cpu/hamming_select.h"
#include "cpu/hamming_sliced.h"

namespace pytsm::hamming {

struct Query {
  Query(const Search& search, int64_t index)
      : code(search.queries + index * search.width),
        before(search.before ? search.before[index] : 0),
        exclude_group(search.exclude_group ? search.exclude_group[index] : 0) {}

  bool admits(const Segment& segment, int64_t row) const {
    return (!segment.times || segment.times[row] < before) &&
           (!segment.groups || segment.groups[row] != exclude_group);
  }

  const uint8_t* code;
  int64_t before, exclude_group;
};

// A query on its way through the rows.
struct Scanning : Query {
  Selection selection;
  std::optional<SlicedQuery> sliced = {};
};

// Rough cycles for each byte of codes. They choose among methods that give the same result.
namespace cost {
inline constexpr double kRead = 0.17;  // from memory
inline constexpr double kSlice = kWordLanes == 8 ? 0.13 : 0.25;
inline constexpr double kSlicedQuery = kWordLanes == 8 ? 0.007 : 0.1 / kWordLanes;

inline double direct(int width, int64_t queries) {
  const bool packed = width >= 4 && std::has_single_bit(unsigned(width));
  return queries * (kWordLanes < 8 ? 0.1 + 0.5 / width : packed ? 0.02 : 0.02 + 1.5 / width);
}

inline double sliced(int width, int64_t queries) {
  if (width > kMaxSlicedWidth) return direct(width, queries);
  return kSlice * ((width + 7) & ~7) / width + queries * kSlicedQuery;
}

inline double scan_row(int width, int64_t queries) {
  return width * std::max(kRead, std::min(direct(width, queries), sliced(width, queries)));
}
}  // namespace cost

template <int kWidth>
class Scanner {
 public:
  explicit Scanner(int width) : width_(width) {}

  // `begin` is a multiple of kZoneRows.
  void scan(const Segment& segment, int64_t begin, int64_t end, std::span<Scanning*> queries) {
    const bool slices = end - begin >= 2 * kZoneRows && cost::sliced(width(), queries.size()) <
                                                            cost::direct(width(), queries.size());
    if (slices && !block_) block_.emplace(width());
    const int64_t step = slices ? block_->capacity()
                                : std::max(kDirectBlockBytes / width() / kZoneRows, 1) * kZoneRows;
    for (int64_t first = begin; first < end && !queries.empty(); first += step) {
      const int64_t last = std::min(first + step, end);
      if (none_live(segment, first, last)) continue;
      const int64_t earliest = earliest_time(segment, first, last);
      // Each query fetches its share of the next block, so that memory is never idle.
      const int64_t share = (step * width() / queries.size() + kCacheLine - 1) & -kCacheLine;
      int64_t fetched = last * width();
      bool filled = false, some_done = false;
      for (Scanning* query : queries) {
        if (segment.earliest && earliest >= query->before) continue;
        if (queries.size() > 1 && fetched + share <= end * width()) {
          prefetch(segment.codes + fetched, share);
          fetched += share;
        }
        if (slices) {
          if (!filled) block_->fill<kWidth>(segment.codes + first * width(), last - first);
          filled = true;
          scan_sliced(segment, first, last, *query);
        } else {
          scan_direct(segment, first, last, *query);
        }
        some_done |= is_done(query);
      }
      if (some_done) {
        queries = {queries.begin(), std::remove_if(queries.begin(), queries.end(), is_done)};
      }
    }
  }

 private:
  static constexpr int kDirectBlockBytes = 16 << 10;
  static constexpr int kDense = 6;  // candidates in 64 rows from which vector tests pay

  int width() const { return kWidth ? kWidth : width_; }

  static bool is_done(const Scanning* query) { return query->selection.limit() == 0; }

  // Which of the 64 rows from `first` exist and are live.
  static uint64_t live_rows(const Segment& segment, int64_t first) {
    const int64_t rows = segment.count - first;
    if (!segment.live) return low_bits(rows);
    return low_bits(rows) & load_word(segment.live + first / 8, (rows + 7) / 8);
  }

  static bool none_live(const Segment& segment, int64_t first, int64_t last) {
    while (first < last && !live_rows(segment, first)) first += 64;
    return first >= last;
  }

  static int64_t earliest_time(const Segment& segment, int64_t first, int64_t last) {
    if (!segment.earliest) return 0;
    return *std::min_element(segment.earliest + first / kZoneRows,
                             segment.earliest + (last - 1) / kZoneRows + 1);
  }

  void scan_direct(const Segment& segment, int64_t first, int64_t last, Scanning& query) const {
    const Distance<kWidth> distance(query.code, width_);
    const bool filtered = segment.live || segment.earliest;
    const uint8_t* codes = segment.codes;
    int limit = query.selection.limit();
    for (; first + 64 <= last; first += 64) {
      uint64_t mask = ~0ull;
      if (filtered) {
        if (segment.earliest && segment.earliest[first / kZoneRows] >= query.before) continue;
        if (!(mask = live_rows(segment, first))) continue;
      }
      mask &= distance.template nearer<64>(codes + first * width(), limit);
      if (mask) [[unlikely]] {
        take(segment, first, mask, query);
        limit = query.selection.limit();
      }
    }
    if (first < last) take(segment, first, live_rows(segment, first), query);
  }

  void scan_sliced(const Segment& segment, int64_t first, int64_t last, Scanning& query) const {
    if (!query.sliced) query.sliced.emplace(query.code, width());
    Words masks[kMaxBlockRows / kTileRows];
    const int limit = query.selection.limit();
    uint64_t words =
        block_->nearer(*query.sliced, limit, masks) & low_bits((last - first + 63) / 64);
    const Distance<kWidth> distance(query.code, width_);
    for (; words; words &= words - 1) {
      const int word = std::countr_zero(words);
      const int64_t row = first + 64 * word;
      uint64_t mask = masks[word / kWordLanes][word % kWordLanes] & live_rows(segment, row);
      if (std::popcount(mask) >= kDense && query.selection.limit() < limit && row + 64 <= last) {
        mask &=
            distance.template nearer<64>(segment.codes + row * width(), query.selection.limit());
      }
      take(segment, row, mask, query);
    }
  }

  // Offers the candidates among the 64 rows from `first`. Times and groups are read only here, so
  // a filter costs next to nothing once the limit is tight.
  [[gnu::always_inline]] void take(const Segment& segment, int64_t first, uint64_t mask,
                                   Scanning& query) const {
    if ((segment.times || segment.groups) && std::popcount(mask) >= kDense &&
        first + 64 <= segment.count) {
      if (segment.times) {
        mask &= passing(segment.times + first, [&](Longs times) { return times < query.before; });
      }
      if (segment.groups) {
        mask &= passing(segment.groups + first,
                        [&](Longs groups) { return groups != query.exclude_group; });
      }
    }
    const Distance<kWidth> distance(query.code, width_);
    for (; mask; mask &= mask - 1) {
      const int64_t row = first + std::countr_zero(mask);
      const int found = distance(segment.codes + row * width());
      if (found < query.selection.limit() && query.admits(segment, row)) {
        query.selection.add(found, segment.first_row + row);
      }
    }
  }

  int width_;
  std::optional<SlicedBlock> block_;
};

}  // namespace pytsm::hamming
