#include "cpu/pooling.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/matmul.h"
#include "cpu/tasks.h"

namespace pytsm {
namespace {

using namespace simd;

constexpr int64_t kVisits = 48;  // taken at a time

// Some whole sequences. Groups do not depend on the threads, so neither does any sum's order.
struct Group {
  int64_t number, first, stop;
};

std::vector<Group> groups_of(const Pooling& p) {
  const int64_t rows = std::max<int64_t>(128, p.rows / 64);
  std::vector<Group> groups;
  for (int64_t first = 0, b = 1; b <= p.sequences; ++b) {
    if (b < p.sequences && p.offsets[b] - p.offsets[first] < rows) continue;
    groups.push_back({int64_t(groups.size()), first, b});
    first = b;
  }
  return groups;
}

float dot(const float* a, const float* b, int64_t count) {
  Floats total{};
  for (int64_t i = 0; i < count; i += kLanes) {
    total += load_first(a + i, count - i) * load_first(b + i, count - i);
  }
  return sum(total);
}

// to += factor * from
void add_scaled(float* to, float factor, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t left = count - i;
    store_first(to + i, load_first(to + i, left) + factor * load_first(from + i, left), left);
  }
}

// The gate's softmax.
struct Shares {
  Shares(const Pooling& p, int64_t b)
      : local(1 / (1 + std::exp(p.gate[2 * b + 1] - p.gate[2 * b]))),
        global(1 / (1 + std::exp(p.gate[2 * b] - p.gate[2 * b + 1]))) {}
  const float local, global;
};

// The time features and keys of up to kVisits visits. Rows are padded to whole vectors.
class Keys {
 public:
  explicit Keys(const Pooling& p)
      : features(kVisits, p.features),
        keys(kVisits, p.key_size),
        scale(1 / std::sqrt(float(p.key_size))),
        p_(p),
        weight_(Panels::floats(p.features, p.key_size)) {
    pack_transposed(p.key_weight, p.key_size, p.features, {weight_.data(), p.features});
  }

  Floats phases(int64_t row, int64_t f) const {
    const int64_t left = p_.features - f;
    return p_.ages[row] * load_first(p_.time_weight + f, left) + load_first(p_.time_bias + f, left);
  }

  void build(int64_t row, int64_t count) {
    for (int64_t t = 0; t < count; ++t) {
      for (int64_t f = 0; f < p_.features; f += kLanes) {
        const Floats phase = phases(row + t, f), twice_square = 2.f * phase * phase;
        store(features[t] + f, twice_square > 80.f ? Floats{} : 2.f * sigmoid(-twice_square));
      }
    }
    matmul({features[0], features.stride}, Panels{weight_.data(), p_.features},
           {keys[0], keys.stride}, count, p_.features, p_.key_size);
    for (int64_t t = 0; t < count; ++t) {
      for (int64_t s = 0; s < p_.key_size; s += kLanes) {
        const Floats key = load(keys[t] + s) + load_first(p_.key_bias + s, p_.key_size - s);
        store(keys[t] + s, max(Floats{}, key));
      }
    }
  }

  Rows features, keys;
  const float scale;  // of a key's product with the query

 private:
  const Pooling& p_;
  Scratch weight_;
};

// In place, over every third float.
void softmax(float* scores, int64_t count) {
  float top = -INFINITY;
  double total = 0;
  for (int64_t t = 0; t < count; ++t) top = std::max(top, scores[3 * t]);
  for (int64_t t = 0; t < count; ++t) total += scores[3 * t] = std::exp(scores[3 * t] - top);
  for (int64_t t = 0; t < count; ++t) scores[3 * t] *= float(1 / total);
}

class Forward {
 public:
  Forward(const Pooling& p, float* pooled) : p_(p), pooled_(pooled), keys_(p) {}

  void run(const Group& group) {
    for (int64_t b = group.first; b < group.stop; ++b) pool(b);
  }

 private:
  void pool(int64_t b) {
    const int64_t start = p_.offsets[b], stop = p_.offsets[b + 1], width = p_.width;
    const float* query = p_.query + b * p_.key_size;
    for (int64_t row = start; row < stop; ++row) {
      const int64_t t = (row - start) % kVisits;
      if (t == 0) keys_.build(row, std::min(kVisits, stop - row));
      p_.weights[3 * row] = dot(p_.hidden + row * width, p_.local_weight, width);
      p_.weights[3 * row + 1] = dot(keys_.keys[t], query, p_.key_size) * keys_.scale;
    }
    softmax(p_.weights + 3 * start, stop - start);
    softmax(p_.weights + 3 * start + 1, stop - start);

    const Shares shares(p_, b);
    std::fill_n(pooled_ + b * width, width, 0.f);
    for (int64_t row = start; row < stop; ++row) {
      float* const weights = p_.weights + 3 * row;
      weights[2] = shares.local * weights[0] + shares.global * weights[1];
      add_scaled(pooled_ + b * width, weights[2], p_.hidden + row * width, width);
    }
  }

  const Pooling& p_;
  float* const pooled_;
  Keys keys_;
};

class Backward {
 public:
  // Each group adds to its own row of `sums`, laid out like PoolingGradients::parameters.
  Backward(const Pooling& p, const PoolingGradients& grad, float* sums)
      : p_(p),
        grad_(grad),
        sums_(sums),
        keys_(p),
        weight_(p.key_size, p.features),
        grad_weight_(p.key_size, p.features),
        grad_features_(kVisits, p.features) {
    copy_rows(p.key_weight, p.features, weight_[0], weight_.stride, p.key_size, p.features, true);
  }

  void run(const Group& group) {
    float* const sums = sums_ + group.number * p_.parameter_count();
    grad_local_weight_ = sums;
    grad_time_weight_ = grad_local_weight_ + p_.width;
    grad_time_bias_ = grad_time_weight_ + p_.features;
    grad_key_bias_ = grad_time_bias_ + p_.features + p_.key_size * p_.features;
    std::fill_n(sums, p_.parameter_count(), 0.f);
    std::fill_n(grad_weight_[0], p_.key_size * grad_weight_.stride, 0.f);
    for (int64_t b = group.first; b < group.stop; ++b) unpool(b);
    copy_rows(grad_weight_[0], grad_weight_.stride, grad_time_bias_ + p_.features, p_.features,
              p_.key_size, p_.features, false);
  }

 private:
  void unpool(int64_t b) {
    const int64_t start = p_.offsets[b], stop = p_.offsets[b + 1], width = p_.width;
    const float* grad_pooled = grad_.pooled + b * width;
    const Shares shares(p_, b);
    // Each softmax's backward pass starts from the mean of its incoming gradient. A visit's row of
    // the hidden gradient keeps that of its fused weight until the second pass.
    double local_mean = 0, global_mean = 0, grad_lead = 0;
    for (int64_t row = start; row < stop; ++row) {
      const float *weights = p_.weights + 3 * row, *given = grad_.weights + 3 * row;
      const float grad_fused = dot(p_.hidden + row * width, grad_pooled, width) + given[2];
      grad_.hidden[row * width] = grad_fused;
      local_mean += weights[0] * (shares.local * grad_fused + given[0]);
      global_mean += weights[1] * (shares.global * grad_fused + given[1]);
      grad_lead += (weights[0] - weights[1]) * grad_fused;
    }
    grad_.gate[2 * b] = grad_lead * shares.local * shares.global;
    grad_.gate[2 * b + 1] = -grad_.gate[2 * b];

    std::fill_n(grad_.query + b * p_.key_size, p_.key_size, 0.f);
    for (int64_t first = start; first < stop; first += kVisits) {
      const int64_t count = std::min(kVisits, stop - first);
      float grad_matches[kVisits];
      for (int64_t t = 0, row = first; t < count; ++t, ++row) {
        const float *weights = p_.weights + 3 * row, *given = grad_.weights + 3 * row;
        float* const grad_hidden = grad_.hidden + row * width;
        const float grad_fused = grad_hidden[0];
        const float grad_local = weights[0] * (shares.local * grad_fused + given[0] - local_mean);
        grad_matches[t] = weights[1] * (shares.global * grad_fused + given[1] - global_mean);
        for (int64_t i = 0; i < width; i += kLanes) {
          const Floats by_sum = weights[2] * load_first(grad_pooled + i, width - i);
          const Floats by_score = grad_local * load_first(p_.local_weight + i, width - i);
          store_first(grad_hidden + i, by_sum + by_score, width - i);
        }
        add_scaled(grad_local_weight_, grad_local, p_.hidden + row * width, width);
      }
      unbuild_keys(b, first, count, grad_matches);
    }
  }

  // From the gradients of `count` visits' global scores to those of the query and the parameters.
  void unbuild_keys(int64_t b, int64_t row, int64_t count, const float* grad_matches) {
    const int64_t key_size = p_.key_size, size = p_.features;
    const Rows &keys = keys_.keys, &features = keys_.features;
    keys_.build(row, count);
    for (int64_t t = 0; t < count; ++t) {  // each key gives way to its gradient
      const float grad_match = grad_matches[t] * keys_.scale;
      add_scaled(grad_.query + b * key_size, grad_match, keys[t], key_size);
      for (int64_t s = 0; s < key_size; s += kLanes) {
        const Floats query = load_first(p_.query + b * key_size + s, key_size - s);
        store(keys[t] + s, load(keys[t] + s) > 0.f ? grad_match * query : Floats{});
      }
      add_scaled(grad_key_bias_, 1, keys[t], key_size);
    }
    matmul({keys[0], 1, keys.stride}, {features[0], features.stride},
           {grad_weight_[0], grad_weight_.stride}, key_size, count, size, Into::kAdd);
    matmul({keys[0], keys.stride}, {weight_[0], weight_.stride},
           {grad_features_[0], grad_features_.stride}, count, key_size, size);
    for (int64_t t = 0; t < count; ++t) {
      float* const grad_phases = grad_features_[t];
      for (int64_t f = 0; f < size; f += kLanes) {
        const Floats feature = load(features[t] + f);
        const Floats slope = feature * (feature - 2.f) * 2.f * keys_.phases(row + t, f);
        store(grad_phases + f, load(grad_phases + f) * slope);
      }
      add_scaled(grad_time_weight_, p_.ages[row + t], grad_phases, size);
      add_scaled(grad_time_bias_, 1, grad_phases, size);
    }
  }

  const Pooling& p_;
  const PoolingGradients& grad_;
  float* const sums_;
  Keys keys_;
  Rows weight_, grad_weight_, grad_features_;  // the keys' weight and its gradient are [S,F]
  float *grad_local_weight_, *grad_time_weight_, *grad_time_bias_, *grad_key_bias_;
};

}  // namespace

void pooling_forward(const Pooling& pooling, float* pooled, int threads) {
  run_tasks<Forward>(groups_of(pooling), threads, pooling, pooled);
}

void pooling_backward(const Pooling& pooling, const PoolingGradients& grad, int threads) {
  const std::vector<Group> groups = groups_of(pooling);
  const int64_t count = pooling.parameter_count();
  const Scratch sums(groups.size() * count);
  run_tasks<Backward>(groups, threads, pooling, grad, sums.data());
  std::fill_n(grad.parameters, count, 0.f);
  for (const Group& group : groups) {
    add_scaled(grad.parameters, 1, sums.data() + group.number * count, count);
  }
}

}  // namespace pytsm
