#include "cpu/hamming_sliced.h"

#include <span>
#include <type_traits>

namespace pytsm::hamming {
namespace {

constexpr int kGroupLevels = 4, kGroup = 1 << kGroupLevels;  // planes are added 16 at a time
constexpr int kBlockBytes = 32 << 10;
constexpr Words kFilled[2] = {Words{}, ~Words{}};  // a plane of one bit

int code_planes(int width) { return (width + 7) / 8 * 64; }

// Calls `use` with the number of bits that T, at most 1.5 bits + 1, needs.
template <class Use>
auto with_digits(int width, Use use) {
  if (width <= 5) return use(std::integral_constant<int, 6>{});
  if (width <= 10) return use(std::integral_constant<int, 7>{});
  if (width <= 21) return use(std::integral_constant<int, 8>{});
  if (width <= 42) return use(std::integral_constant<int, 9>{});
  return use(std::integral_constant<int, 11>{});
}

// Adds a and b to `sum` and returns the carry.
[[gnu::always_inline]] inline Words full_add(Words& sum, Words a, Words b) {
#ifdef __AVX512F__
  // The carry is taken from the new sum, so neither instruction overwrites a value still needed.
  sum = Words(_mm512_ternarylogic_epi64(__m512i(sum), __m512i(a), __m512i(b), 0x96));
  return Words(_mm512_ternarylogic_epi64(__m512i(a), __m512i(b), __m512i(sum), 0xD4));
#else
  const Words either = a ^ b, carry = (a & b) | (either & sum);
  sum ^= either;
  return carry;
#endif
}

[[gnu::always_inline]] inline Words majority(Words a, Words b, Words c) {
#ifdef __AVX512F__
  return Words(_mm512_ternarylogic_epi64(__m512i(a), __m512i(b), __m512i(c), 0xE8));
#else
  return (a & b) | (c & (a | b));
#endif
}

// The same plane of neighbouring tiles. Their sums are independent, so one fills the other's waits.
template <int kCount>
struct Side {
  Words tile[kCount];
};

// Adds 2^kLevels planes to the lowest kLevels digits and returns the carry out of them.
template <int kLevels, int kCount, class Plane>
[[gnu::always_inline]] inline Side<kCount> add_tree(Side<kCount>* digits, Plane plane, int first) {
  if constexpr (kLevels == 0) {
    return plane(first);
  } else {
    Side<kCount> a = add_tree<kLevels - 1>(digits, plane, first);
    const Side<kCount> b = add_tree<kLevels - 1>(digits, plane, first + (1 << (kLevels - 1)));
    for (int t = 0; t < kCount; ++t)
      a.tile[t] = full_add(digits[kLevels - 1].tile[t], a.tile[t], b.tile[t]);
    return a;
  }
}

// Adds `count` planes, a multiple of kGroup, to a binary number of kDigits planes.
template <int kDigits, int kCount, class Plane>
[[gnu::always_inline]] inline void add_planes(Side<kCount>* digits, Plane plane, int64_t count) {
  for (int64_t first = 0; first < count; first += kGroup) {
    const auto carries = add_tree<kGroupLevels>(digits, [&](int i) { return plane(first + i); }, 0);
    for (int t = 0; t < kCount; ++t) {
      Words carry = carries.tile[t];
      for (int digit = kGroupLevels; digit < kDigits; ++digit) {
        const Words next = digits[digit].tile[t] & carry;
        digits[digit].tile[t] ^= carry;
        carry = next;
      }
    }
  }
}

// Sets each of kCount tiles' `reached` to where T, as the header defines it, is `bound` or more.
template <int kDigits, int kCount>
[[gnu::always_inline]] inline void compare(const Words* planes, int64_t stride,
                                           std::span<const uint32_t> offsets, int bound,
                                           Words* reached) {
  const auto plane = [&](int64_t i) {
    Side<kCount> side;
    for (int t = 0; t < kCount; ++t) {
      const char* const tile = reinterpret_cast<const char*>(planes + t * stride);
      Words words = *reinterpret_cast<const Words*>(tile + offsets[i]);
#ifdef __AVX2__
      asm("" : "+v"(words));  // or the compiler loads it again for each use
#endif
      side.tile[t] = words;
    }
    return side;
  };
  Side<kCount> total[kDigits];
  for (int digit = 0; digit < kDigits; ++digit) {
    for (int t = 0; t < kCount; ++t)
      total[digit].tile[t] = planes[(t + 1) * stride - kDigits + digit];
  }
  add_planes<kDigits - 1>(total + 1, plane, offsets.size());
  for (int t = 0; t < kCount; ++t) {
    Words carry = total[0].tile[t] | kFilled[~bound & 1];
    for (int digit = 1; digit < kDigits; ++digit) {
      carry = majority(carry, total[digit].tile[t], kFilled[~bound >> digit & 1]);
    }
    reached[t] = carry;
  }
}

// Three of the six rounds that transpose a 64 x 64 bit matrix in each lane.
template <int kStride>
void exchange(Words* words) {
  Words held[8];
  for (int i = 0; i < 8; ++i) held[i] = words[i * kStride];
#pragma GCC unroll 3
  for (int step = 4; step; step /= 2) {
    const int shift = step * kStride;
    const uint64_t low = ~0ull / ((1ull << shift) + 1);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if (i & step) continue;
      const Words a = held[i], b = held[i + step];
      held[i] = (a & low) | (b << shift & ~low);
      held[i + step] = (a >> shift & low) | (b & ~low);
    }
  }
  for (int i = 0; i < 8; ++i) words[i * kStride] = held[i];
}

void transpose(Words* words) {
  for (int i = 0; i < 8; ++i) exchange<8>(words + i);
  for (int i = 0; i < 8; ++i) exchange<1>(words + 8 * i);
}

}  // namespace

SlicedQuery::SlicedQuery(const uint8_t* code, int width) {
  int ones = 0;
  for (int at = 0; at < width; at += 8) ones += std::popcount(load_word(code + at, width - at));
  sums_ones = ones <= 4 * width;
  rare_bits = sums_ones ? ones : 8 * width - ones;
  planes.assign((rare_bits + kGroup - 1) / kGroup * kGroup, code_planes(width) * sizeof(Words));
  for (int at = 0, found = 0; at < width; at += 8) {
    const uint64_t word = load_word(code + at, width - at);
    for (uint64_t rare = sums_ones ? word : ~word & low_bits(8 * (width - at)); rare;
         rare &= rare - 1) {
      planes[found++] = (8 * at + std::countr_zero(rare)) * sizeof(Words);
    }
  }
}

SlicedBlock::SlicedBlock(int width)
    : width_(width),
      tile_planes_(code_planes(width) + 1 + with_digits(width, [](int digits) { return digits; })),
      capacity_(std::clamp(kBlockBytes / width & -kRowAlignment, kRowAlignment, kMaxBlockRows)),
      planes_(capacity_ / kTileRows * tile_planes_) {}

void SlicedBlock::slice() {
  const int bits = 8 * width_, empty = code_planes(width_);
  for (int tile = 0; tile < tiles_; ++tile) {
    Words* planes = &planes_[tile * tile_planes_];
    for (int first = 0; first < empty; first += 64) transpose(planes + first);
    with_digits(width_, [&](auto digits) {
      // The empty planes that round the count up to whole groups read as zeros: start below 0.
      const int padding = -bits & (kGroup - 1);
      Side<1> zeros[digits];
      for (int digit = 0; digit < digits; ++digit) zeros[digit] = {kFilled[-padding >> digit & 1]};
      add_planes<digits>(zeros, [&](int64_t i) { return Side<1>{~planes[i]}; }, bits + padding);
      for (int digit = 0; digit < digits; ++digit) planes[empty + 1 + digit] = zeros[digit].tile[0];
    });
  }
}

uint64_t SlicedBlock::nearer(const SlicedQuery& query, int limit, const Words* allowed,
                             Words* masks) const {
  // Nearer means T >= bound when summing ones, and T < bound when summing zeros.
  const int bound = query.rare_bits + (query.sums_ones ? 8 * width_ - limit + 1 : limit);
  const int tiles = tiles_;
  const int64_t stride = tile_planes_;
  const std::span offsets(query.planes);
  with_digits(width_, [&, planes = planes_.data()](auto digits) {
    constexpr int kCount = 2 * (digits + kGroupLevels + 1) <= simd::kRegisters ? 2 : 1;
    int tile = 0;
    for (; tile + kCount <= tiles; tile += kCount) {
      compare<digits, kCount>(planes + tile * stride, stride, offsets, bound, masks + tile);
    }
    if (tile < tiles)
      compare<digits, 1>(planes + tile * stride, stride, offsets, bound, masks + tile);
  });
  const Words flip = kFilled[!query.sums_ones];
  uint64_t found = 0;
  for (int tile = 0; tile < tiles; ++tile) {
    const Words mask = allowed ? (masks[tile] ^ flip) & allowed[tile] : masks[tile] ^ flip;
    masks[tile] = mask;
    found |= nonzero_lanes(mask) << tile * kWordLanes;
  }
  return found;
}

}  // namespace pytsm::hamming
