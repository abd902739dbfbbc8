#include "cpu/attention.h"

#include "bindings/buffers.h"
#include "bindings/interruptible.h"
#include "bindings/offsets.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

constexpr double kLongWork = 1e9;  // multiply-adds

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
  // The softmax of a score costs about as much as sixteen multiply-adds.
  const bool may_be_long = attention_work(attention) / dim * (dim + 16) > kLongWork;
  if (!buffers.has("grad_out")) {
    return run_interruptibly(
        may_be_long, [&](const StopFlag& stop) { attention_forward(attention, threads, stop); });
  }
  const AttentionGradients gradients{
      .out = buffers.required<const float>("grad_out", cells),
      .qkv = buffers.required<float>("grad_qkv", 3 * cells),
      .decay = times ? buffers.required<float>("grad_decay", heads * rows) : nullptr};
  run_interruptibly(may_be_long, [&](const StopFlag& stop) {
    attention_backward(attention, gradients, threads, stop);
  });
}

const Bindings attention_bindings([](py::module_& module) { module.def("attention", attention); });

}  // namespace
}  // namespace pytsm
