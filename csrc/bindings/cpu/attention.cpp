#include "cpu/attention.h"

#include "bindings/buffers.h"
#include "bindings/offsets.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

// Runs backward if the buffers hold `grad_out`, and forward if not.
void attention(const py::dict& named, int64_t rows, int64_t sequences, int64_t heads, int64_t dim,
               bool causal, int threads) {
  if (heads < 1 || dim < 1) throw py::value_error("attention needs a head with a column");
  const Buffers buffers(named);
  const int64_t cells = rows * heads * dim;
  const float* times = buffers.optional<const float>("times", rows);
  const Attention attention{
      .rows = rows,
      .sequences = sequences,
      .heads = heads,
      .dim = dim,
      .causal = causal,
      .qkv = buffers.required<const float>("qkv", 3 * cells),
      .offsets = checked_offsets(buffers, rows, sequences),
      .times = times,
      .decay = times ? buffers.required<const float>("decay", heads) : nullptr,
      .out = buffers.required<float>("out", cells),
      .log_total = buffers.required<float>("log_total", heads * rows)};
  if (!buffers.has("grad_out")) {
    const py::gil_scoped_release release;
    return attention_forward(attention, threads);
  }
  const AttentionGradients gradients{
      .out = buffers.required<const float>("grad_out", cells),
      .qkv = buffers.required<float>("grad_qkv", 3 * cells),
      .decay = times ? buffers.required<float>("grad_decay", heads * rows) : nullptr};
  const py::gil_scoped_release release;
  attention_backward(attention, gradients, threads);
}

const Bindings bindings([](py::module_& module) { module.def("attention", attention); });

}  // namespace
}  // namespace pytsm
