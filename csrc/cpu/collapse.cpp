#include "cpu/collapse.h"

#include <iterator>
#include <map>
#include <utility>

#include "cpu/threads.h"

namespace pytsm::collapse {

constexpr int64_t kCandidatesWorthThreads = 1 << 12;

void run(const Problem& problem, int threads) {
  const bool large = problem.queries * problem.candidates > kCandidatesWorthThreads;
  const auto collapse_query = [&](int64_t query) {
    // From (group, start) to end. These spans are disjoint, so of those that start no later than a
    // candidate ends, only the last can reach it.
    std::map<std::pair<int64_t, int64_t>, int64_t> chosen;
    for (int64_t at = query * problem.candidates; at < (query + 1) * problem.candidates; ++at) {
      bool& kept = problem.kept[at];
      kept = kept && std::ssize(chosen) < problem.k;
      if (!kept) continue;
      const int64_t group = problem.groups[at], start = problem.starts[at], end = problem.ends[at];
      const auto after = chosen.upper_bound({group, end});
      if (after != chosen.begin()) {
        const auto& [key, reach] = *std::prev(after);
        kept = key.first != group || reach < start;
      }
      if (kept) chosen.emplace_hint(after, std::pair(group, start), end);
    }
  };
  parallel_for(problem.queries, large ? threads : 1, collapse_query, /*chunk=*/4);
}

}  // namespace pytsm::collapse
