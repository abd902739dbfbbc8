// The linear scan: a stretch of one segment against a group of queries, with the filters inside.
#pragma once

#include <optional>
#include <span>
#include <utility>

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
    return (!segment.times || segment.times[row] < before) &
           (!segment.groups || segment.groups[row] != exclude_group);
  }

  const uint8_t* code;
  int64_t before, exclude_group;
};

// A query on its way through the rows.
struct Scanning : Query {
  Selection selection;
  std::optional<SlicedQuery> sliced = {};
  const uint8_t* earlier =
      nullptr;  // in the segment in hand: marks all rows before `before`, and some more
};

// Rough cycles for each byte of codes. They choose among methods that give the same result.
namespace cost {
inline constexpr double kRead = 0.17;  // from memory
inline constexpr double kSlice = kWordLanes == 8 ? 0.25 : 0.32;
inline constexpr double kSlicedQuery = kWordLanes == 8 ? 0.012 : 0.12 / kWordLanes;

inline double direct(int width, int64_t queries) {
  const bool packed = width >= 4 && std::has_single_bit(unsigned(width));
  return queries * (!kHasWordPopcount ? 0.1 + 0.5 / width : packed ? 0.03 : 0.03 + 2.5 / width);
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
  Scanner(int width, const StopFlag& stop) : width_(width), stop_(stop) {}

  // `begin` is a multiple of kRowAlignment.
  void scan(const Segment& segment, int64_t begin, int64_t end, std::span<Scanning*> queries) {
    const bool slices = end - begin > kRowAlignment && cost::sliced(width(), queries.size()) <
                                                           cost::direct(width(), queries.size());
    if (slices && !block_) block_.emplace(width());
    const int64_t step = slices ? block_->capacity()
                                : std::clamp(kDirectBlockBytes / width() & -kRowAlignment,
                                             kRowAlignment, kMaxBlockRows);
    for (Scanning* query : queries) query->earlier = rows_maybe_earlier(segment, query->before);
    for (int64_t first = begin; first < end && !queries.empty() && !stop_; first += step) {
      const int64_t last = std::min(first + step, end);
      // Each query fetches its share of the next block, so that memory is never idle.
      const int64_t count = queries.size(), share = ((step + count - 1) / count + 7) & -8;
      int64_t fetched = count > 1 ? last : end;
      bool filled = false, some_done = false;
      for (Scanning* query : queries) {
        const uint64_t words = mark_allowed(segment, first, last, *query);
        if (!words) continue;
        if (fetched + share <= std::min(last + step, end)) {
          prefetch(segment.codes + fetched * width(), share * width());
          for (const int64_t* column : {segment.times, segment.groups}) {
            if (column && slices) prefetch(column + fetched, share * 8);
          }
          fetched += share;
        }
        if (slices) {
          if (!filled) block_->fill<kWidth>(segment.codes + first * width(), last - first);
          filled = true;
          scan_sliced(segment, first, last, words, *query);
        } else {
          scan_direct(segment, first, last, words, *query, count == 1);
        }
        some_done |= is_done(query);
      }
      if (some_done) {
        queries = {queries.begin(), std::remove_if(queries.begin(), queries.end(), is_done)};
      }
    }
  }

 private:
  static constexpr int kDirectBlockBytes = 16 << 10, kBytesAhead = 4 << 10;
  static constexpr int kCandidates = 64;  // listed before the limit is brought up to date
  static constexpr int kDense = 6;        // candidates in 64 rows from which vector tests pay
  static constexpr int kLeadWords = 4;
  static constexpr int kMaxTiles = kMaxBlockRows / kTileRows;

  int width() const { return kWidth ? kWidth : width_; }

  static bool is_done(const Scanning* query) { return query->selection.limit() == 0; }

  static const uint8_t* rows_maybe_earlier(const Segment& segment, int64_t before) {
    const int64_t* cuts = segment.time_cuts;
    const int64_t cut = std::lower_bound(cuts, cuts + segment.cut_count, before) - cuts;
    return cut < segment.cut_count ? segment.earlier + cut * ((segment.count + 7) / 8) : nullptr;
  }

  static uint64_t word_at(const Words* bitmap, int word) {
    return bitmap[word / kWordLanes][word % kWordLanes];
  }

  // Marks the block's rows that the bitmaps admit, and returns which runs of 64 have any.
  uint64_t mark_allowed(const Segment& segment, int64_t first, int64_t last,
                        const Scanning& query) {
    const int rows = last - first, tiles = rows / kTileRows;
    all_allowed_ = !segment.live && !query.earlier && rows % kTileRows == 0;
    if (all_allowed_) return low_bits(rows / 64);
    uint64_t words = 0;
    for (int tile = 0; tile * kTileRows < rows; ++tile) {
      Words allowed = ~Words{};
      const int left = rows - tile * kTileRows;
      for (int lane = 0; tile == tiles && lane < kWordLanes; ++lane) {
        allowed[lane] = low_bits(std::max(left - 64 * lane, 0));
      }
      for (const uint8_t* bitmap : {segment.live, query.earlier}) {
        if (!bitmap) continue;
        const uint8_t* bits = bitmap + (first + tile * kTileRows) / 8;
        if (tile < tiles) {
          allowed &= load<Words>(bits);
        } else {
          Words rest{};
          std::memcpy(&rest, bits, (left + 7) / 8);
          allowed &= rest;
        }
      }
      allowed_[tile] = allowed;
      words |= nonzero_lanes(allowed) << tile * kWordLanes;
    }
    return words;
  }

  void scan_direct(const Segment& segment, int64_t first, int64_t last, uint64_t words,
                   Scanning& query, bool alone) {
    const Distance<kWidth> distance(query.code, width_);
    // Skipping only some of the rows would leave memory idle, and save nothing.
    const bool streams = 64 * 8 * std::popcount(words) > last - first;
    if (streams) words = low_bits((last - first + 63) / 64);
    const bool fetches = streams && alone && (segment.count - last - 64) * width() >= kBytesAhead;
    const int64_t last_whole = segment.count - 64 - distance.kSpareRows;
    const uint8_t* codes = segment.codes;
    for (int limit = query.selection.limit(); words; words &= words - 1) {
      const int word = std::countr_zero(words);
      const int64_t row = first + 64 * word;
      if (fetches) prefetch(codes + row * width() + kBytesAhead, 64 * width());
      uint64_t mask =
          row <= last_whole ? distance.template nearer<64>(codes + row * width(), limit) : ~0ull;
      if (!all_allowed_) mask &= word_at(allowed_, word);
      if (mask) [[unlikely]] {
        take(segment, row, mask, query);
        limit = query.selection.limit();
      }
    }
  }

  void scan_sliced(const Segment& segment, int64_t first, int64_t last, uint64_t words,
                   Scanning& query) {
    // Without a limit every row of the block would be a candidate. A few rows give one.
    const int lead = query.selection.limit() > 8 * width() ? kLeadWords : 0;
    if (const uint64_t leading = words & low_bits(lead)) {
      scan_direct(segment, first, std::min(last, first + 64 * lead), leading, query, false);
    }
    if (!query.sliced) query.sliced.emplace(query.code, width());
    Words masks[kMaxTiles];
    const int limit = query.selection.limit();
    words = block_->nearer(*query.sliced, limit, all_allowed_ ? nullptr : allowed_, masks);
    words &= ~low_bits(lead);
    if (!words) return;
    int count = 0;
    for (; words; words &= words - 1) {
      const int word = std::countr_zero(words);
      const int64_t row = first + 64 * word;
      uint64_t mask = word_at(masks, word);
      if (std::popcount(mask) >= kDense) [[unlikely]] {
        const Distance<kWidth> distance(query.code, width_);
        const int tighter = query.selection.limit();
        if (tighter < limit && row + 64 + distance.kSpareRows <= segment.count) {
          mask &= distance.template nearer<64>(segment.codes + row * width(), tighter);
        }
        mask = admitted(segment, row, mask, query);
      }
      count = list(row, mask, count);
      if (count >= kCandidates) offer(segment, std::exchange(count, 0), query);
    }
    offer(segment, count, query);
  }

  // Times and groups are read only for candidates, so a filter costs next to nothing once the
  // limit is tight. This thins out many candidates among the 64 rows from `first`.
  static uint64_t admitted(const Segment& segment, int64_t first, uint64_t mask,
                           const Query& query) {
    if (first + 64 > segment.count) return mask;
    if (segment.times) {
      mask &= passing(segment.times + first, [&](Longs times) { return times < query.before; });
    }
    if (segment.groups) {
      mask &= passing(segment.groups + first,
                      [&](Longs groups) { return groups != query.exclude_group; });
    }
    return mask;
  }

  // Appends the rows in a mask to the `count` candidates. One or two take no branch.
  int list(int64_t first, uint64_t mask, int count) {
    const int end = count + std::popcount(mask);
    do {
      for (int i = 0; i < 2; ++i, mask &= mask - 1) {
        candidates_[count++] = first + std::countr_zero(mask);
      }
    } while (mask);
    return end;
  }

  [[gnu::noinline]] void take(const Segment& segment, int64_t first, uint64_t mask,
                              Scanning& query) {
    if (std::popcount(mask) >= kDense) mask = admitted(segment, first, mask, query);
    offer(segment, list(first, mask, 0), query);
  }

  void offer(const Segment& segment, int count, Scanning& query) {
    if (segment.times || segment.groups) {
      int64_t* end = candidates_;
      for (const int64_t row : std::span(candidates_, count)) {
        *end = row;
        end += query.admits(segment, row);
      }
      count = end - candidates_;
    }
    const Distance<kWidth> distance(query.code, width_);
    query.selection.offer(count, [&, codes = segment.codes, start = segment.first_row](int64_t i) {
      return make_hit(distance(codes + candidates_[i] * distance.width()), start + candidates_[i]);
    });
  }

  // Of the block and the query in hand.
  Words allowed_[kMaxTiles];
  bool all_allowed_;
  int64_t candidates_[kCandidates + 64];

  int width_;
  const StopFlag& stop_;
  std::optional<SlicedBlock> block_;
};

}  // namespace pytsm::hamming
