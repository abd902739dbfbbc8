// Distances from one query to codes as they are stored.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "cpu/simd.h"

namespace pytsm::hamming {

static_assert(std::endian::native == std::endian::little);

inline constexpr int kWordLanes = simd::kLanes / 2, kCacheLine = 64;
#ifdef __AVX512VPOPCNTDQ__
inline constexpr bool kHasWordPopcount = true;  // of each word in a vector
#else
inline constexpr bool kHasWordPopcount = false;
#endif
using Words = uint64_t __attribute__((vector_size(8 * kWordLanes)));
using Longs = int64_t __attribute__((vector_size(8 * kWordLanes)));

template <class T>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Up to eight bytes as a word, reading no further.
inline uint64_t load_word(const uint8_t* from, int64_t bytes) {
  if (bytes >= 8) return load<uint64_t>(from);
  uint64_t word = bytes & 1 ? from[bytes - 1] : 0;
  if (bytes & 2) word = word << 16 | load<uint16_t>(from + (bytes & 4));
  if (bytes & 4) word = word << 32 | load<uint32_t>(from);
  return word;
}

inline uint64_t low_bits(int64_t count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

inline void prefetch(const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(from) + at);
}

// One bit for each lane of a comparison's result.
inline uint64_t lane_bits(Longs lanes) {
#if defined(__AVX512F__)
  return _mm512_movepi64_mask(__m512i(lanes));
#elif defined(__AVX2__)
  return _mm256_movemask_pd(__m256d(lanes));
#else
  return (lanes[0] & 1) | (lanes[1] & 2);
#endif
}

inline uint64_t nonzero_lanes(Words words) {
#ifdef __AVX512F__
  return _mm512_test_epi64_mask(__m512i(words), __m512i(words));
#else
  return lane_bits(words != 0);
#endif
}

// Bit i says whether values[i] passes, for 64 values.
template <class Test>
inline uint64_t passing(const int64_t* values, Test test) {
  uint64_t mask = 0;
  for (int i = 0; i < 64; i += kWordLanes) mask |= lane_bits(test(load<Longs>(values + i))) << i;
  return mask;
}

// kWidth is the bytes in a code, or 0 for a width that is known only at run time.
template <int kWidth>
class Distance {
 public:
  static constexpr int kSpareRows = kWidth ? 0 : 7;  // that `nearer` may read past its last

  Distance(const uint8_t* query, int width) : query_(query), width_(width) {
    if constexpr (kWidth) std::memcpy(words_, query, kWidth);
  }

  int width() const { return kWidth ? kWidth : width_; }

  int operator()(const uint8_t* code) const {
    int distance = 0, at = 0;
    for (; at + 8 <= width(); at += 8) {
      distance += std::popcount(load<uint64_t>(code + at) ^ load<uint64_t>(query() + at));
    }
    if (const int rest = width() & 7) {
      distance += std::popcount(load_word(code + at, rest) ^ load_word(query() + at, rest));
    }
    return distance;
  }

  // Bit i says whether code i of kRows is nearer than `limit`. Built for the answer "none".
  template <int kRows>
  [[gnu::always_inline]] uint64_t nearer(const uint8_t* codes, int limit) const {
    uint64_t mask = 0;
#ifdef __AVX512VPOPCNTDQ__
    constexpr int kStep = kWidth == 4 ? 16 : 8;
    __m512i distances[kRows / kStep];
    for (int i = 0; i < kRows / kStep; ++i) distances[i] = several(codes + i * kStep * width());
    const auto below = [&](__m512i distance) -> uint64_t {
      return kWidth == 4 ? _mm512_cmplt_epi32_mask(distance, _mm512_set1_epi32(limit))
                         : _mm512_cmplt_epi64_mask(distance, _mm512_set1_epi64(limit));
    };
    auto least = simd::Ints(distances[0]);
    for (const __m512i next : distances)
      least = least < simd::Ints(next) ? least : simd::Ints(next);
    if (!below(__m512i(least))) return 0;
    for (int i = 0; i < kRows / kStep; ++i) mask |= below(distances[i]) << i * kStep;
#else
#ifdef __aarch64__
    if constexpr (kWidth) {
      // A distance of 256 wraps to 0, which only leaves the answer to the exact code below.
      uint8x16_t least = vdupq_n_u8(255);
      for (int first = 0; first < kRows; first += 16)
        least = vminq_u8(least, folded<kWidth>(codes + first * kWidth));
      if (vminvq_u8(least) >= limit) return 0;
    }
#endif
    constexpr int kStep = 8;
    for (int first = 0; first < kRows; first += kStep) {
      int margins[kStep], signs = 0;
      std::fill_n(margins, kStep, -limit);
      const auto add = [&](int at, uint64_t own, uint64_t kept) {
#pragma GCC unroll 8
        for (int i = 0; i < kStep; ++i) {
          const uint64_t word = load_word(codes + (first + i) * width() + at, kWidth ? kWidth : 8);
          margins[i] += std::popcount((word ^ own) & kept);
        }
      };
      const int last = (width() - 1) & ~7;
      for (int at = 0; at < last; at += 8) add(at, load<uint64_t>(query() + at), ~0ull);
      add(last, load_word(query() + last, width() - last), low_bits(8 * (width() - last)));
      for (const int margin : margins) signs |= margin;
      if (signs >= 0) [[likely]]
        continue;
#pragma GCC unroll 8
      for (int i = 0; i < kStep; ++i) mask |= uint64_t(margins[i] < 0) << (first + i);
    }
#endif
    return mask;
  }

 private:
  const uint8_t* query() const {
    return kWidth ? reinterpret_cast<const uint8_t*>(words_) : query_;
  }

#ifdef __AVX512VPOPCNTDQ__
  // The distances of the next eight codes, or sixteen of four bytes, one a lane.
  [[gnu::always_inline]] __m512i several(const uint8_t* codes) const {
    if constexpr (kWidth == 4) {
      return _mm512_popcnt_epi32(load<__m512i>(codes) ^ _mm512_set1_epi32(words_[0]));
    } else {
      return folded<kWidth ? kWidth / 8 : 8>(codes);
    }
  }

  // Adds neighbouring lanes until the bit counts of kVectors vectors fit in one.
  template <int kVectors>
  [[gnu::always_inline]] __m512i folded(const uint8_t* codes) const {
    if constexpr (kVectors > 1) {
      const __m512i a = folded<kVectors / 2>(codes);
      const __m512i b = folded<kVectors / 2>(codes + kVectors / 2 * (kWidth ? 64 : width_));
      const __m512i even = {0, 2, 4, 6, 8, 10, 12, 14};
      return _mm512_permutex2var_epi64(a, even, b) + _mm512_permutex2var_epi64(a, even + 1, b);
    } else if constexpr (kWidth) {
      const auto word = [&](int lane) { return words_[lane % std::size(words_)]; };
      const Words query = {word(0), word(1), word(2), word(3), word(4), word(5), word(6), word(7)};
      return _mm512_popcnt_epi64(load<__m512i>(codes) ^ __m512i(query));
    } else {
      const int last = (width_ - 1) & ~63;
      const __mmask64 rest = ~0ull >> (-width_ & 63);
      __m512i counts = _mm512_popcnt_epi64(_mm512_maskz_loadu_epi8(rest, codes + last) ^
                                           _mm512_maskz_loadu_epi8(rest, query_ + last));
      for (int at = 0; at < last; at += 64) {
        counts += _mm512_popcnt_epi64(load<__m512i>(codes + at) ^ load<__m512i>(query_ + at));
      }
      return counts;
    }
  }
#elif defined(__aarch64__)
  // Adds neighbouring bytes until the bit counts of kVectors vectors fit in one. kWidth vectors
  // give the distances of sixteen codes. kAt is an offset in bytes.
  template <int kVectors, int kAt = 0>
  [[gnu::always_inline]] uint8x16_t folded(const uint8_t* codes) const {
    if constexpr (kVectors > 1) {
      return vpaddq_u8(folded<kVectors / 2, kAt>(codes),
                       folded<kVectors / 2, kAt + kVectors / 2 * 16>(codes));
    } else {
      const auto word = [&](int lane) { return words_[(kAt / 8 + lane) % std::size(words_)]; };
      Words query = {word(0), word(1)};
      if (kWidth == 4) query |= query << 32;
      return vcntq_u8(vld1q_u8(codes + kAt) ^ uint8x16_t(query));
    }
  }
#endif

  const uint8_t* query_;
  int width_;
  uint64_t words_[std::max(1, kWidth / 8)] = {};
};

}  // namespace pytsm::hamming
