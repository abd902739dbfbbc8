#include "cpu/summary.h"

#include <algorithm>
#include <cmath>

#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pytsm::summary {
namespace {

using simd::Floats;

constexpr int64_t kCellsWorthThreads = 1 << 16;

// Up to one vector of neighbouring variables of one row. The second pass reads from cache.
void summarize(const float* x, int64_t steps, int64_t stride, int64_t width, int64_t segments,
               float* out) {
  const Floats zero{}, one = simd::splat(1.f);
  Floats count{}, first{}, total{}, change{}, last{};
  Floats low = simd::splat(INFINITY), high = -low;
  for (int64_t step = 0; step < steps; ++step) {
    const Floats value = simd::load_first(x + step * stride, width);
    const auto seen = value == value;
    const Floats current = seen ? value : last, previous = count > zero ? last : current;
    first = count > zero ? first : current;
    total += seen ? value - first : zero;  // from the first value, so a constant's mean is exact
    change += simd::max(current - previous, previous - current);
    count += seen ? one : zero;
    low = simd::min(value, low);
    high = simd::max(value, high);
    last = current;
  }

  const Floats mean = first + total / simd::max(count, one);
  Floats squares{};
  for (int64_t segment = 0, step = 0; segment < segments; ++segment) {
    Floats sum{}, inside{};
    for (; step * segments < (segment + 1) * steps; ++step) {
      const Floats difference = simd::load_first(x + step * stride, width) - mean;
      const auto seen = difference == difference;
      const Floats deviation = seen ? difference : zero;
      squares += deviation * deviation;
      sum += deviation;
      inside += seen ? one : zero;
    }
    simd::store_first(out + (kStatistics + segment) * stride, sum / simd::max(inside, one), width);
  }

  const Floats results[kStatistics] = {mean,
                                       last,
                                       count > zero ? low : zero,
                                       count > zero ? high : zero,
                                       squares / simd::max(count, one),
                                       change / simd::max(count - one, one),
                                       count};
  for (int64_t which = 0; which < kStatistics; ++which) {
    simd::store_first(out + which * stride, results[which], width);
  }
}

}  // namespace

void run(const Problem& problem, int threads) {
  const int64_t batch = problem.batch, steps = problem.steps, variables = problem.variables;
  const bool large = batch * steps * variables > kCellsWorthThreads;
  const auto summarize_row = [&](int64_t row) {
    const int64_t length =
        problem.lengths ? std::clamp<int64_t>(problem.lengths[row], 0, steps) : steps;
    for (int64_t first = 0; first < variables; first += simd::kLanes) {
      summarize(problem.x + row * steps * variables + first, length, variables, variables - first,
                problem.segments,
                problem.statistics + row * (kStatistics + problem.segments) * variables + first);
    }
  };
  parallel_for(batch, large ? threads : 1, summarize_row, /*chunk=*/8);
}

}  // namespace pytsm::summary
