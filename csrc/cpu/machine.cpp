#include "cpu/machine.h"

#include <omp.h>

#include "cpu/simd.h"

namespace pytsm {

double multiply_add_rate(int threads) {
  constexpr int kChains = 12;  // enough to hide the latency, few enough for 16 registers
  constexpr int kRounds = 4'000'000;
  // These keep the compiler from folding or dropping the loop.
  static const volatile float unknown = 0.5f;
  [[maybe_unused]] static thread_local volatile float sink;
  double rate = 0;
#pragma omp parallel num_threads(threads) reduction(+ : rate)
  {
    simd::Floats factor, chains[kChains];
    for (int lane = 0; lane < simd::kLanes; ++lane) factor[lane] = unknown;
    for (simd::Floats& chain : chains) chain = factor * float(unknown);
#pragma omp barrier
    const double start = omp_get_wtime();
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (simd::Floats& chain : chains) chain = chain * factor + factor;
    }
    simd::Floats total = {};
    for (const simd::Floats& chain : chains) total += chain;
    sink = simd::sum(total);
    rate += double(kRounds) * kChains * simd::kLanes / (omp_get_wtime() - start);
  }
  return rate;
}

}  // namespace pytsm
