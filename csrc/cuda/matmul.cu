#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/matmul.h"

namespace pytsm::cuda {

// Small tiles, because a side is often as short as 40. A thread owns 8 rows of 4 columns.
constexpr int kTileRows = 64, kTileColumns = 32, kTileDepth = 16;
constexpr int kMatmulThreads = 64;

struct MatmulMemory {
  alignas(16) float left[kTileDepth][kTileRows + 4];  // padded against bank conflicts
  alignas(16) float right[kTileDepth][kTileColumns];
};

template <bool kSum>
__host__ __device__ int tile_count(const Product& p) {
  return (kSum ? divide_up(p.left_width, kTileRows) : 1) * divide_up(p.right_width, kTileColumns);
}

// A thread's share of a [kHeight,kWidth] piece of a matrix, on its way to shared memory.
template <int kHeight, int kWidth>
struct Piece {
  static constexpr int kStep = kMatmulThreads / kWidth;
  float values[kHeight / kStep];

  // Zero outside the first `height` rows and `width` columns.
  __device__ void load(const float* corner, int stride, int height, int width) {
    const int row = threadIdx.x / kWidth, column = threadIdx.x % kWidth;
    const float* source = corner + row * stride + column;
    const int rows_left = column < width ? height - row : 0;
#pragma unroll
    for (int i = 0; i < kHeight / kStep; ++i) {
      values[i] = i * kStep < rows_left ? source[int64_t(stride) * (i * kStep)] : 0;
    }
  }

  __device__ void store(float* corner, int row_stride, int column_stride) const {
    float* target =
        corner + threadIdx.x / kWidth * row_stride + threadIdx.x % kWidth * column_stride;
#pragma unroll
    for (int i = 0; i < kHeight / kStep; ++i) target[i * kStep * row_stride] = values[i];
  }
};

// A block makes one tile of one product, for one run of steps.
template <bool kSum>
__global__ void __launch_bounds__(kMatmulThreads, 6)
    matmul(const __grid_constant__ Products all, int tiles, int64_t split_stride) {
  int tile = blockIdx.x % tiles, index = 0;
  while (tile >= tile_count<kSum>(all.each[index])) tile -= tile_count<kSum>(all.each[index++]);
  const Product p = all.each[index];
  const int across = divide_up(p.right_width, kTileColumns);
  const int first_row = tile / across * kTileRows, first_column = tile % across * kTileColumns;
  const int64_t run = blockIdx.x / tiles;
  const int64_t run_steps =
      kSum ? divide_up(*all.steps, gridDim.x / tiles * kTileDepth) * kTileDepth : kTileRows;
  const int64_t first_step = run * run_steps;
  const int steps = min(run_steps, max(*all.steps - first_step, int64_t(0)));
  const int rows = kSum ? p.left_width - first_row : steps, columns = p.right_width - first_column;
  if (rows == 0) return;

  const float* left = p.left.values + first_step * p.left.stride + first_row;
  const float* right = p.right.values + (kSum ? first_step * p.right.stride : 0) + first_column;
  Piece<kSum ? kTileDepth : kTileRows, kSum ? kTileRows : kTileDepth> left_piece;
  Piece<kTileDepth, kTileColumns> right_piece;
  const auto fetch = [&](int depth) {
    left_piece.load(left, p.left.stride, kSum ? depth : rows, kSum ? rows : depth);
    right_piece.load(right, p.right.stride, depth, columns);
    left += kTileDepth * (kSum ? p.left.stride : 1);
    right += kTileDepth * p.right.stride;
  };

  MatmulMemory& memory = *shared<MatmulMemory>();
  const int row = threadIdx.x / 8 * 8, column = threadIdx.x % 8 * 4;
  float sums[8][4] = {};
  int depth = kSum ? steps : p.left_width;
  fetch(depth);
#pragma unroll 1
  while (depth > 0) {
    left_piece.store(memory.left[0], kSum ? kTileRows + 4 : 1, kSum ? 1 : kTileRows + 4);
    right_piece.store(memory.right[0], kTileColumns, 1);
    __syncthreads();
    fetch(depth -= kTileDepth);  // in flight during the arithmetic
#pragma unroll
    for (int k = 0; k < kTileDepth; ++k) {
      const float4 low = *reinterpret_cast<const float4*>(&memory.left[k][row]);
      const float4 high = *reinterpret_cast<const float4*>(&memory.left[k][row + 4]);
      const float4 b = *reinterpret_cast<const float4*>(&memory.right[k][column]);
      const float a[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i][0] += a[i] * b.x, sums[i][1] += a[i] * b.y;
        sums[i][2] += a[i] * b.z, sums[i][3] += a[i] * b.w;
      }
    }
    __syncthreads();
  }

  float* result = p.result.values + (kSum ? run * split_stride : 0) + first_column + column +
                  ((kSum ? first_row : first_step) + row) * p.result.stride;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (row + i < rows && column + j < columns) result[i * p.result.stride + j] = sums[i][j];
    }
  }
}

template <bool kSum>
static void launch_matmul(const Products& all, int64_t runs, int64_t split_stride, Queue queue) {
  int tiles = 0;
  for (int i = 0; i < all.count; ++i) tiles += tile_count<kSum>(all.each[i]);
  launch(queue, matmul<kSum>, {runs * tiles, kMatmulThreads, sizeof(MatmulMemory)}, all, tiles,
         split_stride);
}

void map_steps(const Products& products, Queue queue) {
  launch_matmul<false>(products, divide_up(products.most_steps, kTileRows), 0, queue);
}

void sum_steps(const Products& products, int splits, int64_t split_stride, Queue queue) {
  launch_matmul<true>(products, splits, split_stride, queue);
}

int good_splits(int64_t most_steps, int64_t floats) {
  constexpr int64_t kBlocks = 1536, kLeastSteps = 256, kMostSplits = 128;
  const int64_t to_fill = divide_up(kBlocks * kTileRows * kTileColumns, floats);
  return std::clamp<int64_t>(most_steps / kLeastSteps, 1, std::min(to_fill, kMostSplits));
}

}  // namespace pytsm::cuda
