// Float vectors as wide as the instruction set being compiled, and the few functions of them that
// the kernels need. Written with GCC/Clang vector types, so one source serves every CPU.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace pytsm::simd {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4, kRegisters = 32;
#else
inline constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Unsigned = uint32_t __attribute__((vector_size(4 * kLanes)));
// A typedef, because Clang ignores `aligned` in an alias and would emit loads that need alignment.
typedef Floats UnalignedFloats __attribute__((aligned(4)));
static_assert(alignof(UnalignedFloats) == alignof(float));

inline Floats splat(float value) { return value - Floats{}; }
inline Floats load(const float* from) { return *reinterpret_cast<const UnalignedFloats*>(from); }
inline void store(float* to, Floats value) { *reinterpret_cast<UnalignedFloats*>(to) = value; }

// The first `count` floats, the rest zero. Any count is safe: it is clamped to [0, kLanes].
inline Floats load_first(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  if (count <= 0) return Floats{};
#ifdef __AVX512F__
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)));
#else
  Floats value{};
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = lane < count ? from[lane] : 0.f;
  return value;
#endif
}

inline void store_first(float* to, Floats value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  if (count <= 0) return;
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#else
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) to[lane] = value[lane];
  }
#endif
}

// Both return `b` when either is NaN: pass the data second to keep its NaNs.
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }

inline Floats abs(Floats value) { return Floats(Ints(value) & INT32_MAX); }

// One bit for each lane that is not zero.
inline uint64_t nonzero_bits(Floats value) {
#ifdef __AVX512F__
  return _mm512_cmpneq_ps_mask(value, Floats{});
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(value != 0));
#else
  uint64_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= (value[lane] != 0) << lane;
  return bits;
#endif
}

inline float sum(Floats value) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += value[lane];
  return total;
}

// 2^x to a relative 2e-7. Below 2^-126 it may give 0 or 2^-126; above 2^126, that or more.
inline Floats exp2(Floats x) {
  const auto near_zero = [](Floats r) {  // minimax on |r| <= 1/2
    Floats series = r * 0.00132647274f + 0.00967151297f;
    series = series * r + 0.0555073375f;
    series = series * r + 0.240222421f;
    series = series * r + 0.693146978f;
    return series * r + 1.f;
  };
#ifdef __AVX512F__
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  return _mm512_maskz_scalef_ps(-1, near_zero(_mm512_reduce_ps(x, kNearest)),
                                _mm512_maskz_roundscale_ps(-1, x, kNearest));
#else
  x = min(splat(126.f), max(splat(-126.f), x));
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low mantissa bits.
  constexpr float kRound = 12582912.f;
  const Floats shifted = x + (kRound + 127);
  return near_zero(x - (shifted - (kRound + 127))) * Floats(Unsigned(shifted) << 23);
#endif
}

inline constexpr float kLog2E = 1.44269504f;
inline Floats exp(Floats x) { return exp2(x * kLog2E); }
inline Floats sigmoid(Floats x) { return 1.f / (1.f + exp2(x * -kLog2E)); }
inline Floats tanh(Floats x) { return 1.f - 2.f / (1.f + exp2(x * (2 * kLog2E))); }

}  // namespace pytsm::simd
