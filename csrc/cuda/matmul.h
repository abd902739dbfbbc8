// Float32 matrix products over a number of steps that only the GPU knows, several to a launch.
// A library would need that number on the host, or would multiply the padding too.
#pragma once

#include <cstdint>

#include "cuda/queue.h"

namespace pytsm::cuda {

// Row-major, with any distance between rows.
template <class Float>
struct Matrix {
  Float* values;
  int stride;
};

struct Product {
  Matrix<const float> left;   // [steps,left_width]
  Matrix<const float> right;  // [left_width,right_width] to map steps, [steps,right_width] to sum
  Matrix<float> result;       // [steps,right_width] or [left_width,right_width], likewise
  int left_width, right_width;
};

struct Products {
  static constexpr int kMost = 7;
  const int64_t* steps;  // on the GPU
  int64_t most_steps;
  int count = 0;
  Product each[kMost];

  void add(Product product) { each[count++] = product; }
};

// result = left @ right
void map_steps(const Products& products, Queue queue);

// result = left' @ right, in `splits` partial sums that stand `split_stride` floats apart.
void sum_steps(const Products& products, int splits, int64_t split_stride, Queue queue);

// How many splits keep the GPU busy, for results of `floats` floats in all.
int good_splits(int64_t most_steps, int64_t floats);

}  // namespace pytsm::cuda
