// Some neighbouring runs of the history, laid out in the cache for all the queries to scan.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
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

// simd::min in one instruction, which GCC does not find by itself for AVX-512.
inline Floats lesser(Floats a, Floats b) {
#ifdef __AVX512F__
  return _mm512_maskz_min_ps(-1, a, b);
#else
  return simd::min(a, b);
#endif
}

inline float smallest_lane(Floats values) {
  float lanes[kLanes];
  simd::store(lanes, values);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] = std::min(lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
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
      copy_column(problem_.columns[variable], first, steps, means(variable, segments_.size() - 1));
    }
    for (int64_t variable = 0; variable < problem_.variables; ++variable) {
      float* const values = means(variable, segments_.size() - 1);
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
      int64_t step = 0;
      for (; step + 4 <= steps; step += 4) {  // one store for four values
        const float* const at = from + step * width;
        const float four[] = {at[0], at[width], at[2 * width], at[3 * width]};
        std::memcpy(to + step, four, sizeof four);
      }
      for (; step < steps; ++step) to[step] = from[step * width];
    }
    simd::store(to + steps, simd::splat(to[steps - 1]));
  }

  // Takes a large offset out of the values and, for shapes, brings them to a size whose squares
  // float32 holds. Neither step rounds. Returns whether there are gaps.
  bool center(int64_t variable, float* values, int64_t steps) {
    Floats lows = simd::splat(INFINITY), negated_highs = lows, smalls = lows, gaps{};
    for (int64_t at = 0; at < steps; at += kLanes) {
      const Floats value = simd::load(values + at);
      lows = lesser(value, lows);
      negated_highs = lesser(-value, negated_highs);
      smalls = lesser(value != 0 ? simd::abs(value) : simd::splat(INFINITY), smalls);
      gaps = value == value ? gaps : value;
    }
    const float low = smallest_lane(lows), high = -smallest_lane(negated_highs);
    // Two floats within a factor of two of each other have an exact difference.
    const bool close = low <= high && (low > 0 ? high <= 2 * low : high < 0 && low >= 2 * high);
    const float offset = offsets_[variable] = close ? low + (high - low) / 2 : 0;
    const float size = std::max({high - offset, offset - low, 0.f});
    fits_float32_ &= std::max(high, -low) < 0x1p120f;
    float factor = 1;
    if (!problem_.weights && size > 0) {
      const float smallest = smallest_lane(smalls);
      fits_float32_ &= size > 0x1p-90f && smallest > size * 0x1p-58f;
      const bool fits_as_it_is = size < 0x1p31f && smallest > 0x1p-28f;
      if (fits_float32_ && !fits_as_it_is) factor = std::ldexp(1.f, 30 - std::ilogb(size));
    }
    for (int64_t at = 0; at < steps && (close || factor != 1); at += kLanes) {
      simd::store(values + at, (simd::load(values + at) - offset) * factor);
    }
    return simd::nonzero_bits(gaps);
  }

  // Each pass makes the segments two or four times as long, so that rounding grows only with the
  // logarithm of the length.
  void average_segments(int64_t variable, int64_t steps) const {
    const float* from = means(variable, segments_.size() - 1);
    int64_t length = 1;
    for (int64_t level = std::ssize(segments_) - 2; level >= 0; --level) {
      float* const to = means(variable, level);
      const auto pair = [&](int64_t at) {
        return simd::load(from + at) + simd::load(from + at + length);
      };
      for (; 4 * length <= segments_[level]; length *= 4, from = to) {
        for (int64_t at = 0; at <= steps - 4 * length; at += kLanes) {
          simd::store(to + at, 0.25f * (pair(at) + pair(at + 2 * length)));
        }
      }
      for (; length < segments_[level]; length *= 2, from = to) {
        for (int64_t at = 0; at <= steps - 2 * length; at += kLanes) {
          simd::store(to + at, 0.5f * pair(at));
        }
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
    // The moments of two neighbouring parts together, given their numbers of steps.
    const auto joining = [=](int64_t left_steps, int64_t right_steps) {
      const Floats usual_count = simd::splat(left_steps);
      const Floats usual_share = simd::splat(float(right_steps) / (left_steps + right_steps));
      return [=](const Moments& a, const Moments& b) {
        const Floats share = kGappy ? b.count / simd::max(a.count + b.count, one) : usual_share;
        const Floats change = b.mean - a.mean, pairs = (kGappy ? a.count : usual_count) * share;
        return Moments{a.count + b.count, a.mean + change * share,
                       a.squares + b.squares + change * change * pairs};
      };
    };
    // Stores the moments of runs twice as long, or one step longer than that.
    const auto extend = [&](auto part, auto has_extra_step) {
      const int64_t half = length;
      length = 2 * half + has_extra_step;
      const auto halves = joining(half, half), with_step = joining(2 * half, 1);
      for (int64_t at = 0, end = runs + full - length; at < end; at += kLanes) {
        Moments run = halves(part(at), part(at + half));
        if (has_extra_step) run = with_step(run, single(at + 2 * half));
        simd::store(means + at, run.mean);
        simd::store(squares + at, run.squares);
        if (kGappy) simd::store(counts + at, run.count);
      }
    };
    const auto pair = [=, join = joining(1, 1)](int64_t at) {
      return join(single(at), single(at + 1));
    };
    const auto triple = [=, join = joining(2, 1)](int64_t at) {
      return join(pair(at), single(at + 2));
    };
    const auto extend_by = [&](auto part, int bit) {
      full >> bit & 1 ? extend(part, std::true_type()) : extend(part, std::false_type());
    };
    // The leading bits of the length are done in registers, straight from the values.
    int bit = int(std::bit_width(uint64_t(full))) - 2;
    if (bit == 0) {
      extend_by(single, bit);
    } else {
      length = full >> bit--;
      length == 2 ? extend_by(pair, bit) : extend_by(triple, bit);
    }
    while (--bit >= 0) extend_by(stored, bit);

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
