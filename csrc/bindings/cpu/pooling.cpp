#include "cpu/pooling.h"

#include "bindings/buffers.h"
#include "bindings/offsets.h"
#include "bindings/registry.h"

namespace pytsm {
namespace {

// Runs backward if the buffers hold `grad_pooled`, and forward if not.
void pooling(const py::dict& named, int64_t sequences, int64_t rows, int64_t width,
             int64_t key_size, int64_t features, int threads) {
  if (width < 1 || key_size < 1 || features < 1) {
    throw py::value_error("pooling needs a column, a key and a time feature");
  }
  const Buffers buffers(named);
  const auto input = [&](const char* name, int64_t count) {
    return buffers.required<const float>(name, count);
  };
  const Pooling pooling{.sequences = sequences,
                        .rows = rows,
                        .width = width,
                        .key_size = key_size,
                        .features = features,
                        .hidden = input("hidden", rows * width),
                        .offsets = checked_offsets(buffers, rows, sequences),
                        .ages = input("ages", rows),
                        .query = input("query", sequences * key_size),
                        .gate = input("gate", sequences * 2),
                        .local_weight = input("local_weight", width),
                        .time_weight = input("time_weight", features),
                        .time_bias = input("time_bias", features),
                        .key_weight = input("key_weight", key_size * features),
                        .key_bias = input("key_bias", key_size),
                        .weights = buffers.required<float>("weights", rows * 3)};
  if (!buffers.has("grad_pooled")) {
    float* pooled = buffers.required<float>("pooled", sequences * width);
    const py::gil_scoped_release release;
    return pooling_forward(pooling, pooled, threads);
  }
  const PoolingGradients gradients{
      .pooled = input("grad_pooled", sequences * width),
      .weights = input("grad_weights", rows * 3),
      .hidden = buffers.required<float>("grad_hidden", rows * width),
      .query = buffers.required<float>("grad_query", sequences * key_size),
      .gate = buffers.required<float>("grad_gate", sequences * 2),
      .parameters = buffers.required<float>("grad_parameters", pooling.parameter_count())};
  const py::gil_scoped_release release;
  pooling_backward(pooling, gradients, threads);
}

const Bindings pooling_bindings([](py::module_& module) { module.def("pooling", pooling); });

}  // namespace
}  // namespace pytsm
