#include "cpu/find.h"

#include "bindings/buffers.h"
#include "bindings/interruptible.h"
#include "bindings/registry.h"
#include "cpu/survey.h"

namespace pytsm {
namespace {

constexpr double kCellsThatMayBeLong = 0x1p33;

const int64_t* checked_columns(const Buffers& buffers, int64_t variables, int64_t width) {
  const int64_t* columns = buffers.required<const int64_t>("columns", variables);
  for (int64_t at = 0; at < variables; ++at) {
    require(0 <= columns[at] && columns[at] < width, "columns must lie within the table");
  }
  return columns;
}

// Each of `count` ranges, with `extra` steps after it, must lie within the steps.
void check_ranges(const int64_t* firsts, const int64_t* lengths, int64_t count, int64_t extra,
                  int64_t steps) {
  for (int64_t at = 0; at < count; ++at) {
    require(0 <= firsts[at] && firsts[at] <= steps && 0 <= lengths[at] &&
                lengths[at] <= steps - extra - firsts[at],
            "each range of steps must lie within the table");
  }
}

template <class T>
py::array_t<T> column_of(const std::vector<find::Run>& runs, T find::Run::* field) {
  py::array_t<T> column(runs.size());
  T* to = column.mutable_data();
  for (const find::Run& run : runs) *to++ = run.*field;
  return column;
}

py::tuple run_find(const py::dict& named, int64_t steps, int64_t width, bool float_ticks,
                   int64_t spans, int64_t queries, int64_t variables, int64_t length, int64_t k,
                   bool collapse, int threads) {
  const Buffers buffers(named);
  const find::Problem problem{steps,
                              width,
                              buffers.required<const float>("table", steps * width),
                              buffers.required<const int64_t>("ticks", steps),
                              float_ticks,
                              spans,
                              buffers.required<const int64_t>("firsts", spans),
                              buffers.required<const int64_t>("counts", spans),
                              buffers.required<const int64_t>("series", spans),
                              buffers.optional<const int64_t>("owners", spans),
                              queries,
                              variables,
                              length,
                              buffers.required<const float>("values", queries * variables * length),
                              checked_columns(buffers, variables, width),
                              buffers.optional<const double>("weights", variables),
                              buffers.required<const int64_t>("after", queries),
                              buffers.required<const int64_t>("until", queries),
                              buffers.required<const int64_t>("excluded", queries),
                              buffers.required<double>("bounds", queries),
                              k,
                              collapse};
  require(1 <= k && k <= INT32_MAX, "k is out of range");
  require(variables >= 1 && length >= (problem.weights ? 1 : 2) && variables * length <= 1 << 24,
          "the queries are too short or too long");
  check_ranges(problem.firsts, problem.counts, spans, length - 1, steps);
  double runs = 0;
  for (int64_t span = 0; span < spans; ++span) {
    const int64_t owner = problem.owners ? problem.owners[span] : 0;
    require(0 <= owner && owner < queries, "owners must be queries");
    require(problem.series[span] >= 0, "series must not be negative");
    runs += problem.counts[span];
  }
  const double cells = runs * length * variables * (problem.owners ? 1 : queries);
  std::vector<find::Run> found;
  run_interruptibly(cells > kCellsThatMayBeLong,
                    [&](const StopFlag& stop) { found = find::run(problem, threads, stop); });
  return py::make_tuple(column_of(found, &find::Run::query), column_of(found, &find::Run::series),
                        column_of(found, &find::Run::first),
                        column_of(found, &find::Run::distance));
}

survey::Series checked_series(const Buffers& buffers, int64_t count, int64_t steps) {
  const survey::Series series{count, buffers.required<const int64_t>("firsts", count),
                              buffers.required<const int64_t>("lengths", count)};
  check_ranges(series.firsts, series.lengths, count, 0, steps);
  return series;
}

py::array_t<double> run_column_moments(const py::dict& named, int64_t steps, int64_t width,
                                       int64_t variables, int64_t count, int threads) {
  const Buffers buffers(named);
  const float* table = buffers.required<const float>("table", steps * width);
  const int64_t* columns = checked_columns(buffers, variables, width);
  const survey::Series series = checked_series(buffers, count, steps);
  py::array_t<double> moments(std::vector<int64_t>{survey::kParts, 3, variables});
  double* const results = moments.mutable_data();
  {
    const py::gil_scoped_release released;
    survey::column_moments(table, width, columns, variables, series, results, threads);
  }
  return moments;
}

template <class Tick>
py::array_t<double> run_step_ranges(const py::dict& named, int64_t steps, int64_t count,
                                    int threads) {
  const Buffers buffers(named);
  const Tick* ticks = buffers.required<const Tick>("ticks", steps);
  const survey::Series series = checked_series(buffers, count, steps);
  py::array_t<double> ranges(std::vector<int64_t>{survey::kParts, 2});
  double* const results = ranges.mutable_data();
  {
    const py::gil_scoped_release released;
    survey::step_ranges(ticks, series, results, threads);
  }
  return ranges;
}

const Bindings find_bindings([](py::module_& module) {
  module.def("find", run_find);
  module.def("column_moments", run_column_moments);
  module.def("whole_step_ranges", run_step_ranges<int64_t>);
  module.def("float_step_ranges", run_step_ranges<double>);
});

}  // namespace
}  // namespace pytsm
