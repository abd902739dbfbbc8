#include "cpu/hamming_sliced.h"

#include <type_traits>

namespace pytsm::hamming {
namespace {

constexpr int kGroupLevels = 4, kGroup = 1 << kGroupLevels;  // planes are added 16 at a time
constexpr int kBlockBytes = 32 << 10;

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

// Adds 2^kLevels planes to the lowest kLevels digits and returns the carry out of them.
template <int kLevels, class Plane>
[[gnu::always_inline]] inline Words add_tree(Words* digits, Plane plane, int first) {
  if constexpr (kLevels == 0) {
    return plane(first);
  } else {
    const Words a = add_tree<kLevels - 1>(digits, plane, first);
    const Words b = add_tree<kLevels - 1>(digits, plane, first + (1 << (kLevels - 1)));
    return full_add(digits[kLevels - 1], a, b);
  }
}

// Adds `count` planes, a multiple of kGroup, to a binary number of kDigits planes.
template <int kDigits, class Plane>
[[gnu::always_inline]] inline void add_planes(Words* digits, Plane plane, int64_t count) {
  for (int64_t first = 0; first < count; first += kGroup) {
    Words carry = add_tree<kGroupLevels>(digits, [&](int i) { return plane(first + i); }, 0);
    for (int digit = kGroupLevels; digit < kDigits; ++digit) {
      const Words next = digits[digit] & carry;
      digits[digit] ^= carry;
      carry = next;
    }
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
      Words zeros[digits];
      for (int digit = 0; digit < digits; ++digit) zeros[digit] = Words{} - (-padding >> digit & 1);
      add_planes<digits>(zeros, [&](int64_t i) { return ~planes[i]; }, bits + padding);
      std::copy_n(zeros, int(digits), planes + empty + 1);
    });
  }
}

uint64_t SlicedBlock::nearer(const SlicedQuery& query, int limit, const Words* allowed,
                             Words* masks) const {
  return with_digits(width_, [&](auto digits) {
    // Nearer means T >= bound when summing ones, and T < bound when summing zeros.
    const int bound = query.rare_bits + (query.sums_ones ? 8 * width_ - limit + 1 : limit);
    const Words flip = Words{} - uint64_t(!query.sums_ones);
    Words clear[digits];
    for (int digit = 0; digit < digits; ++digit) clear[digit] = Words{} - (~bound >> digit & 1);

    const uint32_t* offsets = query.planes.data();
    const int64_t count = query.planes.size();
    const int tiles = tiles_, stride = tile_planes_;
    const Words* planes = planes_.data();
    uint64_t found = 0;
    for (int tile = 0; tile < tiles; ++tile, planes += stride) {
      const auto plane = [&](int64_t i) {
        Words words =
            *reinterpret_cast<const Words*>(reinterpret_cast<const char*>(planes) + offsets[i]);
#ifdef __AVX2__
        asm("" : "+v"(words));  // or the compiler loads it again for each use
#endif
        return words;
      };
      Words total[digits];
      for (int digit = 0; digit < digits; ++digit) total[digit] = planes[stride - digits + digit];
      add_planes<digits - 1>(total + 1, plane, count);
      Words reached = total[0] | clear[0];
      for (int digit = 1; digit < digits; ++digit) {
        reached = majority(reached, total[digit], clear[digit]);
      }
      masks[tile] = allowed ? (reached ^ flip) & allowed[tile] : reached ^ flip;
      found |= lane_bits(masks[tile] != 0) << tile * kWordLanes;
    }
    return found;
  });
}

}  // namespace pytsm::hamming
