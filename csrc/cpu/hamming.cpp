// Divides a search among tables, scans and threads.
#include "cpu/hamming.h"

#include <cmath>
#include <functional>
#include <limits>
#include <type_traits>
#include <utility>

#include "cpu/hamming_tables.h"
#include "cpu/threads.h"

namespace pytsm::hamming {
namespace {

constexpr int64_t kGroupQueries = 512;      // that share one pass over the codes
constexpr int64_t kGroupHits = 1 << 20;     // and the most that their k may add up to
constexpr double kCyclesPerThread = 40000;  // less work than this does not pay for a thread
constexpr double kLongCycles = 1e9;         // a search of more can be stopped

using Deliver = std::function<void(int64_t query, std::vector<Hit>&& hits)>;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Use>
void with_width(int width, Use use) {
  switch (width) {
    case 4:
      return use(std::integral_constant<int, 4>{});
    case 8:
      return use(std::integral_constant<int, 8>{});
    case 16:
      return use(std::integral_constant<int, 16>{});
    case 32:
      return use(std::integral_constant<int, 32>{});
    default:
      return use(std::integral_constant<int, 0>{});
  }
}

int threads_for(double cycles, int most) {
  return std::clamp<double>(cycles / kCyclesPerThread, 1, most);
}

// Cycles that one query spends on keeping its hits, in each stretch of rows scanned apart.
double selection_cost(const Search& search, int64_t rows) {
  const bool by_radius = search.radius < 8 * search.width;
  return 500 + (by_radius ? 0 : 20 * std::min<double>(4. * search.k, rows));
}

// One of a search's queries, and how far from it to look.
struct Asked {
  int64_t query;
  int radius;
};

// Searches for some queries on up to `threads` threads. It delivers by their place among those.
template <int kWidth>
class GroupSearch {
 public:
  GroupSearch(const Search& search, std::span<const Asked> asked, int threads)
      : search_(search), asked_(asked), count_(asked.size()), threads_(threads) {}

  void run(const Deliver& deliver) {
    probe();
    int64_t rows = 0;
    double cycles = 0;
    std::vector<int64_t> scan_starts;  // of the segments, counting only rows that need a scan
    for (size_t segment = 0; segment < search_.segments.size(); ++segment) {
      int64_t queries = 0;
      for (int64_t query = 0; query < count_; ++query) queries += !is_settled(query, segment);
      scan_starts.push_back(rows);
      if (!queries) continue;
      rows += search_.segments[segment].count;
      cycles += search_.segments[segment].count * cost::scan_row(search_.width, queries);
    }
    const int parts = threads_for(cycles, threads_);
    std::vector<std::vector<Scanning>> scanned(parts);
    parallel_for(parts, parts, [&](int part) {
      scanned[part] = scan(scan_starts, rows * part / parts, rows * (part + 1) / parts);
    });
    parallel_for(count_, parts, [&](int64_t query) {
      Selection& selection = scanned[0][query].selection;
      for (int part = 1; part < parts; ++part) {
        selection.add_later_rows(scanned[part][query].selection);
      }
      deliver(query, with_probed(query, std::move(selection).sorted()));
    });
  }

 private:
  bool is_settled(int64_t query, size_t segment) const {
    return !settled_.empty() && settled_[query * search_.segments.size() + segment];
  }

  void probe() {
    const auto& segments = search_.segments;
    if (std::ranges::none_of(segments, &Segment::table_count)) return;
    probed_.resize(count_);
    settled_.resize(count_ * segments.size());
    // A lone query probes on one thread, but would scan on all of them.
    const double row_budget = search_.force_tables ? std::numeric_limits<double>::infinity()
                                                   : cost::scan_row(search_.width, count_) /
                                                         std::max<int64_t>(count_, threads_);
    parallel_for(count_, threads_, [&](int64_t query) {
      if (*search_.stop) return;
      Prober<kWidth> prober(search_, asked_[query].query);
      for (size_t i = 0; i < segments.size(); ++i) {
        settled_[query * segments.size() + i] =
            segments[i].table_count && prober.probe(segments[i], row_budget * segments[i].count);
      }
      probed_[query] = std::move(prober).sorted();
    });
  }

  std::vector<Scanning> scan(const std::vector<int64_t>& starts, int64_t begin, int64_t end) const {
    std::vector<Scanning> queries;
    queries.reserve(count_);
    for (int64_t query = 0; query < count_; ++query) {
      const bool bounded = !probed_.empty() && int64_t(probed_[query].size()) == search_.k;
      const int radius = bounded ? distance_of(probed_[query].back()) : asked_[query].radius;
      queries.push_back({Query(search_, asked_[query].query), Selection(search_.k, radius + 1)});
    }
    Scanner<kWidth> scanner(search_.width, *search_.stop);
    std::vector<Scanning*> pending;
    for (size_t i = 0; i < starts.size(); ++i) {
      const Segment& segment = search_.segments[i];
      const auto cut = [&](int64_t row) {
        const int64_t own_row = std::max<int64_t>(row - starts[i], 0);
        return std::min(ceil_div(own_row, kRowAlignment) * kRowAlignment, segment.count);
      };
      if (cut(begin) == cut(end)) continue;
      pending.clear();
      for (int64_t query = 0; query < count_; ++query) {
        if (!is_settled(query, i) && queries[query].selection.limit()) {
          pending.push_back(&queries[query]);
        }
      }
      scanner.scan(segment, cut(begin), cut(end), pending);
    }
    return queries;
  }

  // A probe that gave up has found some rows that the scan found again.
  std::vector<Hit> with_probed(int64_t query, std::vector<Hit> hits) const {
    if (probed_.empty()) return hits;
    std::vector<Hit> both;
    std::ranges::set_union(hits, probed_[query], std::back_inserter(both));
    both.resize(std::min<int64_t>(both.size(), search_.k));
    return both;
  }

  const Search& search_;
  std::span<const Asked> asked_;
  int64_t count_;
  int threads_;
  std::vector<std::vector<Hit>> probed_;  // [query]; empty without tables
  std::vector<uint8_t> settled_;          // [query, segment]: the tables answered; likewise
};

// While a scan's limit is still loose it keeps many rows that later lose. A search among evenly
// spread stretches of the rows tells, for each query, a radius that very likely holds k of all.
std::optional<Search> sample_of(const Search& search, int64_t rows) {
  constexpr int64_t kStretch = 2048, kShare = 32;
  constexpr double kCyclesSavedPerHit = 60;
  const double cycles = rows * cost::scan_row(search.width, search.query_count) / kShare;
  if (search.radius < 8 * search.width || search.before || rows < kShare * search.k ||
      cycles > kCyclesSavedPerHit * search.k * search.query_count ||
      std::ranges::any_of(search.segments, &Segment::table_count)) {
    return {};
  }
  Search sample = search;
  sample.segments.clear();
  for (const Segment& whole : search.segments) {
    for (int64_t row = 0; row + kShare * kStretch <= whole.count; row += kShare * kStretch) {
      Segment& part = sample.segments.emplace_back(Segment{whole.first_row + row, kStretch});
      part.codes = whole.codes + row * search.width;
      part.live = whole.live ? whole.live + row / 8 : nullptr;
      part.groups = whole.groups ? whole.groups + row : nullptr;
    }
  }
  // Three standard deviations above the sample's share of the k nearest.
  const double expected = 1. * search.k * kStretch * sample.segments.size() / rows;
  sample.k = expected + 3 * std::sqrt(expected) + 2;
  if (expected < 2) return {};
  return sample;
}

template <int kWidth>
void find_group(const Search& search, const std::optional<Search>& sample, std::vector<Asked> asked,
                int threads, const Deliver& deliver) {
  if (sample) {
    GroupSearch<kWidth>(*sample, asked, threads).run([&](int64_t i, std::vector<Hit>&& hits) {
      if (int64_t(hits.size()) == sample->k) asked[i].radius = distance_of(hits.back());
    });
  }
  // A query whose guess held too few rows goes round again, with the whole radius.
  while (!asked.empty() && !*search.stop) {
    GroupSearch<kWidth>(search, asked, threads).run([&](int64_t i, std::vector<Hit>&& hits) {
      const bool guessed = std::exchange(asked[i].radius, search.radius) < search.radius;
      if (guessed && int64_t(hits.size()) < search.k) return;
      deliver(std::exchange(asked[i].query, -1), std::move(hits));
    });
    std::erase_if(asked, [](Asked one) { return one.query < 0; });
  }
}

int64_t row_count(const Search& search) {
  int64_t rows = 0;
  for (const Segment& segment : search.segments) rows += segment.count;
  return rows;
}

// What the search costs if no table helps.
double scan_cycles(const Search& search) {
  const int64_t rows = row_count(search), queries = search.query_count;
  return rows * cost::scan_row(search.width, queries) + queries * selection_cost(search, rows);
}

void find(const Search& search, const Deliver& deliver) {
  const int64_t queries = search.query_count;
  if (!queries) return;
  const int64_t rows = row_count(search);
  const double selecting = queries * selection_cost(search, rows);
  const int threads = threads_for(scan_cycles(search), search.threads);

  // Threads that share out the queries each read all the codes. Threads that share out the codes
  // each select for all the queries. Repeat whichever is less work.
  const bool by_radius = search.radius < 8 * search.width;
  const int64_t most =
      by_radius ? kGroupQueries : std::clamp<int64_t>(kGroupHits / search.k, 1, kGroupQueries);
  const bool by_queries = queries >= threads && (queries >= threads * most ||
                                                 selecting > rows * search.width * cost::kSlice);
  const int outer = by_queries ? threads : 1;
  const int64_t groups = std::min(queries, ceil_div(queries, most * outer) * outer);
  const std::optional<Search> sample = sample_of(search, rows);
  with_width(search.width, [&](auto width) {
    parallel_for(groups, outer, [&](int64_t group) {
      if (*search.stop) return;
      const int64_t first = queries * group / groups, last = queries * (group + 1) / groups;
      std::vector<Asked> asked(last - first, {0, search.radius});
      for (int64_t query = first; query < last; ++query) asked[query - first].query = query;
      find_group<width>(search, sample, std::move(asked), threads / outer, deliver);
    });
  });
}

}  // namespace

bool may_be_long(const Search& search) { return scan_cycles(search) > kLongCycles; }

void find_padded(const Search& search, int32_t* distances, int64_t* rows) {
  find(search, [&](int64_t query, std::vector<Hit>&& hits) {
    int32_t* own_distances = distances + query * search.k;
    int64_t* own_rows = rows + query * search.k;
    std::fill(std::ranges::transform(hits, own_distances, distance_of).out,
              own_distances + search.k, 8 * search.width + 1);
    std::fill(std::ranges::transform(hits, own_rows, row_of).out, own_rows + search.k, -1);
  });
}

std::vector<std::vector<Hit>> find_ragged(const Search& search) {
  std::vector<std::vector<Hit>> found(search.query_count);
  find(search, [&](int64_t query, std::vector<Hit>&& hits) { found[query] = std::move(hits); });
  return found;
}

// A counting sort. Each thread reads all the codes and places those in its own range of keys, which
// keeps rows in order and needs no memory beyond the result.
void build_table(const uint8_t* codes, int64_t count, int width, Key key, uint32_t* starts,
                 uint32_t* rows, uint8_t* sorted_codes, int threads, const StopFlag& stop) {
  constexpr int kBatch = 256;  // rows whose cache misses overlap
  const int64_t key_count = int64_t{1} << key.bits;
  const int parts = threads_for(count, threads);
  uint32_t* cursors = starts + 1;  // each ends at the next bucket's start
  std::fill_n(starts, key_count + 1, 0);
  with_width(width, [&](auto fixed) {
    const int bytes = fixed ? fixed : width;
    const auto for_each_batch = [&](auto use) {
      parallel_for(parts, parts, [&](int part) {
        const uint32_t low = key_count * part / parts, high = key_count * (part + 1) / parts;
        uint32_t keys[kBatch], own_rows[kBatch];
        for (int64_t row = 0; row < count && !stop;) {
          int size = 0;
          for (; size < kBatch && row < count; ++row) {
            keys[size] = key_of(codes + row * bytes, bytes, key);
            own_rows[size] = row;
            size += keys[size] - low < high - low;
          }
          use(keys, own_rows, size);
        }
      });
    };
    for_each_batch([&](const uint32_t* keys, const uint32_t*, int size) {
      for (int i = 0; i < size; ++i) ++cursors[keys[i]];
    });
    uint32_t total = 0;
    for (int64_t i = 0; i < key_count; ++i) total += std::exchange(cursors[i], total);
    for_each_batch([&](const uint32_t* keys, const uint32_t* own_rows, int size) {
      int64_t places[kBatch];
      for (int i = 0; i < size; ++i) {
        places[i] = std::min<int64_t>(cursors[keys[i]]++, count - 1);  // a mapped file may change
        __builtin_prefetch(rows + places[i], 1);
        __builtin_prefetch(sorted_codes + places[i] * bytes, 1);
      }
      for (int i = 0; i < size; ++i) {
        rows[places[i]] = own_rows[i];
        std::memcpy(sorted_codes + places[i] * bytes, codes + int64_t(own_rows[i]) * bytes, bytes);
      }
    });
  });
}

void mark_earlier(const Segment& segment, uint8_t* earlier, int threads) {
  constexpr int64_t kTaskRows = 1 << 16;
  const int64_t count = segment.count, bytes = ceil_div(count, 8);
  parallel_for(ceil_div(count, kTaskRows), threads, [&](int64_t task) {
    for (int cut = 0; cut < segment.cut_count; ++cut) {
      const int64_t time = segment.time_cuts[cut], last = std::min((task + 1) * kTaskRows, count);
      uint8_t* bitmap = earlier + cut * bytes;
      int64_t row = task * kTaskRows;
      for (; row + 64 <= last; row += 64) {
        const uint64_t word = passing(segment.times + row, [&](Longs own) { return own < time; });
        std::memcpy(bitmap + row / 8, &word, 8);
      }
      std::fill(bitmap + row / 8, bitmap + ceil_div(last, 8), 0);
      for (; row < last; ++row) bitmap[row / 8] |= (segment.times[row] < time) << row % 8;
    }
  });
}

void mark(const int64_t* values, int64_t value_count, int64_t first, int64_t count,
          uint8_t* bitmap) {
  for (int64_t i = 0; i < value_count; ++i) {
    const uint64_t bit = uint64_t(values[i]) - first;
    if (bit < uint64_t(count)) bitmap[bit / 8] |= 1 << bit % 8;
  }
}

}  // namespace pytsm::hamming
