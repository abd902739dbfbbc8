#include "cpu/running_pooling.h"

#include "bindings/buffers.h"
#include "bindings/offsets.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

// Runs backward if the buffers hold `grad_pooled`, and forward if not.
void running_pooling(const py::dict& named, int64_t sequences, int64_t rows, int64_t width,
                     int threads) {
  if (width < 1) throw py::value_error("pooling needs a column");
  const Buffers buffers(named);
  const RunningPooling pooling{.sequences = sequences,
                               .rows = rows,
                               .width = width,
                               .hidden = buffers.required<const float>("hidden", rows * width),
                               .offsets = checked_offsets(buffers, rows, sequences),
                               .scores = buffers.required<const float>("scores", rows),
                               .fades = buffers.required<const float>("fades", rows),
                               .shares = buffers.required<const float>("shares", rows),
                               .rates = buffers.required<float>("rates", rows * 2)};
  if (!buffers.has("grad_pooled")) {
    float* pooled = buffers.required<float>("pooled", rows * width);
    const py::gil_scoped_release release;
    return running_pooling_forward(pooling, pooled, threads);
  }
  const RunningPoolingGradients gradients{
      .pooled = buffers.required<const float>("grad_pooled", rows * width),
      .hidden = buffers.required<float>("grad_hidden", rows * width),
      .scores = buffers.required<float>("grad_scores", rows),
      .fades = buffers.required<float>("grad_fades", rows),
      .shares = buffers.required<float>("grad_shares", rows)};
  const py::gil_scoped_release release;
  running_pooling_backward(pooling, gradients, threads);
}

const Bindings running_pooling_bindings([](py::module_& module) {
  module.def("running_pooling", running_pooling);
});

}  // namespace
}  // namespace pytsm
