// Threads own blocks of the result, so each sum has one order whatever their number.
#include "cpu/linear.h"

#include <algorithm>
#include <vector>

#include "cpu/matmul.h"
#include "cpu/tasks.h"

namespace pytsm {
namespace {

using namespace simd;

constexpr int64_t kStrip = 8 * kTileRows;  // rows of a result that stay in the first cache
constexpr double kSerialWork = 1 << 20;    // multiply-adds that do not repay waking a thread

struct Block {
  int64_t row, rows, column, columns;
};

// Cuts a result into equal blocks of at most this size, lower ones if threads would be left idle.
std::vector<Block> blocks_of(int64_t rows, int64_t columns, int64_t height, int64_t width,
                             int threads) {
  const int64_t across = (columns + width - 1) / width;
  int64_t down = std::max<int64_t>(1, (rows + height - 1) / height);
  while (down * across % threads && down * across < 8 * threads && rows >= (down + 1) * kLanes) {
    ++down;
  }
  height = (rows + down - 1) / down;
  std::vector<Block> blocks;
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t column = 0; column < columns; column += width) {
      blocks.push_back(
          {row, std::min(height, rows - row), column, std::min(width, columns - column)});
    }
  }
  return blocks;
}

// Packs one panel of the weight, and passes a block's rows by it.
class Product {
 public:
  explicit Product(const Linear& l) : l_(l), panel_(l.depth * kPanel), strip_(kStrip * kPanel) {}

  void run(const Block& block) {
    const Panels panel{panel_.data(), l_.depth};
    if (packed_ != block.column && l_.transposed) {
      pack_transposed(l_.weight + block.column * l_.depth, block.columns, l_.depth, panel);
    } else if (packed_ != block.column) {
      copy_rows(l_.weight + block.column, l_.columns, panel.data, kPanel, l_.depth, block.columns,
                true);
    }
    packed_ = block.column;
    Floats bias[kPanelVectors] = {};
    for (int64_t i = 0; l_.bias && i < block.columns; i += kLanes) {
      bias[i / kLanes] = load_first(l_.bias + block.column + i, block.columns - i);
    }
    const int64_t columns = block.columns, stride = l_.columns;
    for (int64_t first = 0; first < block.rows; first += kStrip) {
      const int64_t row = block.row + first, rows = std::min(kStrip, block.rows - first);
      const float* from = strip_.data();
      float* to = l_.out + row * stride + block.column;
      matmul({l_.x + row * l_.depth, l_.depth}, panel, {strip_.data(), kPanel}, rows, l_.depth,
             columns);
      for (int64_t r = 0; r < rows; ++r, from += kPanel, to += stride) {
        for (int64_t i = 0; i < columns; i += kLanes) {
          store_first(to + i, load(from + i) + bias[i / kLanes], columns - i);
        }
      }
    }
  }

 private:
  const Linear& l_;
  Scratch panel_, strip_;
  int64_t packed_ = -1;
};

// Sums a block of the weight's gradient over the rows, kDepth of them at a time.
class WeightGradient {
 public:
  static constexpr int64_t kSide = 256, kDepth = 128;

  explicit WeightGradient(const LinearGradients& g)
      : g_(g),
        sums_(std::min(kSide, g.outputs), std::min(kSide, g.inputs)),
        grad_(kDepth, std::min(kSide, g.outputs)),
        x_(Panels::floats(kDepth, std::min(kSide, g.inputs))) {}

  void run(const Block& block) {
    const Panels x{x_.data(), kDepth};
    const bool with_bias = g_.grad_bias && block.column == 0;
    Floats bias[kSide / kLanes] = {};
    for (int64_t row = 0; row < std::max<int64_t>(g_.rows, 1); row += kDepth) {
      const int64_t depth = std::min(kDepth, g_.rows - row);
      for (int64_t i = 0; i < block.columns; i += kPanel) {
        copy_rows(g_.x + row * g_.inputs + block.column + i, g_.inputs, x.at(0, i), kPanel, depth,
                  std::min<int64_t>(kPanel, block.columns - i), true);
      }
      copy_rows(g_.grad_out + row * g_.outputs + block.row, g_.outputs, grad_[0], grad_.stride,
                depth, block.rows, true);
      matmul({grad_[0], 1, grad_.stride}, x, {sums_[0], sums_.stride}, block.rows, depth,
             block.columns, row > 0 ? Into::kAdd : Into::kReplace);
      for (int64_t i = 0; with_bias && i < block.rows; i += kLanes) {
        Floats sum{};
        for (int64_t k = 0; k < depth; ++k) sum += load(grad_[k] + i);
        bias[i / kLanes] += sum;
      }
    }
    copy_rows(sums_[0], sums_.stride, g_.grad_weight + block.row * g_.inputs + block.column,
              g_.inputs, block.rows, block.columns, false);
    for (int64_t i = 0; with_bias && i < block.rows; i += kLanes) {
      store_first(g_.grad_bias + block.row + i, bias[i / kLanes], block.rows - i);
    }
  }

 private:
  const LinearGradients& g_;
  Rows sums_, grad_;
  Scratch x_;
};

}  // namespace

void linear(const Linear& l, int threads) {
  if (double(l.rows) * l.depth * l.columns < kSerialWork) threads = 1;
  prefer_huge_pages(l.out, l.rows * l.columns);
  run_tasks<Product>(blocks_of(l.rows, l.columns, 10 * kStrip, kPanel, threads), threads, l);
}

void linear_gradients(const LinearGradients& g, int threads) {
  constexpr int64_t kSide = WeightGradient::kSide;
  if (double(g.rows) * g.inputs * g.outputs < kSerialWork) threads = 1;
  run_tasks<WeightGradient>(blocks_of(g.outputs, g.inputs, kSide, kSide, threads), threads, g);
}

}  // namespace pytsm
