// Exact Hamming search in one pass over the codes, at a cost that no order of the data can raise.
//
// The rows are cut into tiles, and the scan keeps only each tile's least distance to each query.
// Order the tiles by that minimum, then by position: a row outside the first k tiles has k rows
// ahead of it, so only those tiles are read again. Their rows are counting-sorted, which is stable
// and so orders ties by row. A range search reads again the tiles whose minimum is in range.
#pragma once

#include <cstdint>

#include "cuda/queue.h"

namespace pytsm::cuda {

constexpr int kLeastTileShift = 3;

// Q queries among N rows. Filters are null when unused.
struct HammingSearch {
  int64_t row_count;  // N
  int query_count;    // Q
  int width;          // bytes in a code
  int64_t k;          // 0: every hit
  int radius;         // inclusive
  int tile_shift;     // a tile has 2^tile_shift rows
  int tiles;
  int capacity;  // the most tiles a query can choose
  int segments;  // warps that share one query's chosen tiles

  const uint8_t* queries;        // [Q,width]
  const uint8_t* codes;          // [N,width]
  const uint8_t* live;           // [ceil(N/8)]
  const int64_t* times;          // [N]
  const int64_t* before;         // [Q]
  const int64_t* groups;         // [N]
  const int64_t* exclude_group;  // [Q]

  int32_t* minima;  // [Q,tiles]
  int32_t* chosen;  // [Q,2+capacity] the number of tiles, the greatest distance wanted, the tiles
  int64_t* counts;  // [Q,radius+1,segments] hits

  const int64_t* ends;  // the running sum of the flattened counts
  int32_t* distances;   // [Q,k], or all hits end to end
  int64_t* rows;        // likewise
};

// Fills `minima`, `chosen` and `counts`.
void hamming_count(const HammingSearch& search, Queue queue);

// Fills `distances` and `rows`, and uses up `counts`.
void hamming_emit(const HammingSearch& search, Queue queue);

}  // namespace pytsm::cuda
