// Scores are held transposed, keys by queries. A vector then spans queries, so the softmax needs no
// sum across lanes, keys need no padding, and a head may have any width.
#include "cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/matmul.h"
#include "cpu/tasks.h"

namespace pytsm {
namespace {

using namespace simd;

constexpr int64_t kQueries = 64, kKeys = 48;  // a block of scores
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kSerialWork = 1 << 17;  // below this, waking a thread costs more than it saves

// One head of one sequence; forward takes it a tile of queries at a time, from `first`.
struct Task {
  int64_t start, length, head, first;
};

// Longest first, so that no thread is left with a long one at the end.
std::vector<Task> tasks_of(const Attention& a, int64_t tile, int& threads) {
  std::vector<Task> tasks;
  for (int64_t b = 0; b < a.sequences; ++b) {
    const int64_t start = a.offsets[b], length = a.offsets[b + 1] - start;
    for (int64_t head = 0; head < a.heads; ++head) {
      for (int64_t first = 0; first < length; first += tile) {
        tasks.push_back({start, length, head, first});
      }
    }
  }
  std::ranges::stable_sort(tasks, std::greater(), &Task::length);
  if (attention_work(a) < kSerialWork) threads = 1;
  return tasks;
}

// e^x, but exactly 0 far down, so that a hidden key gets no weight at all.
inline Floats weight_of(Floats x) { return x < -80.f ? Floats{} : exp(x); }

bool all_finite(const float* data, int64_t stride, int64_t rows, int64_t columns) {
  Floats zeros{};  // or NaN
  for (int64_t row = 0; row < rows; ++row, data += stride) {
    for (int64_t i = 0; i < columns; i += kLanes) zeros += 0.f * load_first(data + i, columns - i);
  }
  return sum(zeros) == 0;
}

// Up to kQueries queries of one head, and their scores against one block of keys after another.
class QueryTile {
 public:
  explicit QueryTile(const Attention& a)
      : a_(a), stride_(3 * a.heads * a.dim), q_(a.dim * kQueries), scores_(kKeys * kQueries) {}

  void open(const Task& task, int64_t first) {
    task_ = task, first_ = first;
    count = std::min(kQueries, task.length - first);
    visible = a_.causal ? first + count : task.length;
    transpose(at(0, first), stride_, q_.data(), kQueries, count, a_.dim, true);
    if (!a_.times) return;
    for (int64_t i = 0; i < count; i += kLanes) {
      times_[i / kLanes] = load_first(a_.times + task.start + first + i, count - i);
    }
  }

  // Part 0, 1 or 2 (query, key or value) of a step.
  const float* at(int part, int64_t step) const {
    return a_.qkv + (task_.start + step) * stride_ + (part * a_.heads + task_.head) * a_.dim;
  }

  // The time between a key and the queries from `i` on.
  Floats gaps(int64_t key, int64_t i) const {
    const Floats gap = times_[i / kLanes] - a_.times[task_.start + key];
    return max(-gap, gap);
  }

  // [keys, kQueries] from the step `key` on.
  float* scores(int64_t key, int64_t keys) {
    float* const scores = scores_.data();
    matmul({at(1, key), stride_}, {q_.data(), kQueries}, {scores, kQueries}, keys, a_.dim, count);
    const float scale = 1 / std::sqrt(float(a_.dim)), decay = a_.times ? a_.decay[task_.head] : 0;
    const bool timed = a_.times, masked = a_.causal && key + keys > first_;
    Ints lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (int64_t i = 0; i < count; i += kLanes) {
      for (int64_t j = 0; j < keys; ++j) {
        Floats score = load(scores + j * kQueries + i) * scale;
        if (timed) score -= decay * gaps(key + j, i);
        if (masked) score = lanes < int32_t(key + j - first_ - i) ? splat(-kInfinity) : score;
        store(scores + j * kQueries + i, score);
      }
    }
    return scores;
  }

  int64_t count, visible;  // queries in the tile, and keys that some of them see

 private:
  const Attention& a_;
  const int64_t stride_;
  Scratch q_, scores_;  // q_ is transposed: [D, kQueries]
  Floats times_[kQueries / kLanes];
  Task task_;
  int64_t first_;
};

class Forward {
 public:
  Forward(const Attention& a, const StopFlag& stop)
      : a_(a),
        stop_(stop),
        tile_(a),
        mixed_(a.dim * kQueries),
        values_(a.causal ? kKeys * a.dim : 0) {}

  void run(const Task& task) {
    if (stop_) return;
    tile_.open(task, task.first);
    const int64_t count = tile_.count, dim = a_.dim, width = a_.heads * dim;
    float* const mixed = mixed_.data();  // transposed: [D, kQueries]
    Floats top[kQueries / kLanes], total[kQueries / kLanes] = {};
    std::ranges::fill(top, splat(-kInfinity));

    for (int64_t key = 0; key < tile_.visible; key += kKeys) {
      const int64_t keys = std::min(kKeys, tile_.visible - key);
      float* const p = tile_.scores(key, keys);
      for (int64_t i = 0, v = 0; i < count; i += kLanes, ++v) {
        Floats new_top = top[v], added{};
        for (int64_t j = 0; j < keys; ++j) new_top = max(new_top, load(p + j * kQueries + i));
        for (int64_t j = 0; j < keys; ++j) {
          const Floats weight = weight_of(load(p + j * kQueries + i) - new_top);
          store(p + j * kQueries + i, weight);
          added += weight;
        }
        const Floats shrink = weight_of(top[v] - new_top);
        if (key > 0) scale(mixed + i, shrink);
        top[v] = new_top, total[v] = total[v] * shrink + added;
      }
      matmul(values(task, key, keys, p), {p, kQueries}, {mixed, kQueries}, dim, keys, count,
             key > 0 ? Into::kAdd : Into::kReplace);
    }

    const int64_t row = task.start + task.first;
    for (int64_t i = 0; i < count; i += kLanes) scale(mixed + i, 1.f / total[i / kLanes]);
    transpose(mixed, kQueries, a_.out + row * width + task.head * dim, width, dim, count, false);
    for (int64_t i = 0; i < count; ++i) {
      a_.log_total[task.head * a_.rows + row + i] =
          top[i / kLanes][i % kLanes] + std::log(total[i / kLanes][i % kLanes]);
    }
  }

 private:
  // The values from the step `key` on, transposed. A query gives a later step a weight of zero, but
  // zero times infinity is NaN. So a value that is not finite is replaced by zeros, and its
  // `weights` become NaN for the queries that do see it.
  Left values(const Task& task, int64_t key, int64_t keys, float* weights) {
    const int64_t dim = a_.dim, stride = 3 * a_.heads * dim;
    const float* const given = tile_.at(2, key);
    if (!a_.causal || key + keys <= task.first || all_finite(given, stride, keys, dim)) {
      return {given, 1, stride};
    }
    copy_rows(given, stride, values_.data(), dim, keys, dim, false);
    for (int64_t j = 0; j < keys; ++j) {
      if (all_finite(given + j * stride, stride, 1, dim)) continue;
      std::fill_n(values_.data() + j * dim, dim, 0.f);
      const int64_t first_query = std::max<int64_t>(key + j - task.first, 0);
      std::fill(weights + j * kQueries + first_query, weights + (j + 1) * kQueries, NAN);
    }
    return {values_.data(), 1, dim};
  }

  void scale(float* columns, Floats factor) const {
    for (int64_t d = 0; d < a_.dim; ++d, columns += kQueries)
      store(columns, load(columns) * factor);
  }

  const Attention& a_;
  const StopFlag& stop_;
  QueryTile tile_;
  Scratch mixed_, values_;
};

// One thread takes a whole head of a sequence, so sums over queries have one order and no race.
class Backward {
 public:
  Backward(const Attention& a, const AttentionGradients& grad, int64_t longest,
           const StopFlag& stop)
      : a_(a),
        grad_(grad),
        stop_(stop),
        padded_(round_up(a.dim)),
        tile_(a),
        q_(kQueries * padded_),
        grad_out_(kQueries * padded_),
        grad_out_t_(a.dim * kQueries),
        grad_q_t_(a.dim * kQueries),
        grad_scores_(kKeys * kQueries),
        grad_k_(longest * padded_),
        grad_v_(longest * padded_) {}

  void run(const Task& task) {
    // The last tile sees every key. It goes first and starts the sums, which thus need no zeroing.
    const int64_t last = (task.length - 1) / kQueries * kQueries, width = a_.heads * a_.dim;
    for (int64_t first = last; first >= 0; first -= kQueries) {
      if (stop_) return;
      add_tile(task, first, first == last ? Into::kReplace : Into::kAdd);
    }
    float* const to = grad_.qkv + task.start * 3 * width + task.head * a_.dim;
    copy_rows(grad_k_.data(), padded_, to + width, 3 * width, task.length, a_.dim, false);
    copy_rows(grad_v_.data(), padded_, to + 2 * width, 3 * width, task.length, a_.dim, false);
  }

 private:
  void add_tile(const Task& task, int64_t first, Into into) {
    tile_.open(task, first);
    const int64_t count = tile_.count, dim = a_.dim, width = a_.heads * dim;
    const int64_t row = task.start + first, place = row * width + task.head * dim;
    const int64_t statistics = task.head * a_.rows + row;
    copy_rows(tile_.at(0, first), 3 * width, q_.data(), padded_, count, dim, true);
    copy_rows(grad_.out + place, width, grad_out_.data(), padded_, count, dim, true);
    transpose(grad_out_.data(), padded_, grad_out_t_.data(), kQueries, count, dim, true);

    // delta = out . grad_out, the softmax's mean incoming gradient. grad_q_t_ is free for now.
    Floats delta[kQueries / kLanes] = {}, grad_decay[kQueries / kLanes] = {};
    transpose(a_.out + place, width, grad_q_t_.data(), kQueries, count, dim, true);
    for (int64_t i = 0; i < count; i += kLanes) {
      for (int64_t at = i; at < dim * kQueries; at += kQueries) {
        delta[i / kLanes] += load(grad_q_t_.data() + at) * load(grad_out_t_.data() + at);
      }
    }

    const float scale = 1 / std::sqrt(float(dim));
    float* const ds = grad_scores_.data();
    for (int64_t key = 0; key < tile_.visible; key += kKeys) {
      const int64_t keys = std::min(kKeys, tile_.visible - key);
      float* const p = tile_.scores(key, keys);
      matmul({tile_.at(2, key), 3 * width}, {grad_out_t_.data(), kQueries}, {ds, kQueries}, keys,
             dim, count);
      for (int64_t i = 0, v = 0; i < count; i += kLanes, ++v) {
        const Floats log_total = load_first(a_.log_total + statistics + i, count - i);
        for (int64_t j = 0, at = i; j < keys; ++j, at += kQueries) {
          const Floats weight = weight_of(load(p + at) - log_total);
          const Floats grad_score = weight * (load(ds + at) - delta[v]);
          if (a_.times) grad_decay[v] -= grad_score * tile_.gaps(key + j, i);
          store(p + at, weight);
          store(ds + at, grad_score * scale);
        }
      }
      matmul({p, kQueries}, {grad_out_.data(), padded_}, {grad_v_.data() + key * padded_, padded_},
             keys, count, dim, into);
      matmul({ds, kQueries}, {q_.data(), padded_}, {grad_k_.data() + key * padded_, padded_}, keys,
             count, dim, into);
      matmul({tile_.at(1, key), 1, 3 * width}, {ds, kQueries}, {grad_q_t_.data(), kQueries}, dim,
             keys, count, key > 0 ? Into::kAdd : Into::kReplace);
    }

    float* const grad_q = grad_.qkv + row * 3 * width + task.head * dim;
    transpose(grad_q_t_.data(), kQueries, grad_q, 3 * width, dim, count, false);
    for (int64_t i = 0; a_.times && i < count; i += kLanes) {
      store_first(grad_.decay + statistics + i, grad_decay[i / kLanes], count - i);
    }
  }

  const Attention& a_;
  const AttentionGradients& grad_;
  const StopFlag& stop_;
  const int64_t padded_;
  QueryTile tile_;
  Scratch q_, grad_out_;           // [kQueries, padded_]
  Scratch grad_out_t_, grad_q_t_;  // [D, kQueries]
  Scratch grad_scores_;            // [kKeys, kQueries]
  Scratch grad_k_, grad_v_;        // [longest, padded_]
};

}  // namespace

double attention_work(const Attention& a) {
  double pairs = 0;
  for (int64_t b = 0; b < a.sequences; ++b) {
    const int64_t length = a.offsets[b + 1] - a.offsets[b];
    pairs += double(length) * round_up(length);
  }
  return pairs * a.heads * a.dim;
}

void attention_forward(const Attention& attention, int threads, const StopFlag& stop) {
  const std::vector<Task> tasks = tasks_of(attention, kQueries, threads);
  run_tasks<Forward>(tasks, threads, attention, stop);
}

void attention_backward(const Attention& attention, const AttentionGradients& grad, int threads,
                        const StopFlag& stop) {
  const std::vector<Task> tasks = tasks_of(attention, attention.rows, threads);
  prefer_huge_pages(grad.qkv, attention.rows * 3 * attention.heads * attention.dim);
  if (!tasks.empty()) run_tasks<Backward>(tasks, threads, attention, grad, tasks[0].length, stop);
}

}  // namespace pytsm
