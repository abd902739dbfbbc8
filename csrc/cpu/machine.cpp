#include "cpu/machine.h"

#include <chrono>
#include <numeric>
#include <vector>

#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pytsm {

double multiply_add_rate(int threads) {
  constexpr int kChains = 12;  // enough to hide the latency, few enough for 16 registers
  constexpr int kRounds = 4'000'000;
  // These keep the compiler from folding or dropping the loop.
  static const volatile float unknown = 0.5f;
  [[maybe_unused]] static thread_local volatile float sink;
  std::vector<double> rates(std::max(threads, 1));
  parallel(threads, [&](int thread, int team_size) {
    simd::Floats factor, chains[kChains];
    for (int lane = 0; lane < simd::kLanes; ++lane) factor[lane] = unknown;
    for (simd::Floats& chain : chains) chain = factor * float(unknown);
    barrier(team_size);
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (simd::Floats& chain : chains) chain = chain * factor + factor;
    }
    simd::Floats total = {};
    for (const simd::Floats& chain : chains) total += chain;
    sink = simd::sum(total);
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rates[thread] = double(kRounds) * kChains * simd::kLanes / seconds.count();
  });
  return std::accumulate(rates.begin(), rates.end(), 0.0);
}

}  // namespace pytsm
