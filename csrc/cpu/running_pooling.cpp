// Each attention keeps a running mean of the hidden vectors. A step moves that mean towards its own
// vector at a rate, which is the weight that the step gives itself: mean += rate * (hidden - mean).
#include "cpu/running_pooling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/tasks.h"

namespace pytsm {
namespace {

using namespace simd;

constexpr int64_t kSerialCells = 1 << 14;  // below this, waking a thread costs more than it saves

// A vector for the local attention and one for the global attention.
struct VectorPair {
  explicit VectorPair(int64_t width) : rows(2, width), local(rows[0]), global(rows[1]) {}

  void clear() { std::fill_n(local, 2 * rows.stride, 0.f); }

  Rows rows;
  float *local, *global;
};

inline Floats update_mean(float* mean, Floats hidden, float rate) {
  const Floats moved = load(mean) + rate * (hidden - load(mean));
  store(mean, moved);
  return moved;
}

class Forward {
 public:
  Forward(const RunningPooling& p, float* pooled) : p_(p), pooled_(pooled), means_(p.width) {}

  void run(int64_t sequence) {
    means_.clear();
    float top = -INFINITY;  // the largest score so far; local_total is relative to it
    double local_total = 0, global_total = 0;
    for (int64_t row = p_.offsets[sequence]; row < p_.offsets[sequence + 1]; ++row) {
      if (p_.scores[row] > top) {
        local_total *= std::exp(top - p_.scores[row]);
        top = p_.scores[row];
      }
      const float odds = std::exp(p_.scores[row] - top);
      local_total += odds;
      global_total = global_total * std::exp(-double(p_.fades[row])) + 1;
      p_.rates[2 * row] = odds / local_total;
      p_.rates[2 * row + 1] = 1 / global_total;
      pool(row);
    }
  }

 private:
  void pool(int64_t row) {
    const int64_t width = p_.width;
    const float local_rate = p_.rates[2 * row], global_rate = p_.rates[2 * row + 1];
    const float share = p_.shares[row];
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats hidden = load_first(p_.hidden + row * width + i, width - i);
      const Floats local = update_mean(means_.local + i, hidden, local_rate);
      const Floats global = update_mean(means_.global + i, hidden, global_rate);
      store_first(pooled_ + row * width + i, share * local + (1 - share) * global, width - i);
    }
  }

  const RunningPooling& p_;
  float* const pooled_;
  VectorPair means_;
};

class Backward {
 public:
  Backward(const RunningPooling& p, const RunningPoolingGradients& grad)
      : p_(p), grad_(grad), vectors_(p.width) {}

  void run(int64_t sequence) {
    const int64_t start = p_.offsets[sequence], stop = p_.offsets[sequence + 1];
    match_means(start, stop);
    walk_back(start, stop);
  }

 private:
  // Builds the means again, and leaves their products with each step's incoming gradient in the
  // gradients of `scores` (local) and `fades` (global) until walk_back replaces them.
  void match_means(int64_t start, int64_t stop) {
    const int64_t width = p_.width;
    vectors_.clear();
    for (int64_t row = start; row < stop; ++row) {
      const float local_rate = p_.rates[2 * row], global_rate = p_.rates[2 * row + 1];
      Floats local{}, global{};
      for (int64_t i = 0; i < width; i += kLanes) {
        const Floats hidden = load_first(p_.hidden + row * width + i, width - i);
        const Floats incoming = load_first(grad_.pooled + row * width + i, width - i);
        local += incoming * update_mean(vectors_.local + i, hidden, local_rate);
        global += incoming * update_mean(vectors_.global + i, hidden, global_rate);
      }
      grad_.scores[row] = sum(local);
      grad_.fades[row] = sum(global);
      grad_.shares[row] = grad_.scores[row] - grad_.fades[row];
    }
  }

  // The vectors now hold the gradients of the two means. A softmax's backward pass subtracts the
  // mean of its incoming gradient; the two baselines carry those of the later steps.
  void walk_back(int64_t start, int64_t stop) {
    const int64_t width = p_.width;
    vectors_.clear();
    double local_baseline = 0, global_baseline = 0, grad_fade = 0;
    for (int64_t row = stop - 1; row >= start; --row) {
      const float local_rate = p_.rates[2 * row], global_rate = p_.rates[2 * row + 1];
      const float share = p_.shares[row];
      Floats local_match{}, global_match{};
      for (int64_t i = 0; i < width; i += kLanes) {
        const Floats hidden = load_first(p_.hidden + row * width + i, width - i);
        const Floats incoming = load_first(grad_.pooled + row * width + i, width - i);
        const Floats local = load(vectors_.local + i) + share * incoming;
        const Floats global = load(vectors_.global + i) + (1 - share) * incoming;
        local_match += local * hidden;
        global_match += global * hidden;
        const Floats grad_hidden = local_rate * local + global_rate * global;
        store_first(grad_.hidden + row * width + i, grad_hidden, width - i);
        store(vectors_.local + i, local - local_rate * local);
        store(vectors_.global + i, global - global_rate * global);
      }
      local_baseline += share * grad_.scores[row];
      global_baseline += (1 - share) * grad_.fades[row];
      grad_.scores[row] = local_rate * (sum(local_match) - local_baseline);
      // A fade lifts its own step and all later ones above the earlier steps.
      grad_fade += global_rate * (sum(global_match) - global_baseline);
      grad_.fades[row] = grad_fade;
      local_baseline -= local_rate * local_baseline;
      global_baseline -= global_rate * global_baseline;
    }
  }

  const RunningPooling& p_;
  const RunningPoolingGradients& grad_;
  VectorPair vectors_;
};

template <class Worker, class Argument>
void run_sequences(const RunningPooling& p, const Argument& argument, int threads) {
  std::vector<int64_t> sequences(p.sequences);
  std::iota(sequences.begin(), sequences.end(), 0);
  run_tasks<Worker>(sequences, p.rows * p.width < kSerialCells ? 1 : threads, p, argument);
}

}  // namespace

void running_pooling_forward(const RunningPooling& pooling, float* pooled, int threads) {
  run_sequences<Forward>(pooling, pooled, threads);
}

void running_pooling_backward(const RunningPooling& pooling, const RunningPoolingGradients& grad,
                              int threads) {
  run_sequences<Backward>(pooling, grad, threads);
}

}  // namespace pytsm
