// Runs work on the OpenMP threads that torch already has.
//
// The kernels call the runtime directly and use no OpenMP pragma. Clang turns pragmas into calls
// that only LLVM's runtime has, which would start a second pool of threads beside torch's. GNU's
// and LLVM's runtimes both have the functions below, so every compiler can use the one torch loads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) noexcept;
void GOMP_barrier() noexcept;
int omp_get_thread_num() noexcept;
int omp_get_num_threads() noexcept;
}

namespace pytsm {

// Calls body(thread, team_size) on each thread of a team, and waits for them all. The team may be
// smaller than `threads`. The first exception that a thread throws is rethrown to the caller.
//
// Pass torch's thread count or 1, and let spare threads return at once: a team of another size
// makes the runtime end threads and start them again.
template <class Body>
void parallel(int threads, Body body) {
  if (threads <= 1) return body(0, 1);
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  auto guarded = [&] {
    try {
      body(omp_get_thread_num(), omp_get_num_threads());
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  const auto call = [](void* work) { (*static_cast<decltype(guarded)*>(work))(); };
  GOMP_parallel(call, &guarded, threads, 0);
  if (failure) std::rethrow_exception(failure);
}

// Inside `parallel`, waits until the whole team is here. A body that uses it must not throw.
inline void barrier(int team_size) {
  if (team_size > 1) GOMP_barrier();
}

// The numbers below `count`, which the threads of a team take `chunk` at a time.
class TaskQueue {
 public:
  explicit TaskQueue(int64_t count, int64_t chunk = 1) : count_(count), chunk_(chunk) {}

  // Calls task(i) for each number that this thread takes, until none is left.
  template <class Task>
  void drain(Task&& task) {
    for (int64_t first; (first = next_.fetch_add(chunk_, std::memory_order_relaxed)) < count_;) {
      for (int64_t i = first; i < std::min(first + chunk_, count_); ++i) task(i);
    }
  }

 private:
  const int64_t count_, chunk_;
  std::atomic<int64_t> next_ = 0;
};

// Calls task(i) for each i below `count`. A thread that is free takes the next `chunk` of them.
template <class Task>
void parallel_for(int64_t count, int threads, Task task, int64_t chunk = 1) {
  TaskQueue queue(count, chunk);
  parallel(count > chunk ? threads : 1, [&](int, int) { queue.drain(task); });
}

}  // namespace pytsm
