#include "cpu/gather.h"

#include <algorithm>
#include <cmath>

#include "cpu/threads.h"

namespace pytsm::gather {
namespace {

constexpr int64_t kCellsWorthThreads = 1 << 16;
constexpr int64_t kRowsATask = 8;

double between(double first, double later) { return later - first; }
// Unsigned, since three centuries of nanoseconds overflow int64_t.
double between(int64_t first, int64_t later) { return uint64_t(later) - uint64_t(first); }

}  // namespace

template <class Tick>
void run(const Problem<Tick>& p, int threads) {
  const int64_t cells = p.steps * p.variables;
  const auto copy_row = [&](int64_t row) {
    const int64_t length = p.lengths[row], first = length ? p.firsts[row] : 0;
    float* const x = p.x + row * cells;
    std::fill(std::copy_n(p.table + first * p.variables, length * p.variables, x), x + cells, NAN);
    const Tick* const ticks = p.ticks + first;
    double* const times = p.times + row * p.steps;
    for (int64_t step = 0; step < length; ++step) {
      times[step] = between(ticks[0], ticks[step]) / p.ticks_per_unit / p.time_scale;
    }
    std::fill(times + length, times + p.steps, length ? times[length - 1] : 0);
  };
  parallel_for(p.batch, p.batch * cells > kCellsWorthThreads ? threads : 1, copy_row, kRowsATask);
}

template void run(const Problem<double>&, int);
template void run(const Problem<int64_t>&, int);

}  // namespace pytsm::gather
