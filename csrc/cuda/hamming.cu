#include "cuda/hamming.h"
#include "cuda/launch.cuh"
#include "cuda/prefix_sum.cuh"

namespace pytsm::cuda {

constexpr int kFiltered = 1 << 30;  // the distance of a row that a query may not return

__device__ __forceinline__ int differing_bits(uint8_t a, uint8_t b) { return __popc(a ^ b); }
__device__ __forceinline__ int differing_bits(uint32_t a, uint32_t b) { return __popc(a ^ b); }
__device__ __forceinline__ int differing_bits(uint2 a, uint2 b) {
  return __popc(a.x ^ b.x) + __popc(a.y ^ b.y);
}
__device__ __forceinline__ int differing_bits(uint4 a, uint4 b) {
  return __popc(a.x ^ b.x) + __popc(a.y ^ b.y) + __popc(a.z ^ b.z) + __popc(a.w ^ b.w);
}

// Marks the pairs for which `rejects(the row's value, the query's value)`.
template <int kQueries, int kRows, class Row, class Rejects>
__device__ __forceinline__ void filter(const int64_t* by_query, const unsigned (&query)[kQueries],
                                       const int64_t* by_row, const Row (&row)[kRows],
                                       int (&distance)[kQueries][kRows], Rejects rejects) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int64_t value = __ldg(by_row + row[r]);
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      if (rejects(value, __ldg(by_query + query[q]))) distance[q][r] = kFiltered;
    }
  }
}

// The filtered distances between a few queries and a few rows. Rows count from `origin`, a multiple
// of 8, so that the scan gets by with 32-bit arithmetic.
template <class Word, int kQueries, int kRows, class Row>
__device__ __forceinline__ void measure(const HammingSearch& s, const unsigned (&query)[kQueries],
                                        int64_t origin, const Row (&row)[kRows],
                                        int (&distance)[kQueries][kRows]) {
  const unsigned words = unsigned(s.width) / sizeof(Word);
  const auto add_word = [&](unsigned word, bool first) {
    const Word* codes = reinterpret_cast<const Word*>(s.codes) + origin * words + word;
    const Word* queries = reinterpret_cast<const Word*>(s.queries) + word;
    Word code[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) code[r] = __ldg(codes + row[r] * words);
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const Word wanted = __ldg(queries + uint64_t(query[q]) * words);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        distance[q][r] = (first ? 0 : distance[q][r]) + differing_bits(wanted, code[r]);
      }
    }
  };
  add_word(0, true);
#pragma unroll 1
  for (unsigned word = 1; word < words; ++word) add_word(word, false);

  if (s.live) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const bool live = __ldg(s.live + (origin >> 3) + (row[r] >> 3)) >> (row[r] & 7) & 1;
#pragma unroll
      for (int q = 0; q < kQueries; ++q) distance[q][r] = live ? distance[q][r] : kFiltered;
    }
  }
  const auto late = [](int64_t time, int64_t before) { return time >= before; };
  const auto same = [](int64_t group, int64_t excluded) { return group == excluded; };
  if (s.times) filter(s.before, query, s.times + origin, row, distance, late);
  if (s.groups) filter(s.exclude_group, query, s.groups + origin, row, distance, same);
}

constexpr int kScanThreads = 256;
constexpr int kScanRows = 1 << kLeastTileShift;  // a thread's
constexpr int kScanQueries = 32;                 // a block's; its codes stay in L1 meanwhile

// Lowers `minima` to each tile's least distance. Blocks: rows along x, queries along y.
template <class Word, int kQueries>
__global__ void __launch_bounds__(kScanThreads, kQueries == 1 && sizeof(Word) < 16 ? 4 : 2)
    hamming_scan(HammingSearch s) {
  // Neighbouring lanes read neighbouring rows, as many lanes as fit into one tile.
  const int lanes = min(kWarp, 1 << (s.tile_shift - kLeastTileShift));
  const unsigned lane = threadIdx.x & (lanes - 1), first = (threadIdx.x - lane) * kScanRows;
  const int64_t origin = int64_t(blockIdx.x) * kScanThreads * kScanRows;
  const unsigned last = min(s.row_count - origin, int64_t(kScanThreads * kScanRows)) - 1;
  unsigned row[kScanRows];  // past the end, the last row again: that changes no minimum
#pragma unroll
  for (int r = 0; r < kScanRows; ++r) row[r] = min(first + r * lanes + lane, last);
  const bool writes = lane == 0 && first <= last;
  int32_t* minima = s.minima + ((origin + first) >> s.tile_shift);

  const int stop = min(s.query_count, int(blockIdx.y + 1) * kScanQueries);
#pragma unroll 1
  for (int start = blockIdx.y * kScanQueries; start < stop; start += kQueries) {
    unsigned query[kQueries];
    int distance[kQueries][kScanRows], least[kQueries];
#pragma unroll
    for (int q = 0; q < kQueries; ++q) query[q] = min(start + q, stop - 1);
    measure<Word>(s, query, origin, row, distance);
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      least[q] = distance[q][0];
#pragma unroll
      for (int r = 1; r < kScanRows; ++r) least[q] = min(least[q], distance[q][r]);
    }
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        least[q] = min(least[q], __shfl_xor_sync(kAllLanes, least[q], step));
      }
    }
    if (writes) {
#pragma unroll
      for (int q = 0; q < kQueries; ++q)
        atomicMin(minima + uint64_t(query[q]) * unsigned(s.tiles), least[q]);
    }
    if (kQueries == 1) break;  // with no loop to hoist from, few registers and many warps
  }
}

constexpr int kDigitBits = 9;
constexpr int kChooseThreads = 1 << kDigitBits;  // one for each value of a digit

struct ChooseMemory {
  int histogram[kChooseThreads];
  int warp_sums[kChooseThreads / kWarp];
  int digit, rank;
};

// Calls `visit(tile, minimum)` in order, each warp on a run of its own. Minima are capped at
// radius + 1, which is also what a lane past the end gets.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const HammingSearch& s, Visit visit) {
  constexpr int kLoads = 8;
  const int32_t* minima = s.minima + int64_t(blockIdx.x) * s.tiles;
  const int run = divide_up(s.tiles, kChooseThreads * kLoads) * kWarp * kLoads;
  const int start = threadIdx.x / kWarp * run, stop = min(start + run, s.tiles);
  for (int base = start; base < stop; base += kWarp * kLoads) {
    const int first = base + threadIdx.x % kWarp;
    int minimum[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      minimum[i] = first + i * kWarp < stop ? minima[first + i * kWarp] : kFiltered;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) visit(first + i * kWarp, min(minimum[i], s.radius + 1));
  }
}

// Fills `chosen` with the tiles to read again, in row order. One block a query.
__global__ void __launch_bounds__(kChooseThreads) hamming_choose(HammingSearch s) {
  ChooseMemory& memory = *shared<ChooseMemory>();
  int cutoff = s.radius, ties = s.tiles;  // tiles below the cutoff are taken, and `ties` at it
  if (s.k > 0 && s.k <= s.tiles) {
    int kth = 0, rank = s.k;  // radix selection; one digit serves codes of up to 504 bits
    for (int shift = s.radius + 1 < kChooseThreads ? 0 : kDigitBits; shift >= 0;
         shift -= kDigitBits) {
      memory.histogram[threadIdx.x] = 0;
      __syncthreads();
      for_each_tile(s, [&](int, int minimum) {
        const unsigned digit = (minimum >> shift) - (kth << kDigitBits);
        if (digit < kChooseThreads) atomicAdd(memory.histogram + digit, 1);
      });
      __syncthreads();
      const int count = memory.histogram[threadIdx.x],
                earlier = sum_before(count, memory.warp_sums);
      if (earlier < rank && rank <= earlier + count) {
        memory.digit = threadIdx.x;
        memory.rank = rank - earlier;
      }
      __syncthreads();
      kth = (kth << kDigitBits) + memory.digit;
      rank = memory.rank;
    }
    if (kth <= s.radius) cutoff = kth, ties = rank;
  }

  int below = 0, equal = 0;
  for_each_tile(s, [&](int, int minimum) {
    below += minimum < cutoff;
    equal += minimum == cutoff;
  });
  below = __shfl_sync(kAllLanes, sum_before(below, memory.warp_sums), 0);
  equal = __shfl_sync(kAllLanes, sum_before(equal, memory.warp_sums), 0);

  int32_t* chosen = s.chosen + int64_t(blockIdx.x) * (2 + s.capacity);
  const unsigned earlier_lanes = (1u << threadIdx.x % kWarp) - 1;
  for_each_tile(s, [&](int tile, int minimum) {
    const unsigned are_below = __ballot_sync(kAllLanes, minimum < cutoff);
    const unsigned are_equal = __ballot_sync(kAllLanes, minimum == cutoff);
    const int tie = equal + __popc(are_equal & earlier_lanes);
    if (minimum < cutoff || (minimum == cutoff && tie < ties)) {
      chosen[2 + below + __popc(are_below & earlier_lanes) + min(tie, ties)] = tile;
    }
    below += __popc(are_below);
    equal += __popc(are_equal);
  });
  if (threadIdx.x == kChooseThreads - 1) {
    chosen[0] = below + min(equal, ties);
    chosen[1] = cutoff;
  }
}

constexpr int kSortThreads = 128;
constexpr int kSortRows = 4;  // a thread's loads in flight

// One pass of the counting sort: without `ends` it counts the hits, with `ends` it writes them.
// A warp walks one segment of one query's chosen rows, and owns that segment's counts.
template <class Word>
__global__ void __launch_bounds__(kSortThreads) hamming_sort(HammingSearch s) {
  const int lane = threadIdx.x % kWarp;
  const int warp = blockIdx.x * (kSortThreads / kWarp) + threadIdx.x / kWarp;
  const int query = warp / s.segments, segment = warp % s.segments;
  if (query >= s.query_count) return;
  const int32_t* chosen = s.chosen + int64_t(query) * (2 + s.capacity);
  const int cutoff = chosen[1];
  const int64_t items = int64_t(chosen[0]) << s.tile_shift;
  const int64_t run = divide_up(items, s.segments * kWarp * kSortRows) * kWarp * kSortRows;
  const int64_t cells = int64_t(s.radius + 1) * s.segments, first_cell = query * cells;

  // A top-k result starts at its own row of the output, wherever the running sum stands.
  int64_t origin = 0, limit = INT64_MAX;
  if (s.ends && s.k > 0) {
    origin = query * s.k - (query > 0 ? s.ends[first_cell - 1] : 0);
    limit = (query + 1) * s.k;
    for (int64_t place = origin + s.ends[first_cell + cells - 1] + segment * kWarp + lane;
         place < limit; place += s.segments * kWarp) {
      s.distances[place] = 8 * s.width + 1;
      s.rows[place] = -1;
    }
  }

  const int64_t stop = min(items, (segment + 1) * run);
  for (int64_t base = segment * run; base < stop; base += kWarp * kSortRows) {
    int64_t row[kSortRows];
    bool exists[kSortRows];
#pragma unroll
    for (int r = 0; r < kSortRows; ++r) {
      const int64_t item = base + r * kWarp + lane;
      const int64_t tile = chosen[2 + (min(item, stop - 1) >> s.tile_shift)];
      row[r] = (tile << s.tile_shift) + (item & ((1 << s.tile_shift) - 1));
      exists[r] = item < stop && row[r] < s.row_count;
      row[r] = min(row[r], s.row_count - 1);
    }
    int distance[1][kSortRows];
    measure<Word>(s, {unsigned(query)}, 0, row, distance);
#pragma unroll
    for (int r = 0; r < kSortRows; ++r) {
      const bool hit = exists[r] && distance[0][r] <= cutoff;
      if (!__ballot_sync(kAllLanes, hit)) continue;
      const unsigned tied = __match_any_sync(kAllLanes, hit ? distance[0][r] : kFiltered);
      const int leader = __ffs(tied) - 1;
      const int64_t cell = first_cell + int64_t(distance[0][r]) * s.segments + segment;
      const auto add = [&](int64_t change) -> int64_t {
        if (!hit || lane != leader) return 0;
        return atomicAdd(reinterpret_cast<unsigned long long*>(s.counts + cell), change);
      };
      if (!s.ends) {
        add(__popc(tied));
        continue;
      }
      const int64_t unwritten = __shfl_sync(kAllLanes, add(-__popc(tied)), leader);
      if (!hit) continue;
      const int64_t place = origin + s.ends[cell] - unwritten + __popc(tied & ((1u << lane) - 1));
      if (place < limit) {
        s.distances[place] = distance[0][r];
        s.rows[place] = row[r];
      }
    }
  }
}

// Calls `use` with the widest word on whose boundaries every code lies.
template <class Use>
static void with_word(const HammingSearch& s, Use use) {
  const uintptr_t offsets = s.width | uintptr_t(s.codes) | uintptr_t(s.queries);
  if (offsets % sizeof(uint4) == 0) return use(uint4{});
  if (offsets % sizeof(uint2) == 0) return use(uint2{});
  if (offsets % sizeof(uint32_t) == 0) return use(uint32_t{});
  use(uint8_t{});
}

static void sort_pass(const HammingSearch& s, Queue queue) {
  const Shape shape{divide_up(s.query_count * s.segments, kSortThreads / kWarp), kSortThreads};
  with_word(s, [&](auto word) { launch(queue, hamming_sort<decltype(word)>, shape, s); });
}

void hamming_count(const HammingSearch& s, Queue queue) {
  fill_bytes(queue, s.minima, int64_t(s.query_count) * s.tiles, 0x7f);
  const Shape scan{.blocks = divide_up(s.row_count, kScanThreads * kScanRows),
                   .threads = kScanThreads,
                   .blocks_down = divide_up(s.query_count, kScanQueries)};
  with_word(s, [&](auto word) {
    using Word = decltype(word);
    launch(queue, s.query_count == 1 ? hamming_scan<Word, 1> : hamming_scan<Word, 4>, scan, s);
  });
  launch(queue, hamming_choose, {s.query_count, kChooseThreads, sizeof(ChooseMemory)}, s);
  fill_bytes(queue, s.counts, int64_t(s.query_count) * (s.radius + 1) * s.segments, 0);
  sort_pass(s, queue);
}

void hamming_emit(const HammingSearch& s, Queue queue) { sort_pass(s, queue); }

}  // namespace pytsm::cuda
