#include "cpu/grud.h"

#include "bindings/grud.h"
#include "bindings/registry.h"

namespace pytsm::grud {
namespace {

bool lengths_fit(const Inputs& in) {
  for (int64_t row = 0; row < in.batch; ++row) {
    if (in.length(row) < 0 || in.length(row) > in.steps) return false;
  }
  return true;
}

template <class Time>
bool forward_on_clock(const Buffers& buffers, const Inputs& in, const Forward& out, int threads) {
  const Clock<Time> times = clock<Time>(buffers, in);
  const py::gil_scoped_release release;
  return forward(in, times, out, std::max(threads, 1));
}

bool grud_forward(const py::dict& named, int64_t b, int64_t t, int64_t d, int64_t h,
                  bool forward_fill, bool bfloat16, int threads, bool integer_clock) {
  const Buffers buffers(named);
  Inputs in = inputs(buffers, b, t, d, h, forward_fill);
  in.bfloat16 = bfloat16;
  const Forward out = forward_buffers(buffers, in, saved_width(d, h));
  if (!lengths_fit(in)) return false;
  return (integer_clock ? forward_on_clock<int64_t> : forward_on_clock<double>)(buffers, in, out,
                                                                                threads);
}

void grud_backward(const py::dict& named, int64_t b, int64_t t, int64_t d, int64_t h,
                   bool forward_fill, bool bfloat16, int threads) {
  const Buffers buffers(named);
  Inputs in = inputs(buffers, b, t, d, h, forward_fill);
  in.bfloat16 = bfloat16;
  const Backward io = backward_buffers(buffers, in, saved_width(d, h));
  if (!lengths_fit(in)) throw py::value_error("lengths changed between forward and backward");
  const py::gil_scoped_release release;
  backward(in, io, std::max(threads, 1));
}

const Bindings bindings([](py::module_& module) {
  module.def("grud_saved_width", saved_width);
  module.def("grud_forward", grud_forward);
  module.def("grud_backward", grud_backward);
});

}  // namespace
}  // namespace pytsm::grud
