// The order of a GRU-D pass, and its first and last stages: packing the parameters into matrices,
// and unpacking their gradients.
#include "cuda/grud_cell.cuh"
#include "cuda/matmul.h"
#include "cuda/prefix_sum.cuh"

namespace pytsm::cuda {

// A linear map from neighbouring columns of `saved` to neighbouring columns of `deltas`.
struct Map {
  int first_input, inputs, first_output, outputs;
  int64_t offset;  // of its matrix among all the maps'
};

// A parameter [map.outputs,inputs] that is the map's weight on some of its inputs.
template <class Float>
struct Part {
  Float* values;
  Map map;
  int skipped, inputs;
};

// The cell as linear maps. Those that the variant lacks are left out.
template <class Float>
struct Maps {
  static constexpr int kInput = 3, kDecay = 4;  // the last only with a decay
  int count = 0, part_count = 0;
  int64_t floats = 0;
  Map each[Products::kMost];
  Part<Float> parts[11];

  Maps(const grud::Parameters<Float>& p, const Layout& at, int d, int h) {
    for (int gate = 0; gate < 3; ++gate) {
      add(gate < 2 ? at.fed : at.reset_fed, gate * h, h,
          {{p.weight_hh + int64_t(gate) * h * h, h}});
    }
    add(at.features, 0, 3 * h, {{p.weight_ih, d}, {p.weight_mh, d}, {p.weight_dh, d}, {p.bias, 1}});
    add(at.one, at.decay, h, {{p.decay_h_bias, 1}, {p.decay_h_weight, d}});
    add(at.one, at.decay_x_weight, d, {{p.decay_x_weight, 1}});
    add(at.one, at.decay_x_bias, d, {{p.decay_x_bias, 1}});
  }

 private:
  void add(int first_input, int first_output, int outputs,
           std::initializer_list<std::pair<Float*, int>> weights) {
    Map map{first_input, 0, first_output, outputs, floats};
    for (auto [values, inputs] : weights) map.inputs += values ? inputs : 0;
    if (map.inputs == 0) return;
    int skipped = 0;
    for (auto [values, inputs] : weights) {
      if (!values) continue;
      parts[part_count++] = {values, map, skipped, inputs};
      skipped += inputs;
    }
    each[count++] = map;
    floats += int64_t(map.inputs) * outputs;
  }
};

constexpr int kPackThreads = 256;

// Calls `visit(index, output, the map's input)` for a part's values, with the blocks along x.
template <class Float, class Visit>
__device__ __forceinline__ void for_each_value(const Part<Float>& part, Visit visit) {
  const int64_t count = int64_t(part.map.outputs) * part.inputs;
#pragma unroll 1
  for (int64_t i = blockIdx.x * kPackThreads + threadIdx.x; i < count;
       i += gridDim.x * kPackThreads) {
    visit(i, i / part.inputs, part.skipped + i % part.inputs);
  }
}

// Each row of blocks but the last transposes a part. One block of the last lays out the steps.
__global__ void __launch_bounds__(kPackThreads)
    grud_prepare(Pass p, const __grid_constant__ Maps<const float> maps, float* packed) {
  if (blockIdx.y < maps.part_count) {
    const Part<const float> part = maps.parts[blockIdx.y];
    return for_each_value(part, [&](int64_t i, int64_t output, int64_t input) {
      packed[part.map.offset + input * part.map.outputs + output] = part.values[i];
    });
  }
  if (blockIdx.x > 0) return;
  if (threadIdx.x == 0) *p.longest = 0, *p.rows_taken = 0, p.starts[0] = 0;
  const auto length = [&](int64_t row) {
    return min(max(p.in.length(row), int64_t(0)), p.in.steps);
  };
  const int64_t run = divide_up(p.in.batch, kPackThreads);
  const int64_t first = threadIdx.x * run, stop = min(first + run, p.in.batch);
  int64_t steps = 0, longest = 0;
  for (int64_t row = first; row < stop; ++row) {
    steps += length(row);
    longest = max(longest, length(row));
  }
  steps = sum_before(steps, shared<int64_t>());
  for (int64_t row = first; row < stop; ++row) {
    p.poison[row] = length(row) == p.in.length(row) ? 0 : NAN;
    p.starts[row + 1] = steps += length(row);
  }
  if (longest > 0) atomicMax(p.longest, longest);
}

// Each row of blocks adds up a part's partial gradients, always in the same order.
__global__ void __launch_bounds__(kPackThreads)
    grud_gather(const __grid_constant__ Maps<float> maps, const float* partial, int splits) {
  const Part<float> part = maps.parts[blockIdx.y];
  for_each_value(part, [&](int64_t i, int64_t output, int64_t input) {
    const float* first = partial + part.map.offset + output * part.map.inputs + input;
    float sum = 0;
#pragma unroll 8
    for (int split = 0; split < splits; ++split) sum += first[split * maps.floats];
    part.values[i] = sum;
  });
}

// A pass with its workspace shared out.
struct Plan {
  Plan(const grud::Inputs& in, bool backward, void* workspace)
      : pass{in, Layout(in.variables, in.size, in.features()), int(in.variables), int(in.size)},
        maps(in.parameters, pass.at, in.variables, in.size),
        splits(good_splits(in.batch * in.steps, maps.floats)) {
    const auto take = [&]<class T>(T*& buffer, int64_t count) {
      buffer = reinterpret_cast<T*>(uintptr_t(workspace) + bytes);
      bytes += divide_up<int64_t>(count * sizeof(T), 128) * 128;
    };
    take(pass.starts, in.batch + 1);
    take(pass.longest, 1);
    take(pass.rows_taken, 1);
    take(pass.poison, in.batch);
    take(packed, maps.floats);
    pass.transposed = packed;  // the recurrent gates' maps come first
    if (!backward) return;
    take(pass.deltas, in.batch * in.steps * pass.at.deltas_width);
    take(pass.carry, in.batch * in.size);
    take(partial, splits * maps.floats);
  }

  // Blocks for `rows` parts.
  Shape over_parts(int rows) const {
    const int64_t across = std::min<int64_t>(divide_up(maps.floats, 4 * kPackThreads), 1024);
    return {across, kPackThreads, kPackThreads / kWarp * sizeof(int64_t), rows};
  }

  void prepare(Queue queue) const {
    launch(queue, grud_prepare, over_parts(maps.part_count + 1), pass, maps, packed);
  }

  Products no_products() const {
    return {.steps = pass.starts + pass.in.batch, .most_steps = pass.in.batch * pass.in.steps};
  }

  Pass pass;
  Maps<const float> maps;
  int splits;
  float* packed = nullptr;   // each map as [inputs,outputs]
  float* partial = nullptr;  // [splits] each map's gradient as [outputs,inputs]
  int64_t bytes = 0;
};

int64_t grud_saved_width(int64_t variables, int64_t size) {
  return divide_up(6 * size + 5 * variables + 1, 8) * 8;
}

int64_t grud_workspace_bytes(const grud::Inputs& in, bool backward) {
  return Plan(in, backward, nullptr).bytes;
}

template <class Time>
void grud_forward(const grud::Inputs& in, const grud::Clock<Time>& clock, const grud::Forward& out,
                  void* workspace, Queue queue) {
  const Plan plan(in, false, workspace);
  plan.prepare(queue);
  observe(plan.pass, clock, out, queue);

  Products projections = plan.no_products();
  const int width = plan.pass.at.saved_width;
  const auto project = [&](const Map& map) {
    projections.add({{out.saved + map.first_input, width},
                     {plan.packed + map.offset, map.outputs},
                     {out.saved + map.first_output, width},
                     map.inputs,
                     map.outputs});
  };
  project(plan.maps.each[plan.maps.kInput]);
  if (in.parameters.decay_h_weight) project(plan.maps.each[plan.maps.kDecay]);
  map_steps(projections, queue);

  if (in.size <= kMostNarrowUnits) return recur_narrow(plan.pass, out, queue);
  recur_wide(plan.pass, out, queue);
}

template void grud_forward(const grud::Inputs&, const grud::Clock<double>&, const grud::Forward&,
                           void*, Queue);
template void grud_forward(const grud::Inputs&, const grud::Clock<int64_t>&, const grud::Forward&,
                           void*, Queue);

void grud_backward(const grud::Inputs& in, const grud::Backward& io, void* workspace, Queue queue) {
  const Plan plan(in, true, workspace);
  const Pass& pass = plan.pass;
  const Layout& at = pass.at;
  plan.prepare(queue);
  in.size <= kMostNarrowUnits ? recur_narrow(pass, io, queue) : recur_wide(pass, io, queue);

  if (io.grad_x || io.grad_last || in.parameters.decay_x_weight) {
    Products to_filled = plan.no_products();
    to_filled.add({{pass.deltas, at.deltas_width},
                   {in.parameters.weight_ih, pass.variables},
                   {pass.deltas + at.decay_x_weight, at.deltas_width},
                   3 * pass.size,
                   pass.variables});
    map_steps(to_filled, queue);
    observe(pass, io, queue);
  }

  const Maps<float> gradients(io.gradients, at, pass.variables, pass.size);
  Products sums = plan.no_products();
  for (int i = 0; i < gradients.count; ++i) {
    const Map& map = gradients.each[i];
    sums.add({{pass.deltas + map.first_output, at.deltas_width},
              {io.saved + map.first_input, at.saved_width},
              {plan.partial + map.offset, map.inputs},
              map.outputs,
              map.inputs});
  }
  sum_steps(sums, plan.splits, gradients.floats, queue);
  launch(queue, grud_gather, plan.over_parts(gradients.part_count), gradients, plan.partial,
         plan.splits);
}

}  // namespace pytsm::cuda
