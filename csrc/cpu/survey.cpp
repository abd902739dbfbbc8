#include "cpu/survey.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <type_traits>
#include <vector>

#include "cpu/find_exact.h"
#include "cpu/threads.h"

namespace pytsm::survey {
namespace {

constexpr int64_t kBlockSteps = 1024, kStepsWorthThreads = 1 << 17;

// Calls visit(part, first, count, last) for blocks that cover the series; `last` ends its series.
template <class Visit>
void for_each_block(const Series& series, int threads, Visit visit) {
  std::vector<int64_t> ends(series.count);
  std::partial_sum(series.lengths, series.lengths + series.count, ends.begin());
  const int64_t steps = series.count ? ends.back() : 0;
  parallel_for(kParts, steps > kStepsWorthThreads ? threads : 1, [&](int64_t part) {
    int64_t at = steps * part / kParts;
    int64_t which = std::upper_bound(ends.begin(), ends.end(), at) - ends.begin();
    for (const int64_t end = steps * (part + 1) / kParts; at < end;) {
      while (ends[which] == at) ++which;
      const int64_t left = ends[which] - at, count = std::min({left, end - at, kBlockSteps});
      visit(part, series.firsts[which] + series.lengths[which] - left, count, count == left);
      at += count;
    }
  });
}

template <class Tick>
void ranges_of(const Tick* ticks, const Series& series, double* ranges, int threads) {
  for (int64_t part = 0; part < kParts; ++part) {
    ranges[2 * part] = INFINITY;
    ranges[2 * part + 1] = 0;
  }
  for_each_block(series, threads, [&](int64_t part, int64_t first, int64_t count, bool last) {
    if (count == last) return;
    // Spans are never negative, so their bits have the order of their values.
    uint64_t shortest = UINT64_MAX, longest = 0;
    for (int64_t at = first; at < first + count - last; ++at) {
      const uint64_t span = std::is_integral_v<Tick>
                                ? uint64_t(ticks[at + 1]) - uint64_t(ticks[at])
                                : __builtin_bit_cast(uint64_t, std::abs(ticks[at + 1] - ticks[at]));
      shortest = std::min(shortest, span);
      longest = std::max(longest, span);
    }
    const auto value = [](uint64_t span) {
      return std::is_integral_v<Tick> ? double(span) : __builtin_bit_cast(double, span);
    };
    ranges[2 * part] = std::min(ranges[2 * part], value(shortest));
    ranges[2 * part + 1] = std::max(ranges[2 * part + 1], value(longest));
  });
}

}  // namespace

void column_moments(const float* table, int64_t width, const int64_t* columns, int64_t variables,
                    const Series& series, double* moments, int threads) {
  std::fill_n(moments, kParts * 3 * variables, 0);
  for_each_block(series, threads, [&](int64_t part, int64_t first, int64_t count, bool) {
    double* const counts = moments + part * 3 * variables;
    double *const means = counts + variables, *const squares = means + variables;
    find::Signal block(count);
    for (int64_t variable = 0; variable < variables; ++variable) {
      block.read(table + first * width + columns[variable], width);
      const double mean = block.mean(), change = mean - means[variable];
      const find::Signal::Sum added = block.squared_deviations(mean);
      if (added.count == 0) continue;
      const double share = added.count / (counts[variable] + added.count);
      squares[variable] += added.total + change * change * counts[variable] * share;
      means[variable] += change * share;
      counts[variable] += added.count;
    }
  });
}

void step_ranges(const int64_t* ticks, const Series& series, double* ranges, int threads) {
  ranges_of(ticks, series, ranges, threads);
}

void step_ranges(const double* ticks, const Series& series, double* ranges, int threads) {
  ranges_of(ticks, series, ranges, threads);
}

}  // namespace pytsm::survey
