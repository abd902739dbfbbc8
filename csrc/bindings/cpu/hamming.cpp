// Binds the Hamming search. A segment is a dictionary of the arrays in cpu/hamming.h.
#include "cpu/hamming.h"

#include <algorithm>

#include "bindings/buffers.h"
#include "bindings/interruptible.h"
#include "bindings/registry.h"

namespace pytsm::hamming {
namespace {

constexpr int64_t kLongTableRows = 1 << 22;  // take about a tenth of a second to sort

void check_sizes(int64_t count, int width) {
  require(0 < width && width <= kMaxWidth, "the code width is out of range");
  require(0 <= count && count < int64_t{1} << kRowBits, "the row count is out of range");
}

template <class Row, class Byte>
struct TableArrays {
  TableArrays(const py::dict& named, int64_t count, int width)
      : key{named["first_bit"].cast<int>(), named["key_bits"].cast<int>()} {
    require(0 < key.bits && key.bits <= kMaxKeyBits && 0 <= key.first_bit &&
                key.first_bit <= 8 * width - key.bits && count <= UINT32_MAX,
            "a table's key or size is out of range");
    const Buffers buffers(named);
    starts = buffers.required<Row>("starts", (int64_t{1} << key.bits) + 1);
    rows = buffers.required<Row>("rows", count);
    codes = buffers.required<Byte>("codes", count * width);
  }

  Key key;
  Row *starts, *rows;
  Byte* codes;
};

void read_times(const py::dict& named, Segment& segment) {
  const Buffers buffers(named);
  segment.times = buffers.required<const int64_t>("times", segment.count);
  if (PyObject* cuts = PyDict_GetItemString(named.ptr(), "time_cuts")) {
    segment.cut_count = py::len(cuts);
    segment.time_cuts = buffers.required<const int64_t>("time_cuts", segment.cut_count);
  }
}

Segment read_segment(const py::dict& named, const Search& search, int64_t first_row) {
  const int64_t count = named["count"].cast<int64_t>();
  check_sizes(count, search.width);
  check_sizes(first_row + count, search.width);
  const Buffers buffers(named);
  Segment segment{first_row, count};
  segment.codes = buffers.required<const uint8_t>("codes", count * search.width);
  segment.live = buffers.optional<const uint8_t>("live", (count + 7) / 8);
  if (search.before) {
    read_times(named, segment);
    segment.earlier =
        buffers.optional<const uint8_t>("earlier", segment.cut_count * ((count + 7) / 8));
    if (!segment.earlier) segment.cut_count = 0;
  }
  if (search.exclude_group) segment.groups = buffers.required<const int64_t>("groups", count);
  if (PyObject* tables = PyDict_GetItemString(named.ptr(), "tables")) {
    for (const py::handle table : py::handle(tables)) {
      require(segment.table_count < kMaxTables, "a segment has too many tables");
      const TableArrays<const uint32_t, const uint8_t> arrays(table.cast<py::dict>(), count,
                                                              search.width);
      segment.tables[segment.table_count++] = {arrays.key, arrays.starts, arrays.rows,
                                               arrays.codes};
    }
  }
  return segment;
}

Search read_search(const py::tuple& segments, const py::dict& named, int64_t query_count, int width,
                   int64_t k, int radius, int threads, bool force_tables) {
  check_sizes(query_count, width);
  require(0 < k && k <= int64_t{1} << kRowBits, "k is out of range");
  require(0 <= radius && radius <= 8 * width, "the radius is out of range");
  const Buffers buffers(named);
  Search search{{},
                width,
                query_count,
                buffers.required<const uint8_t>("queries", query_count * width),
                buffers.optional<const int64_t>("before", query_count),
                buffers.optional<const int64_t>("exclude_group", query_count),
                k,
                radius,
                std::max(threads, 1),
                force_tables,
                nullptr};
  int64_t first_row = 0;
  for (const py::handle segment : segments) {
    search.segments.push_back(read_segment(segment.cast<py::dict>(), search, first_row));
    first_row += search.segments.back().count;
  }
  return search;
}

py::tuple topk(const py::tuple& segments, const py::dict& named, int64_t query_count, int width,
               int64_t k, int threads, bool force_tables) {
  Search search =
      read_search(segments, named, query_count, width, k, 8 * width, threads, force_tables);
  py::array_t<int32_t> distances({query_count, k});
  py::array_t<int64_t> rows({query_count, k});
  run_interruptibly(may_be_long(search), [&](const StopFlag& stop) {
    search.stop = &stop;
    find_padded(search, distances.mutable_data(), rows.mutable_data());
  });
  return py::make_tuple(distances, rows);
}

py::tuple within(const py::tuple& segments, const py::dict& named, int64_t query_count, int width,
                 int radius, int threads, bool force_tables) {
  Search search = read_search(segments, named, query_count, width, int64_t{1} << kRowBits, radius,
                              threads, force_tables);
  std::vector<std::vector<Hit>> found;
  run_interruptibly(may_be_long(search), [&](const StopFlag& stop) {
    search.stop = &stop;
    found = find_ragged(search);
  });
  py::array_t<int64_t> offsets(query_count + 1);
  int64_t* offset = offsets.mutable_data();
  offset[0] = 0;
  for (int64_t i = 0; i < query_count; ++i) offset[i + 1] = offset[i] + found[i].size();
  py::array_t<int32_t> distances(offset[query_count]);
  py::array_t<int64_t> rows(offset[query_count]);
  int32_t* distance = distances.mutable_data();
  int64_t* row = rows.mutable_data();
  for (std::vector<Hit>& hits : found) {
    for (const Hit hit : std::vector(std::move(hits))) {
      *distance++ = distance_of(hit);
      *row++ = row_of(hit);
    }
  }
  return py::make_tuple(offsets, distances, rows);
}

void fill_table(const py::dict& segment, const py::dict& table, int width, int threads) {
  const int64_t count = segment["count"].cast<int64_t>();
  check_sizes(count, width);
  const auto* codes = Buffers(segment).required<const uint8_t>("codes", count * width);
  const TableArrays<uint32_t, uint8_t> arrays(table, count, width);
  run_interruptibly(count > kLongTableRows, [&](const StopFlag& stop) {
    build_table(codes, count, width, arrays.key, arrays.starts, arrays.rows, arrays.codes,
                std::max(threads, 1), stop);
  });
}

void fill_earlier(const py::dict& named, int threads) {
  Segment segment{0, named["count"].cast<int64_t>()};
  read_times(named, segment);
  auto* earlier =
      Buffers(named).required<uint8_t>("earlier", segment.cut_count * ((segment.count + 7) / 8));
  const py::gil_scoped_release released;
  mark_earlier(segment, earlier, std::max(threads, 1));
}

void fill_bitmap(const py::dict& named, int64_t value_count, int64_t first, int64_t count) {
  check_sizes(count, 1);
  const Buffers buffers(named);
  const auto* values = buffers.required<const int64_t>("values", value_count);
  auto* bitmap = buffers.required<uint8_t>("bitmap", (count + 7) / 8);
  const py::gil_scoped_release released;
  mark(values, value_count, first, count, bitmap);
}

const Bindings hamming_bindings([](py::module_& module) {
  module.def("hamming_topk", topk);
  module.def("hamming_within", within);
  module.def("hamming_table", fill_table);
  module.def("hamming_earlier", fill_earlier);
  module.def("hamming_mark", fill_bitmap);
});

}  // namespace
}  // namespace pytsm::hamming
