// Compares many queries with a block of codes that is transposed once into bit planes.
//
// A plane holds one bit of each of a tile's rows, so one logic instruction serves 512 rows under
// AVX-512. Let S be the query's rarer bits (its ones or its zeros), X a code's ones within S, and Z
// all the code's zeros. Then T = 2X + Z gives the distance:
//
//   S = ones:  distance = bits + |S| - T          S = zeros:  distance = T - |S|
//
// Z belongs to the block, so a query adds up at most half the planes, at one full adder each.
#pragma once

#include <vector>

#include "cpu/hamming_distance.h"

namespace pytsm::hamming {

inline constexpr int kTileRows = 64 * kWordLanes;  // lane l, bit i of a plane is row 64 l + i
inline constexpr int kRowAlignment = 512;  // blocks start at a tile under any instruction set
inline constexpr int kMaxBlockRows = 64 * 64;
inline constexpr int kMaxSlicedWidth = 170;  // T must fit in 11 bits

struct SlicedQuery {
  SlicedQuery() = default;
  SlicedQuery(const uint8_t* code, int width);

  bool sums_ones;
  int rare_bits;                 // |S|
  std::vector<uint32_t> planes;  // S as byte offsets into a tile, padded with an empty plane
};

class SlicedBlock {
 public:
  explicit SlicedBlock(int width);

  // As many rows as keep the planes in the first-level cache.
  int capacity() const { return capacity_; }

  template <int kWidth>
  void fill(const uint8_t* codes, int rows) {
    const int width = kWidth ? kWidth : width_;
    tiles_ = (rows + kTileRows - 1) / kTileRows;
    for (int tile = 0; tile < tiles_; ++tile) {
      const uint8_t* first = codes + tile * kTileRows * width;
      const int last = rows - tile * kTileRows - 1;
      for (int at = 0; at < width; at += 8) {
        Words* words = &planes_[tile * tile_planes_ + 8 * at];
        gather(words, last,
               [&](int row) { return load_word(first + row * width + at, width - at); });
      }
    }
    slice();
  }

  // Marks the rows nearer than `limit` in `masks`, a plane for each tile, and returns which runs of
  // 64 have any. `allowed` is laid out alike; it may be null if the block has only whole tiles.
  uint64_t nearer(const SlicedQuery& query, int limit, const Words* allowed, Words* masks) const;

 private:
  template <class Read>
  static void gather(Words* words, int last_row, Read read) {
    const auto copy = [&](auto row_at) {
      for (int i = 0; i < 64; ++i) {
        for (int lane = 0; lane < kWordLanes; ++lane) words[i][lane] = read(row_at(64 * lane + i));
      }
    };
    if (last_row >= kTileRows - 1) return copy([](int row) { return row; });
    copy([&](int row) { return std::min(row, last_row); });
  }

  void slice();

  int width_, tile_planes_, capacity_, tiles_ = 0;
  std::vector<Words> planes_;  // a tile after another: the codes' planes, an empty one, then Z's
};

}  // namespace pytsm::hamming
