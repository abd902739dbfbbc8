// Some neighbouring runs of the history, laid out in the cache for all the queries to scan.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "cpu/find.h"
#include "cpu/simd.h"
#include "cpu/workspace.h"

namespace pytsm::find {

using simd::Floats;
using simd::kLanes;

inline constexpr int kBlockVectors = 4;
inline constexpr int64_t kBlockRuns = kBlockVectors * kLanes;  // compared at once
inline constexpr int kMostLevels = 4;

inline Floats roots(Floats values) {
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = std::sqrt(values[lane]);
  return values;
}

inline float smallest_lane(Floats values) {
  float smallest = values[0];
  for (int lane = 1; lane < kLanes; ++lane) smallest = std::min<float>(smallest, values[lane]);
  return smallest;
}

// A run is first compared by the means of long segments, which gives a lower bound on its distance
// from few terms, then by shorter ones. These are their lengths; the last level is the steps alone.
inline std::vector<int64_t> segment_lengths(const Problem& problem) {
  const int64_t fewest = std::max<int64_t>(6 / problem.variables, problem.weights ? 2 : 4);
  // A shortlist's runs are all near, so that their means would rule out few.
  int64_t length = problem.owners ? 1 : std::bit_floor(uint64_t(problem.length / fewest));
  std::vector<int64_t> lengths;
  for (; length >= 4 && lengths.size() + 1 < kMostLevels; length /= 4) lengths.push_back(length);
  lengths.push_back(1);
  return lengths;
}

// A generous limit on float32's error in a sliding mean or spread, relative to the values' size.
inline float relative_rounding(int64_t length) {
  return 0x1p-24f * (6 * std::bit_width(uint64_t(length)) + 24);
}

class Tile {
 public:
  Tile(const Problem& problem, const std::vector<int64_t>& segments, int64_t most_runs)
      : problem_(problem),
        segments_(segments),
        rows_each_(segments.size() + (problem.weights ? 0 : 2)),
        rows_(problem.variables * rows_each_ + 2, most_runs + problem.length + 2 * kBlockRuns),
        offsets_(problem.variables) {
    // A block that passes the last run reads stale values, but never uninitialised ones.
    std::fill(rows_[0], rows_[problem.variables * rows_each_ + 2], 0.f);
  }

  // The mean of the segment that starts at each step, less `offset`; NaN if it has a gap.
  float* means(int64_t variable, int64_t level) const {
    return rows_[variable * rows_each_ + level];
  }
  float offset(int64_t variable) const { return offsets_[variable]; }

  // For shapes: (means - centers) * weights is z-normalised for the run that starts at each step,
  // and rounding moves that run's distance by at most `slack`.
  float* centers(int64_t variable) const { return means(variable, rows_each_ - 2); }
  float* weights(int64_t variable) const { return means(variable, rows_each_ - 1); }
  float* slack() const { return rows_[problem_.variables * rows_each_]; }

  bool has_gaps() const { return has_gaps_; }
  bool fits_float32() const { return fits_float32_; }  // if not, every run is measured exactly

  void load(int64_t first, int64_t runs) {
    const int64_t steps = runs + problem_.length - 1;
    has_gaps_ = false;
    fits_float32_ = true;
    if (!problem_.weights) std::fill_n(slack(), runs + kLanes, 0.f);
    for (int64_t variable = 0; variable < problem_.variables; ++variable) {
      float* const values = means(variable, segments_.size() - 1);
      copy_column(problem_.columns[variable], first, steps, values);
      const bool gappy = center(variable, values, steps);
      has_gaps_ |= gappy;
      average_segments(variable, steps);
      if (problem_.weights) continue;
      if (gappy) {
        normalise_runs<true>(variable, values, runs);
      } else {
        normalise_runs<false>(variable, values, runs);
      }
    }
  }

 private:
  // The last value is repeated to fill its vector.
  void copy_column(int64_t column, int64_t first, int64_t steps, float* to) const {
    const int64_t width = problem_.width;
    const float* const from = problem_.table + first * width + column;
    if (width == 1) {
      std::copy_n(from, steps, to);
    } else {
      for (int64_t step = 0; step < steps; ++step) to[step] = from[step * width];
    }
    simd::store(to + steps, simd::splat(to[steps - 1]));
  }

  // Takes a large offset out of the values and, for shapes, brings them to a size whose squares
  // float32 holds. Neither step rounds. Returns whether there are gaps.
  bool center(int64_t variable, float* values, int64_t steps) {
    Floats lows = simd::splat(INFINITY), highs = -lows, smalls = lows, gaps{};
    for (int64_t at = 0; at < steps; at += kLanes) {
      const Floats value = simd::load(values + at);
      lows = simd::min(value, lows);
      highs = simd::max(value, highs);
      smalls = value != 0 ? simd::min(simd::abs(value), smalls) : smalls;
      gaps = value == value ? gaps : value;
    }
    const float low = smallest_lane(lows), high = -smallest_lane(-highs);
    // Two floats within a factor of two of each other have an exact difference.
    const bool close = low <= high && (low > 0 ? high <= 2 * low : high < 0 && low >= 2 * high);
    const float offset = offsets_[variable] = close ? low + (high - low) / 2 : 0;
    const float size = std::max({high - offset, offset - low, 0.f});
    fits_float32_ &= std::max(high, -low) < 0x1p120f;
    float factor = 1;
    if (!problem_.weights && size > 0) {
      fits_float32_ &= size > 0x1p-90f && smallest_lane(smalls) > size * 0x1p-58f;
      if (fits_float32_) factor = std::ldexp(1.f, 30 - std::ilogb(size));
    }
    for (int64_t at = 0; at < steps && (close || factor != 1); at += kLanes) {
      simd::store(values + at, (simd::load(values + at) - offset) * factor);
    }
    return simd::nonzero_bits(gaps);
  }

  // Each pass doubles the segments, so that rounding grows only with the logarithm of the length.
  void average_segments(int64_t variable, int64_t steps) const {
    const float* from = means(variable, segments_.size() - 1);
    int64_t length = 1;
    for (int64_t level = std::ssize(segments_) - 2; level >= 0; --level) {
      for (float* const to = means(variable, level); length < segments_[level]; length *= 2) {
        for (int64_t at = 0; at <= steps - 2 * length; at += kLanes) {
          simd::store(to + at, 0.5f * (simd::load(from + at) + simd::load(from + at + length)));
        }
        from = to;
      }
    }
  }

  struct Moments {
    Floats count, mean, squares;  // squares: the summed squared deviations from the mean
  };

  // Builds each run's moments from those of its halves (Chan, Golub and LeVeque). Unlike running
  // sums, this subtracts no large squares, and a constant run gets a spread of exactly 0.
  template <bool kGappy>
  void normalise_runs(int64_t variable, const float* values, int64_t runs) const {
    float *const means = centers(variable), *const squares = weights(variable);
    float *const slacks = slack(), *const counts = slacks + rows_.stride;
    const int64_t full = problem_.length;
    const Floats zero{}, one = simd::splat(1);
    int64_t length = 1;  // of the runs whose moments are stored

    const auto single = [=](int64_t at) {
      const Floats value = simd::load(values + at);
      if (!kGappy) return Moments{one, value, zero};
      return Moments{value == value ? one : zero, value == value ? value : zero, zero};
    };
    const auto stored = [=](int64_t at) {
      return Moments{simd::load(counts + at), simd::load(means + at), simd::load(squares + at)};
    };
    const auto extend = [&](auto left, auto right, int64_t added) {
      const int64_t shift = length, end = runs + full - length - added;
      const Floats usual_count = simd::splat(length);
      const Floats usual_share = simd::splat(float(added) / (length + added));
      for (int64_t at = 0; at < end; at += kLanes) {
        const Moments a = left(at), b = right(at + shift);
        const Floats share = kGappy ? b.count / simd::max(a.count + b.count, one) : usual_share;
        const Floats change = b.mean - a.mean, pairs = (kGappy ? a.count : usual_count) * share;
        simd::store(means + at, a.mean + change * share);
        simd::store(squares + at, a.squares + b.squares + change * change * pairs);
        if (kGappy) simd::store(counts + at, a.count + b.count);
      }
      length += added;
    };
    for (int bit = int(std::bit_width(uint64_t(full))) - 2; bit >= 0; --bit) {
      if (length == 1) {
        extend(single, single, 1);
      } else {
        extend(stored, stored, length);
      }
      if (full >> bit & 1) extend(stored, single, 1);
    }

    const float rounding = relative_rounding(full) * std::sqrt(float(full));
    for (int64_t at = 0; at < runs; at += kLanes) {
      const Moments run = stored(at);
      const Floats count = kGappy ? run.count : simd::splat(full);
      const Floats weight = run.squares > 0 ? roots(count / run.squares) : zero;
      simd::store(squares + at, weight);
      const Floats error = rounding * (1 + simd::abs(run.mean) * weight);
      simd::store(slacks + at, simd::load(slacks + at) + error);
    }
  }

  const Problem& problem_;
  const std::vector<int64_t>& segments_;
  const int64_t rows_each_;
  const Rows rows_;
  std::vector<float> offsets_;
  bool has_gaps_ = false, fits_float32_ = true;
};

}  // namespace pytsm::find
