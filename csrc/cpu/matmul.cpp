#include "cpu/matmul.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace pytsm {
namespace {

using namespace simd;

template <Precision kPrecision>
Floats multiply_add(Floats a, Floats b, Floats sum) {
#ifdef __AVX512BF16__
  if (kPrecision == Precision::kPairs) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
  return sum + a * b;
}

template <Precision kPrecision, Into kInto, int kRows, int kVectors>
[[gnu::always_inline]] inline void tile(Left left, Right right, Result result, int64_t depth) {
  Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int column = 0; column < kVectors * kLanes; column += 16) {
      __builtin_prefetch(result.data + r * result.row_stride + column, 1);
    }
  }
  const float* a = left.data;
  const float* b = right.data;
  const int64_t a_row = left.row_stride, a_step = left.depth_stride;
  const int64_t b_step = right.row_stride, b_panel = right.panel_stride;
  for (int64_t k = 0; k < depth; ++k, a += a_step, b += b_step) {
    Floats column[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      column[v] = load(b + v / kPanelVectors * b_panel + v % kPanelVectors * kLanes);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Floats factor = splat(a[r * a_row]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = multiply_add<kPrecision>(factor, column[v], sums[r][v]);
    }
  }
  float* c = result.data;
  const int64_t c_row = result.row_stride;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r, c += c_row) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      store(c + v * kLanes, kInto == Into::kAdd ? load(c + v * kLanes) + sums[r][v] : sums[r][v]);
    }
  }
}

// `count` tiles, one below another.
template <Precision kPrecision, int kRows, int kVectors>
void tiles(Left& left, const Right& right, Result& result, int64_t depth, int64_t count,
           Into into) {
  for (; count > 0; --count) {
    if (into == Into::kAdd) {
      tile<kPrecision, Into::kAdd, kRows, kVectors>(left, right, result, depth);
    } else {
      tile<kPrecision, Into::kReplace, kRows, kVectors>(left, right, result, depth);
    }
    left.data += kRows * left.row_stride;
    result.data += kRows * result.row_stride;
  }
}

template <Precision kPrecision, int... kIndex>
constexpr auto all_tiles(std::integer_sequence<int, kIndex...>) {
  return std::array{tiles<kPrecision, kIndex / kPanelVectors + 1, kIndex % kPanelVectors + 1>...};
}

// Alternating lanes of `a` and `b`, from lane kFirst of each on.
template <int kFirst, int... kLane>
Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}
constexpr std::make_integer_sequence<int, kLanes> kEachLane;

[[gnu::always_inline]] inline void transpose_block(Floats (&block)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats mixed[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(block[i], block[i + kLanes / 2], kEachLane);
      mixed[2 * i + 1] = interleave<kLanes / 2>(block[i], block[i + kLanes / 2], kEachLane);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) block[i] = mixed[i];
  }
}

template <Precision kPrecision>
void multiply(Left left, Right right, Result result, int64_t rows, int64_t depth, int64_t columns,
              Into into) {
  static constexpr auto kTiles =
      all_tiles<kPrecision>(std::make_integer_sequence<int, kTileRows * kPanelVectors>());
  if (rows <= 0) return;
  int64_t vectors = round_up(columns) / kLanes;
  // One row has too few accumulators in a panel to hide the latency of a multiply-add.
  constexpr int kWide = 8;
  for (; rows == 1 && vectors >= kWide; vectors -= kWide) {
    Left row = left;
    Result to = result;
    tiles<kPrecision, 1, kWide>(row, right, to, depth, 1, into);
    right.data += kWide / kPanelVectors * right.panel_stride;
    result.data += kWide * kLanes;
  }
  // Tiles of nearly equal height: 16 rows are 6 + 5 + 5, which leaves no tile short of work.
  const int64_t count = (rows + kTileRows - 1) / kTileRows;
  const int64_t height = rows / count, taller = rows % count;
  for (; vectors > 0; vectors -= kPanelVectors) {
    const int64_t width = std::min<int64_t>(vectors, kPanelVectors);
    Left some_left = left;
    Result some_result = result;
    const int64_t shape = (height - 1) * kPanelVectors + width - 1;
    if (taller) kTiles[shape + kPanelVectors](some_left, right, some_result, depth, taller, into);
    kTiles[shape](some_left, right, some_result, depth, count - taller, into);
    right.data += right.panel_stride;
    result.data += kPanel;
  }
}

// One vector of each of kRows results: their products with `count` rows of `weights`.
template <int kRows>
void dot_products(Left left, const float* weights, Result result, int64_t depth, int count,
                  Into into) {
  constexpr int kColumns = kLanes / kRows;
  float totals[kRows][kLanes];
  for (int first = 0; first < kLanes; first += kColumns) {
    Floats sums[kLanes] = {};  // [kRows, kColumns]
    const auto add = [&](int64_t k, int64_t width) __attribute__((always_inline)) {
      Floats a[kRows];
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) a[r] = load_first(left.data + r * left.row_stride + k, width);
#pragma GCC unroll 16
      for (int j = 0; j < kColumns; ++j) {
        if (first + j >= count) continue;
        const Floats b = load_first(weights + (first + j) * depth + k, width);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) sums[r * kColumns + j] += a[r] * b;
      }
    };
    int64_t k = 0;
    for (; k + kLanes <= depth; k += kLanes) add(k, kLanes);
    if (k < depth) add(k, depth - k);
    transpose_block(sums);
    Floats total = {};
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) total += sums[j];
    for (int i = 0; i < kLanes; ++i) totals[i / kColumns][first + i % kColumns] = total[i];
  }
  for (int r = 0; r < kRows; ++r) {
    float* const to = result.from(r, 0).data;
    store(to, into == Into::kAdd ? load(to) + load(totals[r]) : load(totals[r]));
  }
}

constexpr int kSparseDepth = 64, kSparseVectors = 12;

// Which of the first `count` values, at most kSparseDepth, are not zero.
uint64_t nonzero_among(const float* values, int64_t count) {
  uint64_t bits = 0;
  for (int k = 0; k < count; k += kLanes)
    bits |= nonzero_bits(load_first(values + k, count - k)) << k;
  return bits;
}

template <int kVectors>
void sparse_rows(Left left, Right right, Result result, int64_t rows, int64_t depth) {
  uint64_t next = nonzero_among(left.data, depth);
  for (; rows > 0; --rows, left.data += left.row_stride, result.data += result.row_stride) {
    // Found a row ahead, so that the end of the loop below, which no branch predictor can foresee,
    // is known early.
    uint64_t bits = next;
    if (rows > 1) next = nonzero_among(left.data + left.row_stride, depth);
    Floats sums[kVectors];
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v) sums[v] = load(result.data + v * kLanes);
    for (; bits; bits &= bits - 1) {
      const int k = std::countr_zero(bits);
      const Floats factor = splat(left.data[k]);
#pragma GCC unroll 12
      for (int v = 0; v < kVectors; ++v) {
        sums[v] += factor * load(right.from(k, v * kLanes).data + v % kPanelVectors * kLanes);
      }
    }
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v) store(result.data + v * kLanes, sums[v]);
  }
}

template <int... kIndex>
constexpr auto all_sparse_rows(std::integer_sequence<int, kIndex...>) {
  return std::array{sparse_rows<kIndex + 1>...};
}

// The nearest bfloat16 in the upper half of each lane.
Unsigned rounded(Floats value) { return (Unsigned(value) + 0x8000) & 0xffff0000; }

}  // namespace

void matmul(Left left, Right right, Result result, int64_t rows, int64_t depth, int64_t columns,
            Into into, [[maybe_unused]] Precision precision) {
#ifdef __AVX512BF16__
  if (precision == Precision::kPairs)
    return multiply<Precision::kPairs>(left, right, result, rows, depth, columns, into);
#endif
  multiply<Precision::kFloats>(left, right, result, rows, depth, columns, into);
}

void matmul_sparse(Left left, Right right, Result result, int64_t rows, int64_t depth,
                   int64_t columns) {
  static constexpr auto kRows = all_sparse_rows(std::make_integer_sequence<int, kSparseVectors>());
  for (int64_t column = 0; rows > 0 && column < columns; column += kSparseVectors * kLanes) {
    const int vectors = std::min<int64_t>(kSparseVectors, round_up(columns - column) / kLanes);
    for (int64_t k = 0; k < depth; k += kSparseDepth) {
      kRows[vectors - 1]({left.data + k, left.row_stride}, right.from(k, column),
                         result.from(0, column), rows, std::min<int64_t>(kSparseDepth, depth - k));
    }
  }
}

bool is_sparse(Left left, int64_t rows, int64_t depth, int64_t columns) {
  constexpr int kSampleStride = 5;
  int64_t sampled = 0, nonzero = 0;
  for (int64_t row = 0; row < rows; row += kSampleStride, ++sampled) {
    for (int64_t k = 0; k < depth; k += kSparseDepth) {
      const float* const values = left.data + row * left.row_stride + k;
      nonzero += std::popcount(nonzero_among(values, std::min<int64_t>(kSparseDepth, depth - k)));
    }
  }
  // In rough cycles: a vector costs twice as much, and each block of a row has a fixed price.
  const int64_t vectors = std::min<int64_t>(kSparseVectors, round_up(columns) / kLanes);
  const int64_t blocks = sampled * round_up(depth, kSparseDepth) / kSparseDepth;
  return nonzero * std::max<int64_t>(vectors, 4) + blocks * (30 + 2 * vectors) <
         sampled * depth * vectors / 2;
}

bool has_fast_pairs() {
#ifdef __AVX512BF16__
  // Intel's cores have the instruction too, but no gain has been measured on one.
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void pair_columns(const float* from, int64_t stride, Result to, int64_t rows, int64_t columns) {
#ifdef __AVX512BF16__
  for (; rows > 0; --rows, from += stride, to.data += to.row_stride) {
    for (int64_t j = 0; j < columns; j += 2 * kLanes) {
      const Floats low = load_first(from + j, columns - j),
                   high = load_first(from + j + kLanes, columns - j - kLanes);
      store(to.data + j / 2, Floats(_mm512_cvtne2ps_pbh(high, low)));
    }
  }
#endif
}

void pair_rows(const float* from, int64_t stride, Result to, int64_t rows, int64_t columns) {
  for (; rows > 0; rows -= 2, from += 2 * stride, to.data += to.row_stride) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      const Floats second = rows > 1 ? load(from + stride + j) : Floats{};
      store(to.data + j, Floats(rounded(load(from + j)) >> 16 | rounded(second)));
    }
  }
}

void matmul_transposed(Left left, const float* weights, Result result, int64_t rows, int64_t depth,
                       int64_t columns, Into into) {
  constexpr int kRows = kLanes / 4;  // the most that leave each row four columns
  for (int64_t column = 0; column < columns; column += kLanes) {
    const int count = std::min<int64_t>(kLanes, columns - column);
    const float* const own = weights + column * depth;
    int64_t row = 0;
    for (; row + kRows <= rows; row += kRows) {
      dot_products<kRows>({left.data + row * left.row_stride, left.row_stride}, own,
                          result.from(row, column), depth, count, into);
    }
    for (; row < rows; ++row) {
      dot_products<1>({left.data + row * left.row_stride, left.row_stride}, own,
                      result.from(row, column), depth, count, into);
    }
  }
}

void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
               int64_t columns, bool pad) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    const int64_t height = rows - row, stored = pad ? kLanes : height;
    for (int64_t column = 0; column < columns; column += kLanes) {
      const int64_t width = columns - column;
      Floats block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        block[i] =
            i < height ? load_first(from + (row + i) * from_stride + column, width) : Floats{};
      }
      transpose_block(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < width) store_first(to + (column + i) * to_stride + row, block[i], stored);
      }
    }
  }
}

void pack_transposed(const float* weights, int64_t columns, int64_t depth, Panels panels,
                     int64_t row, int64_t column) {
  for (int64_t first = 0; first < columns; first += kLanes) {
    transpose(weights + first * depth, depth, panels.at(row, column + first), kPanel,
              std::min<int64_t>(kLanes, columns - first), depth, true);
  }
}

void pack(const float* weights, int64_t depth, int64_t columns, Panels panels, int64_t row) {
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      store(panels.at(row + k, column),
            load_first(weights + k * columns + column, columns - column));
    }
  }
}

}  // namespace pytsm
