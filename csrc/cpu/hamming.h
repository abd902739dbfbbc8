// Exact Hamming search over packed binary codes. The caller owns every buffer.
//
// Sizes are trusted, contents are not: arrays may come from a damaged file, and no value in one
// leads to an access out of bounds.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/stop.h"

namespace pytsm::hamming {

inline constexpr int kMaxWidth = 4096;  // bytes a code
inline constexpr int kMaxTables = 4, kMaxKeyBits = 28;

// Distance in the top 16 bits and row in the rest, so that hits sort in the order they are
// reported.
using Hit = uint64_t;
inline constexpr int kRowBits = 48;
inline Hit make_hit(int distance, int64_t row) { return Hit(distance) << kRowBits | row; }
inline int distance_of(Hit hit) { return hit >> kRowBits; }
inline int64_t row_of(Hit hit) { return hit & ((Hit(1) << kRowBits) - 1); }

// The bits of a code that a table sorts by. Bit b is bit b % 8 of byte b / 8.
struct Key {
  int first_bit, bits;
};

// A segment's rows sorted by key, and by row within a key.
struct Table {
  Key key;
  const uint32_t* starts;  // [2^key.bits + 1]: where each key's bucket begins
  const uint32_t* rows;    // [count]
  const uint8_t* codes;    // [count, width]: copied, so that a bucket is one stretch of memory
};

struct Segment {
  int64_t first_row, count;  // rows are numbered through all segments
  const uint8_t* codes;      // [count, width]
  const uint8_t* live;       // [ceil(count / 8)] or null: the rows that may be returned
  const int64_t* times;      // [count]; null unless the search has `before`
  const int64_t* groups;     // [count]; null unless the search has `exclude_group`
  // A strict `before` leaves the limit loose, and so makes many candidates. These bitmaps, which
  // are optional, turn most of them away without reading their times.
  int cut_count;
  const int64_t* time_cuts;  // [cut_count], ascending
  const uint8_t* earlier;    // [cut_count, ceil(count / 8)]: the rows with a time below each cut
  int table_count;           // the tables' keys share no bit
  Table tables[kMaxTables];
};

// The k nearest rows at `radius` or nearer, for each query.
struct Search {
  std::vector<Segment> segments;
  int width;
  int64_t query_count;
  const uint8_t* queries;        // [query_count, width]
  const int64_t* before;         // [query_count] or null
  const int64_t* exclude_group;  // [query_count] or null
  int64_t k;
  int radius;
  int threads;
  bool force_tables;  // for tests: never weigh the tables against the scan
  const StopFlag* stop;
};

// Whether the search can take over a few tenths of a second.
bool may_be_long(const Search& search);

// Fills two [query_count, k] arrays, padded with distance bits + 1 and row -1.
void find_padded(const Search& search, int32_t* distances, int64_t* rows);

std::vector<std::vector<Hit>> find_ragged(const Search& search);

// Fills the three arrays of a Table. Needs count < 2^32.
void build_table(const uint8_t* codes, int64_t count, int width, Key key, uint32_t* starts,
                 uint32_t* rows, uint8_t* sorted_codes, int threads, const StopFlag& stop);

// Fills a Segment's `earlier`.
void mark_earlier(const Segment& segment, uint8_t* earlier, int threads);

// Sets bit `value - first` of a bitmap of `count` bits, for each value that falls in it.
void mark(const int64_t* values, int64_t value_count, int64_t first, int64_t count,
          uint8_t* bitmap);

}  // namespace pytsm::hamming
