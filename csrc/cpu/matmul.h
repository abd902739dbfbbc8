// A register-tiled float32 matrix product for one thread, and the weight layout that suits it.
#pragma once

#include <cstdint>

#include "cpu/simd.h"

namespace pytsm {

// A register tile is up to kTileRows by kPanel: as many accumulators as leave room for operands.
inline constexpr int kTileRows = 6;
inline constexpr int kPanelVectors = simd::kRegisters / 8;
inline constexpr int kPanel = kPanelVectors * simd::kLanes;

constexpr int64_t round_up(int64_t count, int64_t unit = simd::kLanes) {
  return (count + unit - 1) / unit * unit;
}

// The left factor, [rows, depth], with any strides: swap them to multiply by its transpose.
struct Left {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride = 1;
};

// The right factor, [depth, columns]. With the default panel stride it is a row-major matrix.
struct Right {
  const float* data;
  int64_t row_stride;
  int64_t panel_stride = kPanel;

  // The part from (row, column) on. `column` is a multiple of kPanel.
  Right from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column / kPanel * panel_stride, row_stride, panel_stride};
  }
};

// A right factor stored as panels of kPanel columns, each of which a product reads front to back.
// Worth making for a matrix that is used more than once.
struct Panels {
  float* data;
  int64_t depth;

  static int64_t floats(int64_t depth, int64_t columns) {
    return depth * round_up(columns, kPanel);
  }
  float* at(int64_t row, int64_t column) const {
    return data + (column / kPanel * depth + row) * kPanel + column % kPanel;
  }
  operator Right() const { return {data, kPanel, depth * kPanel}; }
};

struct Result {
  float* data;
  int64_t row_stride;

  Result from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column, row_stride};
  }
};

enum class Into { kReplace, kAdd };

// With kPairs each float of both factors holds two bfloat16 values that are neighbours in depth,
// and depth counts pairs. Sums stay float32. It needs has_fast_pairs().
enum class Precision { kFloats, kPairs };

// result [rows, columns] = or += left [rows, depth] * right [depth, columns]. Columns are rounded
// up to whole vectors: the rows of `right` and `result` must be that long.
void matmul(Left left, Right right, Result result, int64_t rows, int64_t depth, int64_t columns,
            Into into = Into::kReplace, Precision precision = Precision::kFloats);

// result += left * right in float32, for a row-major `left` whose zeros are skipped.
void matmul_sparse(Left left, Right right, Result result, int64_t rows, int64_t depth,
                   int64_t columns);

// Whether `left` has zeros enough for that to be faster than matmul.
bool is_sparse(Left left, int64_t rows, int64_t depth, int64_t columns);

// Whether this CPU multiplies pairs of bfloat16 as fast as single floats.
bool has_fast_pairs();

// Rounds `from` [rows, columns] to bfloat16, and joins neighbours in a row or in a column. An odd
// one out is joined to zero. The rows of `to` are whole vectors long; it may be `from`.
void pair_columns(const float* from, int64_t stride, Result to, int64_t rows, int64_t columns);
void pair_rows(const float* from, int64_t stride, Result to, int64_t rows, int64_t columns);

// result [rows, columns] = or += left [rows, depth] * transpose of weights [columns, depth], all
// row-major. Needs no packing, so it wins for a few rows. Rows of `result` are whole vectors long.
void matmul_transposed(Left left, const float* weights, Result result, int64_t rows, int64_t depth,
                       int64_t columns, Into into = Into::kReplace);

// to [columns, rows] = transpose of from [rows, columns]. With `pad`, each row of `to` is filled
// with zeros to a whole vector.
void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
               int64_t columns, bool pad);

// Writes the transpose of row-major weights [columns, depth] into `panels` from (row, column) on,
// with zeros up to a whole vector of columns. `column` is a multiple of the vector width.
void pack_transposed(const float* weights, int64_t columns, int64_t depth, Panels panels,
                     int64_t row = 0, int64_t column = 0);

// The same for row-major weights [depth, columns], as they are.
void pack(const float* weights, int64_t depth, int64_t columns, Panels panels, int64_t row = 0);

}  // namespace pytsm
