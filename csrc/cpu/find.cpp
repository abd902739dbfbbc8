#include "cpu/find.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <span>

#include "cpu/find_contenders.h"
#include "cpu/find_tile.h"
#include "cpu/threads.h"

namespace pytsm::find {
namespace {

constexpr int64_t kGroupTerms = 8;  // summed between two chances to give up
constexpr int64_t kCellsWorthThreads = 1 << 20;

// One segment of a query: where it starts, and its mean after centering and weighting.
struct Term {
  int32_t start;
  float target;
};

// Terms of one variable.
struct Group {
  int64_t variable, count;
  Term terms[kGroupTerms];
  float size;  // the sum of their squared targets
};

// A query as the scan reads it. Its most extreme terms come first, since most runs miss them most.
struct Query {
  ExactQuery exact;
  std::vector<std::vector<Group>> levels;
  std::vector<double> centers, norms;  // Euclidean: each variable's mean, and its targets' norm

  Query() = default;
  Query(const Problem& problem, const std::vector<int64_t>& segments, int64_t query)
      : exact(problem, query), levels(segments.size()) {
    std::vector<Term> terms;
    for (int64_t variable = 0; variable < problem.variables; ++variable) {
      const Signal& signal = exact.signals[variable];
      const double mean = signal.mean(), center = problem.weights && mean == mean ? mean : 0;
      const double weight = problem.weights ? problem.weights[variable] : 1;
      for (size_t level = 0; level < segments.size(); ++level) {
        const int64_t length = segments[level];
        terms.clear();
        for (int64_t start = 0; start + length <= problem.length; start += length) {
          double sum = 0;
          for (int64_t step = start; step < start + length; ++step) sum += signal[step] - center;
          if (sum == sum) terms.push_back({int32_t(start), float(sum / length * weight)});
        }
        add_groups(variable, terms, levels[level]);
      }
      double squares = 0;
      for (const Term& term : terms) squares += double(term.target) * term.target;
      centers.push_back(center);
      norms.push_back(std::sqrt(squares));
    }
    for (std::vector<Group>& groups : levels) {
      std::sort(groups.begin(), groups.end(), [](auto& a, auto& b) { return a.size > b.size; });
    }
  }

  static void add_groups(int64_t variable, std::vector<Term>& terms, std::vector<Group>& groups) {
    std::sort(terms.begin(), terms.end(),
              [](Term a, Term b) { return std::abs(a.target) > std::abs(b.target); });
    for (size_t at = 0; at < terms.size(); ++at) {
      if (at % kGroupTerms == 0) groups.push_back({variable, 0, {}, 0});
      Group& group = groups.back();
      group.terms[group.count++] = terms[at];
      group.size += terms[at].target * terms[at].target;
    }
  }
};

// The runs of one tile.
struct Task {
  int64_t span, first, runs;
};

// What the threads share.
struct Search {
  const Problem& problem;
  const StopFlag& stop;
  std::vector<int64_t> segments;
  int64_t tile_runs;
  std::vector<Query> queries;
  std::vector<std::atomic<double>> bounds;  // the lowest of the threads' bounds
};

// Fetches the next tile's steps from memory a little at a time, while this tile is scanned.
class Prefetcher {
 public:
  void aim(const Problem& problem, const Task& task) {
    at_ = problem.table + task.first * problem.width;
    // In a wide table, most cache lines hold none of the variables.
    const bool narrow = problem.width <= kLine * problem.variables;
    left_ = narrow ? (task.runs + problem.length) * problem.width : 0;
  }

  void fetch(int64_t cells) {
    for (; cells > 0 && left_ > 0; cells -= kLine, left_ -= kLine, at_ += kLine) {
      __builtin_prefetch(at_, /*rw=*/0, /*locality=*/2);
    }
  }

 private:
  static constexpr int64_t kLine = 16;
  const float* at_ = nullptr;
  int64_t left_ = 0;
};

// For each run of a block: its summed squares so far, and the query's cells that it may share.
struct Sums {
  Floats squares[kBlockVectors], shared[kBlockVectors];
};

// One thread's part of a search.
class Scanner {
 public:
  explicit Scanner(Search& search)
      : search_(search),
        problem_(search.problem),
        tile_(problem_, search.segments, search.tile_runs),
        centers_(problem_.variables),
        weights_(problem_.variables) {
    contenders_.reserve(problem_.queries);
    for (const Query& query : search.queries) {
      contenders_.emplace_back(problem_, query.exact, search.stop);
    }
  }

  std::vector<Contenders> take_contenders() { return std::move(contenders_); }

  void run(const Task& task, const Task& next) {
    prefetcher_.aim(problem_, next);
    if (task.runs < 4 * kBlockRuns) prefetcher_.fetch(INT64_MAX);  // the scan would be too brief
    const int64_t first = problem_.owners ? problem_.owners[task.span] : 0;
    const int64_t last = problem_.owners ? first : problem_.queries - 1;
    bool loaded = false;
    for (int64_t query = first; query <= last; ++query) {
      const int64_t begin = steps_before(task.first, task.runs, problem_.after[query]);
      const int64_t end =
          steps_before(task.first + problem_.length - 1, task.runs, problem_.until[query]);
      const bool excluded = problem_.series[task.span] == problem_.excluded[query];
      if (begin >= end || excluded || contenders_[query].bound() == 0) continue;
      if (!loaded) tile_.load(task.first, task.runs);
      loaded = true;
      if (problem_.weights) {
        tile_.has_gaps() ? scan<false, true>(task, query, begin, end)
                         : scan<false, false>(task, query, begin, end);
      } else {
        tile_.has_gaps() ? scan<true, true>(task, query, begin, end)
                         : scan<true, false>(task, query, begin, end);
      }
      // A lost update leaves a looser bound, which is still right.
      const double bound = contenders_[query].bound();
      if (bound < search_.bounds[query]) search_.bounds[query] = bound;
    }
  }

 private:
  // How many of `count` steps from `first` on have a time key of at most `limit`.
  int64_t steps_before(int64_t first, int64_t count, int64_t limit) const {
    if (limit == INT64_MIN) return 0;  // no filter: the times are not even read
    if (limit == INT64_MAX) return count;
    const auto early = [&](int64_t tick) {
      return (problem_.float_ticks && tick < 0 ? -(tick & INT64_MAX) : tick) <= limit;
    };
    const int64_t* const ticks = problem_.ticks + first;
    if (!early(ticks[0])) return 0;
    if (early(ticks[count - 1])) return count;
    return std::partition_point(ticks, ticks + count, early) - ticks;
  }

  // Moves a Euclidean query to the tile's offsets. Returns how far rounding can move a distance.
  double place(const Query& query) {
    double size = 0;
    for (int64_t variable = 0; variable < problem_.variables; ++variable) {
      const double weight = problem_.weights[variable];
      if (weight > 1e30 || weight < 1e-30) return INFINITY;
      centers_[variable] = query.centers[variable] - tile_.offset(variable);
      weights_[variable] = weight;
      size += query.norms[variable] + std::abs(centers_[variable]) * weight * root_length_;
    }
    return rounding_ * size + 1e-10;
  }

  // Offers the runs from `begin` to `end` of the tile that may be near enough.
  template <bool kShape, bool kGappy>
  void scan(const Task& task, int64_t which, int64_t begin, int64_t end) {
    const Query& query = search_.queries[which];
    Contenders& contenders = contenders_[which];
    const int64_t series = problem_.series[task.span], finest = query.levels.size() - 1;
    const double shared_bound = search_.bounds[which], slack = kShape ? 0 : place(query);
    if (!tile_.fits_float32() || !(slack < 1e15)) {
      for (int64_t at = begin; at < end; ++at) {
        contenders.offer({series, task.first + at, 0, INFINITY});
      }
      return;
    }
    const float cells = query.exact.cells;
    const float margin = 1 + rounding_ + 0x1p-23f * cells;  // for the rounding of the sum
    // A level is dropped, for this tile, where it does not rule blocks out, as in white noise.
    int credit[kMostLevels] = {4, 4, 4, 4};

    for (int64_t at = begin / kLanes * kLanes; at < end && !search_.stop; at += kBlockRuns) {
      prefetcher_.fetch(kBlockRuns * problem_.width);
      const float bound = std::min(shared_bound, contenders.bound());
      Floats slacks[kBlockVectors], limits[kBlockVectors];
      for (int i = 0; i < kBlockVectors; ++i) {
        slacks[i] = kShape ? simd::load(tile_.slack() + at + i * kLanes) : simd::splat(slack);
        const Floats reach = (bound + slacks[i]) * margin;
        limits[i] = reach * reach;
      }
      if (at < begin || at + kBlockRuns > end) exclude_outside(begin - at, end - at, limits);

      Sums sums;
      bool near = true;
      for (int64_t level = 0; level < finest && near; ++level) {
        if (credit[level] == 0 || bound == INFINITY) continue;
        near = add_terms<kShape, kGappy, false>(query, level, at, limits, sums);
        credit[level] += near ? -1 : 1;
      }
      if (!near || !add_terms<kShape, kGappy, kGappy>(query, finest, at, limits, sums)) continue;

      for (int i = 0; i < kBlockVectors; ++i) {
        const Floats squares =
            kGappy ? sums.squares[i] * (cells / sums.shared[i]) : sums.squares[i];
        const Floats distance = roots(squares);
        const Floats lower = simd::min(distance, simd::splat(1e19f)) / margin - slacks[i];
        const Floats upper = distance * margin + slacks[i];
        uint64_t lanes = simd::nonzero_bits(Floats(within<kGappy>(sums, i, limits[i], cells)));
        for (; lanes; lanes &= lanes - 1) {
          const int lane = std::countr_zero(lanes);
          const int64_t first = task.first + at + i * kLanes + lane;
          contenders.offer({series, first, std::max<float>(lower[lane], 0), upper[lane]});
        }
      }
    }
  }

  static void exclude_outside(int64_t begin, int64_t end, Floats* limits) {
    Floats runs;
    for (int lane = 0; lane < kLanes; ++lane) runs[lane] = lane;
    for (int i = 0; i < kBlockVectors; ++i, runs += float(kLanes)) {
      limits[i] = runs < float(begin) ? simd::splat(-1) : limits[i];
      limits[i] = runs >= float(end) ? simd::splat(-1) : limits[i];
    }
  }

  // The lanes whose runs are still within their limits.
  template <bool kCounted>
  static simd::Ints within(const Sums& sums, int i, Floats limit, float cells) {
    if (!kCounted) return sums.squares[i] <= limit;
    const Floats scaled =
        2 * sums.shared[i] >= cells ? sums.shared[i] * (1 / cells) * limit : simd::splat(-1);
    return sums.squares[i] <= scaled;
  }

  // Sums one level's squared differences for the block of runs at `at`. Returns false as soon as
  // they have all passed their limits.
  template <bool kShape, bool kGappy, bool kCounted>
  [[gnu::always_inline]] bool add_terms(const Query& query, int64_t level, int64_t at,
                                        const Floats* limits, Sums& sums) const {
    const float cells = query.exact.cells, share = 1.f / search_.segments[level];
    for (int i = 0; i < kBlockVectors; ++i) {
      sums.squares[i] = Floats{};
      if (kCounted) sums.shared[i] = simd::splat(cells);
    }
    for (const Group& group : query.levels[level]) {
      const int64_t variable = group.variable;
      const float* const means = tile_.means(variable, level) + at;
      Floats centers[kBlockVectors], weights[kBlockVectors];
      for (int i = 0; i < kBlockVectors; ++i) {
        const int64_t run = at + i * kLanes;
        centers[i] =
            kShape ? simd::load(tile_.centers(variable) + run) : simd::splat(centers_[variable]);
        weights[i] =
            kShape ? simd::load(tile_.weights(variable) + run) : simd::splat(weights_[variable]);
      }
      for (const Term& term : std::span(group.terms, group.count)) {
        for (int i = 0; i < kBlockVectors; ++i) {
          const Floats value = simd::load(means + term.start + i * kLanes);
          const Floats difference = (value - centers[i]) * weights[i] - term.target;
          const Floats sum = sums.squares[i] + difference * difference;
          sums.squares[i] = !kGappy ? sum : value == value ? sum : sums.squares[i];
          if (kCounted) sums.shared[i] = value == value ? sums.shared[i] : sums.shared[i] - 1;
        }
      }
      simd::Ints near{};
      for (int i = 0; i < kBlockVectors; ++i) {
        near |= within<kCounted>(sums, i, limits[i] * share, cells);
      }
      if (!simd::nonzero_bits(Floats(near))) return false;
    }
    return true;
  }

  Search& search_;
  const Problem& problem_;
  const float rounding_ = relative_rounding(problem_.length);
  const double root_length_ = std::sqrt(problem_.length);
  Tile tile_;
  Prefetcher prefetcher_;
  std::vector<float> centers_, weights_;  // of the Euclidean query in hand
  std::vector<Contenders> contenders_;    // one a query
};

std::vector<Task> tasks_of(const Problem& problem) {
  // A tile fits in the cache, but holds enough runs to be worth the steps that follow its last.
  const int64_t cached = std::clamp<int64_t>(16384 / problem.variables, 256, 2048);
  const int64_t most = std::max(cached, 4 * problem.length) / kBlockRuns * kBlockRuns;
  std::vector<Task> tasks;
  for (int64_t span = 0; span < problem.spans; ++span) {
    for (int64_t done = 0; done < problem.counts[span]; done += most) {
      tasks.push_back(
          {span, problem.firsts[span] + done, std::min(most, problem.counts[span] - done)});
    }
  }
  return tasks;
}

}  // namespace

std::vector<Run> run(const Problem& problem, int threads, const StopFlag& stop) {
  const std::vector<Task> tasks = tasks_of(problem);
  int64_t tile_runs = 0;
  double cells = 0;
  for (const Task& task : tasks) {
    tile_runs = std::max(tile_runs, task.runs);
    cells += double(task.runs) * problem.length * problem.variables;
  }
  if (cells * (problem.owners ? 1 : problem.queries) < kCellsWorthThreads) threads = 1;

  Search search{problem,
                stop,
                segment_lengths(problem),
                tile_runs,
                std::vector<Query>(problem.queries),
                std::vector<std::atomic<double>>(problem.queries)};
  parallel_for(problem.queries, threads, [&](int64_t query) {
    search.queries[query] = Query(problem, search.segments, query);
    search.bounds[query] = problem.bounds[query];
  });

  std::vector<std::vector<Contenders>> found(std::max(threads, 1));
  const int64_t count = tasks.size(),
                chunk = std::clamp<int64_t>(count / (16 * found.size()), 1, 64);
  std::atomic<int64_t> next = 0;
  parallel(threads, [&](int thread, int) {
    if (thread > 0 && thread >= count) return;
    Scanner scanner(search);
    for (int64_t first; !stop && (first = next.fetch_add(chunk)) < count;) {
      for (int64_t task = first; task < std::min(first + chunk, count); ++task) {
        scanner.run(tasks[task], tasks[std::min(task + 1, count - 1)]);
      }
    }
    found[thread] = scanner.take_contenders();
  });

  parallel_for(problem.queries, threads, [&](int64_t query) {
    Contenders& all = found[0][query];
    for (size_t thread = 1; thread < found.size(); ++thread) {
      if (!found[thread].empty()) all.absorb(found[thread][query]);
    }
    const double limit = std::min(problem.bounds[query], search.bounds[query].load());
    all.finish(limit);
    problem.bounds[query] = std::min(limit, all.bound());
  });
  std::vector<Run> runs;
  for (int64_t query = 0; query < problem.queries; ++query) {
    for (const Contender& run : found[0][query].runs()) {
      runs.push_back({query, run.series, run.first, run.lower});
    }
  }
  return runs;
}

}  // namespace pytsm::find
