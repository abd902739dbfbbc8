// Memory and floating-point settings for the length of one kernel call.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#include "cpu/simd.h"

namespace pytsm {

// Asks for huge pages under a large buffer that is about to be written for the first time. Faulting
// it in 4 KB at a time can take as long as the kernel's arithmetic.
inline void prefer_huge_pages([[maybe_unused]] const float* data, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = uintptr_t(data + count) & -kHugePage;
  if (data && begin + kHugePage < end)
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised floats on a cache line boundary. Make them outside parallel regions, where a
// failed allocation can still become a Python error, and let them die in the same thread.
//
// They come from a block that the thread keeps between calls: malloc would hand the pages back to
// the system after each call, and faulting them in again can double a small call's time.
class Scratch {
 public:
  explicit Scratch(int64_t count = 0) {
    if (count <= 0) return;
    static thread_local Arena arena;
    if (arena.users == 0) {
      if (arena.wanted > arena.size && arena.wanted <= kMostKept) {
        arena.block = allocate(arena.wanted);
        arena.size = arena.wanted;
      }
      arena.wanted = 0;
    }
    count = (count + kLine - 1) / kLine * kLine;
    if (arena.wanted + count > arena.size) own_ = allocate(count);
    data_ = own_ ? own_.get() : arena.block.get() + arena.wanted;
    arena.wanted += count;
    ++arena.users;
    arena_.reset(&arena);
  }
  float* data() const { return data_; }

 private:
  static constexpr int64_t kLine = 16;
#ifdef __SANITIZE_ADDRESS__
  static constexpr int64_t kMostKept = 0;  // separate allocations, so that an overrun is seen
#else
  static constexpr int64_t kMostKept = 16 << 20;  // floats
#endif
  static constexpr std::align_val_t kAlignment{kLine * sizeof(float)};

  struct Free {
    void operator()(float* data) const { operator delete(data, kAlignment); }
  };
  using Block = std::unique_ptr<float, Free>;
  struct Arena {
    Block block;
    int64_t size = 0, wanted = 0, users = 0;  // wanted: floats asked for since users was 0
  };
  struct Leave {
    void operator()(Arena* arena) const { --arena->users; }
  };

  static Block allocate(int64_t count) {
    Block block(static_cast<float*>(operator new(count * sizeof(float), kAlignment)));
    prefer_huge_pages(block.get(), count);
    return block;
  }

  Block own_;
  std::unique_ptr<Arena, Leave> arena_;
  float* data_ = nullptr;
};

// Untouched memory between two threads' scratch. A thread's hardware prefetcher runs on past its
// last buffer, and would keep stealing the lines of the next thread's first.
class PrefetchGaps {
 public:
  void add(int64_t longest_stride = 256) { gaps_.emplace_back(32 * longest_stride + 8192); }

 private:
  std::vector<Scratch> gaps_;
};

// A scratch matrix whose rows are an odd number of cache lines apart, so that a column of it
// spreads over all the cache's sets.
class Rows {
 public:
  Rows(int64_t rows, int64_t columns) : stride(stride_for(columns)), scratch_(rows * stride) {}
  static int64_t stride_for(int64_t columns) { return (columns + 15) / 16 * 16 | 16; }
  float* operator[](int64_t row) const { return scratch_.data() + row * stride; }

  const int64_t stride;

 private:
  Scratch scratch_;
};

// Treats denormals as zero in this thread while it lives. Decayed states and gradients reach them,
// and many x86 CPUs then slow down a hundredfold.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
#endif
};

}  // namespace pytsm
