#include "cpu/normal_scores.h"

#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pytsm::normal_scores {
namespace {

using simd::Floats;

constexpr int64_t kRowsATask = 64;  // so few that they stay in the cache from column to column

// One vector of neighbouring columns, whose curves stay in registers.
void map_columns(const Problem& p, int64_t column, int64_t begin, int64_t end) {
  const int64_t count = p.columns - column, folded = p.folded - column;
  const auto load = [&](const float* from, int64_t row) {
    return simd::load_first(from + row * p.columns + column, count);
  };
  Floats knots[kKnots], slopes[kKnots - 1];
  for (int64_t k = 0; k < kKnots; ++k) knots[k] = load(p.knots, k);
  for (int64_t k = 0; k + 1 < kKnots; ++k) {
    const Floats width = knots[k + 1] - knots[k];
    slopes[k] = width > 0 ? (load(p.scores, k + 1) - load(p.scores, k)) / width : Floats{};
  }
  const Floats lowest = load(p.scores, 0);
  const Floats size = folded > 0 ? simd::load_first(p.sizes + column, folded) : Floats{};
  for (int64_t row = begin; row < end; ++row) {
    const Floats value = load(p.table, row);
    Floats score = lowest;
    for (int64_t k = 0; k + 1 < kKnots; ++k) {
      score += slopes[k] * (simd::min(knots[k + 1], simd::max(knots[k], value)) - knots[k]);
    }
    float* const out = p.out + row * (p.columns + p.folded) + column;
    simd::store_first(out, value == value ? score : Floats{}, count);
    if (folded <= 0) continue;
    simd::store_first(out + p.columns, value == value ? simd::abs(score) - size : Floats{}, folded);
  }
}

}  // namespace

void run(const Problem& p, int threads) {
  parallel_for((p.rows + kRowsATask - 1) / kRowsATask, threads, [&](int64_t task) {
    const int64_t begin = task * kRowsATask, end = std::min(begin + kRowsATask, p.rows);
    for (int64_t column = 0; column < p.columns; column += simd::kLanes) {
      map_columns(p, column, begin, end);
    }
  });
}

}  // namespace pytsm::normal_scores
