// Shares independent tasks among threads, each of which keeps its own scratch memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/threads.h"
#include "cpu/workspace.h"

namespace pytsm {

// Makes one Worker(arguments...) a thread, each with its own scratch memory, and calls run(task) on
// one of them for each task. Denormals count as zero meanwhile.
template <class Worker, class Tasks, class... Arguments>
void run_tasks(const Tasks& tasks, int threads, const Arguments&... arguments) {
  const int64_t count = tasks.size();
  if (count == 0) return;
  const int busy = std::clamp<int64_t>(threads, 1, count);
  std::vector<Worker> workers;
  workers.reserve(busy);
  PrefetchGaps gaps;
  for (int thread = 0; thread < busy; ++thread) {
    if (thread > 0) gaps.add();
    workers.emplace_back(arguments...);
  }
  TaskQueue queue(count);
  parallel(busy > 1 ? threads : 1, [&](int thread, int) {
    if (thread >= busy) return;
    [[maybe_unused]] const FlushDenormals flush;
    queue.drain([&](int64_t task) { workers[thread].run(tasks[task]); });
  });
}

// Copies `rows` rows of `columns` floats. With `pad`, zeros fill each row to a whole vector.
inline void copy_rows(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                      int64_t rows, int64_t columns, bool pad) {
  for (int64_t row = 0; row < rows; ++row, from += from_stride, to += to_stride) {
    for (int64_t i = 0; i < columns; i += simd::kLanes) {
      const simd::Floats value = simd::load_first(from + i, columns - i);
      simd::store_first(to + i, value, pad ? simd::kLanes : columns - i);
    }
  }
}

}  // namespace pytsm
