#include "cuda/hamming.h"

#include <algorithm>

#include "bindings/cuda/memory.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

// Counts the hits or, given "ends", writes them: `places` in all.
void hamming_pass(const py::dict& named, int device, uintptr_t stream, int64_t rows, int queries,
                  int width, int64_t k, int radius, int tile_shift, int segments, int64_t places) {
  if (rows < 1 || queries < 1 || width < 1 || k < 0 || radius < 0 || radius >= 1 << 17 ||
      tile_shift < cuda::kLeastTileShift || tile_shift > 30 || rows >> tile_shift >= 1 << 30 ||
      segments < 1 || int64_t(queries) * segments >= 1 << 30) {
    throw py::value_error("a size is out of the Hamming kernels' range");
  }
  const int64_t tiles = ((rows - 1) >> tile_shift) + 1;
  const int64_t capacity = k ? std::min(k, tiles) : tiles;
  const int64_t cells = int64_t(queries) * (radius + 1) * segments;
  cuda::HammingSearch s{rows,       queries,    width,         k,       radius,
                        tile_shift, int(tiles), int(capacity), segments};

  const Buffers buffers(named, kKernelMemory);
  s.queries = buffers.required<const uint8_t>("queries", int64_t(queries) * width);
  s.codes = buffers.required<const uint8_t>("codes", rows * width);
  s.live = buffers.optional<const uint8_t>("live", (rows + 7) / 8);
  if ((s.before = buffers.optional<const int64_t>("before", queries))) {
    s.times = buffers.required<const int64_t>("times", rows);
  }
  if ((s.exclude_group = buffers.optional<const int64_t>("exclude_group", queries))) {
    s.groups = buffers.required<const int64_t>("groups", rows);
  }
  s.chosen = buffers.required<int32_t>("chosen", queries * (2 + capacity));
  s.counts = buffers.required<int64_t>("counts", cells);
  if ((s.ends = buffers.optional<const int64_t>("ends", cells))) {
    s.distances = buffers.required<int32_t>("distances", k ? queries * k : places);
    s.rows = buffers.required<int64_t>("rows", k ? queries * k : places);
  } else {
    s.minima = buffers.required<int32_t>("minima", queries * tiles);
  }

  const py::gil_scoped_release released;
  (s.ends ? cuda::hamming_emit : cuda::hamming_count)(s, {device, stream});
}

const Bindings hamming_bindings([](py::module_& module) {
  module.def("hamming_pass", hamming_pass);
});

}  // namespace
}  // namespace pytsm
