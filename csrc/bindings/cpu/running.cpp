#include "cpu/running.h"

#include <algorithm>

#include "bindings/buffers.h"
#include "bindings/registry.h"
#include "cpu/filters.h"

namespace pytsm {
namespace {

template <class T>
bool all_below(const T* numbers, int64_t count, int64_t limit) {
  return std::all_of(numbers, numbers + count, [&](T n) { return 0 <= n && n < limit; });
}

// The sizes that are not named here are those of `StoredRows`.
StoredRows stored_rows(const Buffers& buffers, const py::dict& sizes) {
  const auto size = [&](const char* name) { return sizes[name].cast<int64_t>(); };
  const int64_t rows = size("rows"), steps = size("steps"), variables = size("variables");
  require(rows >= 0 && steps >= 0 && variables >= 0, "sizes must not be negative");
  StoredRows stored{};
  stored.rows = rows;
  stored.variables = variables;
  stored.firsts = buffers.required<const int64_t>("firsts", rows);
  stored.lengths = buffers.required<const int64_t>("lengths", rows);
  stored.waits = buffers.required<const double>("waits", rows);
  stored.ticks_per_unit = sizes["ticks_per_unit"].cast<double>();
  if (buffers.has("whole_ticks")) {
    stored.whole_ticks = buffers.required<const int64_t>("whole_ticks", steps);
  } else {
    stored.real_ticks = buffers.required<const double>("real_ticks", steps);
  }
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = stored.firsts[row], length = stored.lengths[row];
    require(length >= 0 && length <= INT32_MAX, "a row must have under 2**31 steps");
    require(length == 0 || (first >= 0 && first <= steps - length), "a row lies outside the steps");
    require(stored.waits[row] == stored.waits[row], "waits must not be NaN");
  }
  if (buffers.has("table")) {
    stored.table = buffers.required<const float>("table", steps * variables);
    return stored;
  }
  stored.offsets = buffers.required<const int64_t>("offsets", steps + 1);
  require(stored.offsets[0] == 0 && std::is_sorted(stored.offsets, stored.offsets + steps + 1),
          "offsets must rise from 0");
  const int64_t cells = stored.offsets[steps];
  stored.columns = buffers.required<const int32_t>("columns", cells);
  stored.values = buffers.required<const float>("values", cells);
  require(all_below(stored.columns, cells, variables), "a cell's column is out of range");
  return stored;
}

void run_running(const py::dict& named, const py::dict& sizes, int64_t windows, int64_t slots,
                 int64_t stride, int threads) {
  const Buffers buffers(named);
  const StoredRows stored = stored_rows(buffers, sizes);
  require(0 <= windows && windows <= running::kMostWindows, "there are too many windows");
  require(slots >= 0, "bounds must not be empty");
  const int64_t* bounds = buffers.required<const int64_t>("bounds", slots + 1);
  require(bounds[0] == 0 && std::is_sorted(bounds, bounds + slots + 1) && bounds[slots] <= stride,
          "bounds must rise from 0 to the number of features");
  const running::Problem problem{stored,
                                 windows,
                                 slots,
                                 stride,
                                 buffers.required<const double>("spans", windows),
                                 buffers.required<const int64_t>("variables", slots),
                                 bounds,
                                 buffers.required<const int64_t>("statistics", bounds[slots]),
                                 buffers.required<float>("features", stored.rows * stride)};
  require(all_below(problem.variables, slots, stored.variables), "a variable is out of range");
  const int64_t kinds = running::kOverall + windows * running::kWindowed;
  require(all_below(problem.statistics, bounds[slots], kinds), "a statistic is out of range");
  const py::gil_scoped_release released;
  running::run(problem, threads);
}

// Writes the columns of `features` from `start` on.
void run_filters(const py::dict& named, const py::dict& sizes, int64_t banks, int64_t slots,
                 int64_t stride, int64_t start, int threads) {
  using namespace filters;
  const Buffers buffers(named);
  const StoredRows stored = stored_rows(buffers, sizes);
  const int64_t width = banks * kThresholds * kFilters;
  require(0 <= width && 0 <= start && start <= stride - width,
          "features is too narrow for the filters");
  const Problem problem{stored,
                        banks,
                        slots,
                        stride,
                        buffers.required<const int64_t>("variables", slots),
                        buffers.required<const float>("centers", slots),
                        buffers.required<const int64_t>("reads", banks),
                        buffers.required<const int64_t>("dilations", banks),
                        buffers.required<const int64_t>("skips", banks),
                        buffers.required<const float>("weights", banks * kTaps * kFilters),
                        buffers.required<const float>("thresholds", width),
                        buffers.required<float>("features", stored.rows * stride) + start};
  require(all_below(problem.variables, slots, stored.variables), "a variable is out of range");
  require(all_below(problem.reads, banks, slots), "a bank's variable is out of range");
  require(all_below(problem.dilations, banks, INT64_MAX), "a dilation is negative");
  require(all_below(problem.skips, banks, INT64_MAX), "a skip is negative");
  const py::gil_scoped_release released;
  run(problem, threads);
}

const Bindings running_bindings([](py::module_& module) {
  module.def("running", run_running);
  module.def("filters", run_filters);
});

}  // namespace
}  // namespace pytsm
