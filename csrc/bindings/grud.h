// Reads GRU-D's structs from named buffers, for the CPU's bindings and CUDA's alike.
#pragma once

#include "../grud.h"
#include "bindings/buffers.h"

namespace pytsm::grud {

// The buffers named `prefix` + each parameter's name.
template <class Float>
Parameters<Float> parameters(const Buffers& buffers, const std::string& prefix, int64_t d,
                             int64_t h) {
  const auto required = [&](const char* name, int64_t count) {
    return buffers.required<Float>((prefix + name).c_str(), count);
  };
  // A gradient is needed exactly where its parameter is present.
  const auto if_given = [&](const char* key, const char* name, int64_t count) {
    return buffers.has(key) ? required(name, count) : nullptr;
  };
  return {
      .weight_ih = required("weight_ih", 3 * h * d),
      .weight_hh = required("weight_hh", 3 * h * h),
      .bias = required("bias", 3 * h),
      .weight_mh = if_given("weight_mh", "weight_mh", 3 * h * d),
      .weight_dh = if_given("weight_dh", "weight_dh", 3 * h * d),
      .decay_x_weight = if_given("decay_x_weight", "decay_x_weight", d),
      .decay_x_bias = if_given("decay_x_weight", "decay_x_bias", d),
      .decay_h_weight = if_given("decay_h_weight", "decay_h_weight", h * d),
      .decay_h_bias = if_given("decay_h_weight", "decay_h_bias", h),
  };
}

inline Inputs inputs_without_x(const Buffers& buffers, int64_t b, int64_t t, int64_t d, int64_t h,
                               bool forward_fill) {
  if (b < 0 || t < 0 || d < 1 || h < 1) throw py::value_error("GRU-D needs a variable and a unit");
  Inputs in{.batch = b, .steps = t, .variables = d, .size = h, .forward_fill = forward_fill};
  in.parameters = parameters<const float>(buffers, "", d, h);
  in.lengths = buffers.optional<const int64_t>("lengths", b);
  in.keep = buffers.optional<const float>("keep", b * (in.features() + h));
  in.hidden = buffers.optional<const float>("hidden", b * h);
  in.last = buffers.optional<const float>("last", b * d);
  in.mean = buffers.optional<const float>("mean", d);
  return in;
}

inline Inputs inputs(const Buffers& buffers, int64_t b, int64_t t, int64_t d, int64_t h,
                     bool forward_fill) {
  Inputs in = inputs_without_x(buffers, b, t, d, h, forward_fill);
  in.x = buffers.required<const float>("x", b * t * d);
  return in;
}

template <class Time>
Clock<Time> clock(const Buffers& buffers, const Inputs& in) {
  return {
      .times = buffers.optional<const Time>("times", in.batch * in.steps),
      .time = buffers.optional<const Time>("time", in.batch),
      .new_time = buffers.required<Time>("new_time", in.batch),
  };
}

inline Forward forward_buffers(const Buffers& buffers, const Inputs& in, int64_t saved_width) {
  const int64_t b = in.batch, t = in.steps, d = in.variables, h = in.size;
  return {
      .gap = buffers.optional<const float>("gap", b * d),
      .output = buffers.optional<float>("output", b * t * h),
      .saved = buffers.optional<float>("saved", b * t * saved_width),
      .new_hidden = buffers.required<float>("new_hidden", b * h),
      .new_last = buffers.required<float>("new_last", b * d),
      .new_gap = buffers.required<float>("new_gap", b * d),
  };
}

inline Backward backward_buffers(const Buffers& buffers, const Inputs& in, int64_t saved_width) {
  const int64_t b = in.batch, t = in.steps, d = in.variables, h = in.size;
  return {
      .output = buffers.required<const float>("output", b * t * h),
      .saved = buffers.required<const float>("saved", b * t * saved_width),
      .grad_output = buffers.optional<const float>("grad_output", b * t * h),
      .grad_new_hidden = buffers.optional<const float>("grad_new_hidden", b * h),
      .grad_new_last = buffers.optional<const float>("grad_new_last", b * d),
      .grad_x = buffers.optional<float>("grad_x", b * t * d),
      .grad_hidden = buffers.optional<float>("grad_hidden", b * h),
      .grad_last = buffers.optional<float>("grad_last", b * d),
      .gradients = parameters<float>(buffers, "grad_", d, h),
  };
}

}  // namespace pytsm::grud
