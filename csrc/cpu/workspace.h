// Memory and floating-point settings for the length of one kernel call.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>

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
// failed allocation can still become a Python error.
class Scratch {
 public:
  explicit Scratch(int64_t count = 0) : owner_(count > 0 ? new float[count + kLine] : nullptr) {
    data_ =
        reinterpret_cast<float*>((uintptr_t(owner_.get()) + 4 * kLine - 1) & -uintptr_t(4 * kLine));
    prefer_huge_pages(data_, count);
  }
  float* data() const { return data_; }

 private:
  static constexpr int64_t kLine = 16;
  std::unique_ptr<float[]> owner_;
  float* data_;
};

// A scratch matrix whose rows are an odd number of cache lines apart, so that a column of it
// spreads over all the cache's sets.
class Rows {
 public:
  Rows(int64_t rows, int64_t columns)
      : stride((columns + 15) / 16 * 16 | 16), scratch_(rows * stride) {}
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
