// GRU-D's recurrence for any number of units. The blocks along x share out the units and keep their
// weights in shared memory, or read them through L2 if all multiprocessors together have too
// little; those along y share out the rows. All take each step together, with two grid barriers.
#include <cooperative_groups.h>

#include <algorithm>

#include "cuda/grud_cell.cuh"

namespace pytsm::cuda {

constexpr int kWideThreads = 256;
constexpr int kTaskRows = 8, kTaskUnits = 4;  // a warp's task; each lane ends with one result

struct Split {
  int units;     // a block's
  bool on_chip;  // whether their weights fit into its shared memory
};

// One lane's row and unit in a task, at one step.
struct Task {
  int64_t row, step;  // step: in `saved`. An idle lane borrows a busy one's.
  int64_t in_state;   // in [B,H]
  int unit, length;
  bool busy;
  int first_unit;  // the task's, within the block's
};

// Halves the sums that a lane holds, by trading with a lane that keeps the other half.
template <int kHalf>
__device__ __forceinline__ float transpose_sum(float (&sums)[kWarp]) {
  const bool upper = threadIdx.x & kHalf;
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    const float given = upper ? sums[i] : sums[i + kHalf], kept = upper ? sums[i + kHalf] : sums[i];
    sums[i] = kept + __shfl_xor_sync(kAllLanes, given, kHalf);
  }
  if constexpr (kHalf > 1) return transpose_sum<kHalf / 2>(sums);
  return sums[0];
}

class Wide {
 public:
  // `by_unit` is [3,H,H], with the inputs along the last axis.
  __device__ Wide(const Pass& p, const float* by_unit, Split split)
      : p_(p),
        first_unit_(blockIdx.x * split.units),
        units_(min(split.units, p.size - first_unit_)),
        weights_(by_unit + int64_t(first_unit_) * p.size),
        gate_stride_(int64_t(p.size) * p.size) {
    if (!split.on_chip) return;
    const int count = units_ * p.size;
    for (int gate = 0; gate < 3; ++gate) {
      for (int i = threadIdx.x; i < count; i += kWideThreads) {
        shared<float>()[gate * count + i] = weights_[gate * gate_stride_ + i];
      }
    }
    weights_ = shared<float>(), gate_stride_ = count;
    __syncthreads();
  }

  // Calls `work(task)` with whole warps, for the tasks that have a row longer than t; t = -1 takes
  // all. A lane gets the same rows and units every time.
  template <class Work>
  __device__ __forceinline__ void for_each_task(int t, Work work) const {
    const int lane = threadIdx.x % kWarp, across = divide_up(units_, kTaskUnits);
#pragma unroll 1
    for (unsigned index = threadIdx.x / kWarp;; index += kWideThreads / kWarp) {
      const int64_t first_row = (int64_t(index / across) * gridDim.y + blockIdx.y) * kTaskRows;
      if (first_row >= p_.in.batch) return;
      const int64_t row = first_row + lane / kTaskUnits;
      const int first_unit = index % across * kTaskUnits, unit = first_unit + lane % kTaskUnits;
      Task task{.row = min(row, p_.in.batch - 1), .first_unit = first_unit};
      task.unit = first_unit_ + min(unit, units_ - 1);
      task.in_state = task.row * p_.size + task.unit;
      task.length = p_.length(task.row);
      task.busy = row == task.row && unit < units_ && t < task.length;
      const unsigned busy = __ballot_sync(kAllLanes, task.busy);
      if (!busy) continue;
      task.step =
          __shfl_sync(kAllLanes, p_.starts[task.row] + t, task.busy ? lane : __ffs(busy) - 1);
      work(task);
    }
  }

  // The product of a gate's weights for the lane's unit with the H values from `column` on in the
  // lane's step. The lanes share out the inputs.
  __device__ __forceinline__ float multiply(const Task& task, int gate, const float* steps,
                                            int width, int column) const {
    const int lane = threadIdx.x % kWarp;
    const float *vectors[kTaskRows], *weights[kTaskUnits];
#pragma unroll
    for (int r = 0; r < kTaskRows; ++r) {
      vectors[r] = steps + __shfl_sync(kAllLanes, task.step, r * kTaskUnits) * width + column;
    }
#pragma unroll
    for (int u = 0; u < kTaskUnits; ++u) {
      const int64_t unit = min(task.first_unit + u, units_ - 1);
      weights[u] = weights_ + gate * gate_stride_ + unit * p_.size;
    }
    float sums[kWarp] = {};
#pragma unroll 4
    for (int k = lane; k < p_.size; k += kWarp) {
#pragma unroll
      for (int i = 0; i < kWarp; ++i)
        sums[i] += vectors[i / kTaskUnits][k] * weights[i % kTaskUnits][k];
    }
    return transpose_sum<kWarp / 2>(sums);
  }

 private:
  const Pass& p_;
  const int first_unit_, units_;
  const float* weights_;
  int64_t gate_stride_;
};

__global__ void __launch_bounds__(kWideThreads, 1)
    grud_wide(const __grid_constant__ Pass p, grud::Forward out, Split split) {
  const Wide block(p, p.in.parameters.weight_hh, split);
  const int width = p.at.saved_width;
  const auto saved_at = [&](const Task& task, int later = 0) {
    return Unit<float>{out.saved + (task.step + later) * width + task.unit, p.size};
  };
  // Between steps, `new_hidden` holds the state already decayed for the next one.
  const auto pass_on = [&](const Task& task, int t, float hidden) {
    if (t + 1 < task.length) {
      const Unit<float> next = saved_at(task, 1);
      if (p.in.parameters.decay_h_weight) hidden *= decay(next.decay());
      next.fed() = hidden * p.keep_hidden(task.row, task.unit);
    }
    out.new_hidden[task.in_state] = hidden;
  };

  block.for_each_task(-1, [&](const Task& task) {
    if (task.busy) pass_on(task, -1, p.first_hidden(task.row, task.unit) + p.poison[task.row]);
  });
  for (int t = 0, longest = *p.longest; t < longest; ++t) {
    cooperative_groups::this_grid().sync();
    block.for_each_task(t, [&](const Task& task) {
      const Unit<float> saved = saved_at(task);
      float3 given{};
      if (task.busy) given = {saved.reset(), saved.update(), saved.fed()};
      const float r = sigmoid(given.x + block.multiply(task, 0, out.saved, width, p.at.fed));
      const float z = sigmoid(given.y + block.multiply(task, 1, out.saved, width, p.at.fed));
      if (task.busy) saved.reset() = r, saved.update() = z, saved.reset_fed() = r * given.z;
    });
    cooperative_groups::this_grid().sync();
    block.for_each_task(t, [&](const Task& task) {
      const Unit<float> saved = saved_at(task);
      float3 given{};
      if (task.busy) given = {saved.candidate(), saved.update(), out.new_hidden[task.in_state]};
      const float n =
          fast_tanh(given.x + block.multiply(task, 2, out.saved, width, p.at.reset_fed));
      if (!task.busy) return;
      const float hidden = given.z + given.y * (n - given.z);
      pass_on(task, t, hidden);
      saved.candidate() = n;
      if (out.output) out.output[(task.row * p.in.steps + t) * p.size + task.unit] = hidden;
    });
  }
  for (int64_t row = blockIdx.y * gridDim.x + blockIdx.x; row < p.in.batch;
       row += gridDim.x * gridDim.y) {
    pad_output(p, out.output, row);
  }
}

__global__ void __launch_bounds__(kWideThreads, 1)
    grud_wide_backward(const __grid_constant__ Pass p, grud::Backward io, Split split) {
  const Wide block(p, p.transposed, split);
  const int width = p.at.deltas_width;
  const auto in_output = [&](const Task& task, int t) {
    return (task.row * p.in.steps + t) * p.size + task.unit;
  };
  const auto deltas_at = [&](const Task& task, int t) {
    return Unit<float>{p.deltas + (p.starts[task.row] + t) * width + task.unit, p.size};
  };
  const auto saved_at = [&](const Task& task, int t) {
    const float* saved = io.saved + (p.starts[task.row] + t) * p.at.saved_width + task.unit;
    const float previous =
        t > 0 ? io.output[in_output(task, t - 1)] : p.first_hidden(task.row, task.unit);
    return SavedUnit::load(p, {saved, p.size}, previous);
  };
  // Takes the gradient that later steps give to the state after step t as far as the products.
  const auto pass_back = [&](const Task& task, int t, float g) {
    if (t < 0) {
      if (io.grad_hidden) io.grad_hidden[task.in_state] = g;
      return;
    }
    if (io.grad_output) g += io.grad_output[in_output(task, t)];
    const Derivatives d(saved_at(task, t), p.keep_hidden(task.row, task.unit));
    const Unit<float> deltas = deltas_at(task, t);
    deltas.update() = d.of_update(g), deltas.candidate() = d.of_candidate(g);
    p.carry[task.in_state] = g;
  };

  block.for_each_task(-1, [&](const Task& task) {
    if (!task.busy) return;
    pass_back(task, task.length - 1, io.grad_new_hidden ? io.grad_new_hidden[task.in_state] : 0);
  });
  for (int t = *p.longest - 1; t >= 0; --t) {
    cooperative_groups::this_grid().sync();
    block.for_each_task(t, [&](const Task& task) {
      const SavedUnit saved = task.busy ? saved_at(task, t) : SavedUnit{};
      const float keep = p.keep_hidden(task.row, task.unit);
      const float of_reset_fed = block.multiply(task, 2, p.deltas, width, 2 * p.size);
      const float from_update = block.multiply(task, 1, p.deltas, width, p.size);
      if (!task.busy) return;
      const Derivatives d(saved, keep);
      float& carry = p.carry[task.in_state];
      carry = d.of_decayed_in_part(carry, of_reset_fed) + keep * from_update;
      deltas_at(task, t).reset() = d.of_reset(of_reset_fed);
    });
    cooperative_groups::this_grid().sync();
    block.for_each_task(t, [&](const Task& task) {
      const SavedUnit saved = task.busy ? saved_at(task, t) : SavedUnit{};
      const float from_reset = block.multiply(task, 0, p.deltas, width, 0);
      if (!task.busy) return;
      const float keep = p.keep_hidden(task.row, task.unit);
      const Derivatives d(saved, keep);
      const float of_decayed = p.carry[task.in_state] + keep * from_reset;
      pass_back(task, t - 1, d.of_previous(of_decayed));
      deltas_at(task, t).decay() = d.of_decay(of_decayed);
    });
  }
}

// Splits the rows as far as the weights then still fit, since blocks with the same rows all read
// those rows' states. One block a multiprocessor always fits at once.
template <class Buffers>
static void launch_wide(void (*kernel)(Pass, Buffers, Split), const Pass& p, const Buffers& buffers,
                        Queue queue) {
  if (p.in.batch == 0) return;
  const int blocks = attribute(queue, cudaDevAttrMultiProcessorCount);
  const int64_t unit_bytes = 3 * sizeof(float) * p.size;
  const int room = attribute(queue, cudaDevAttrMaxSharedMemoryPerBlockOptin) / unit_bytes;
  const int least_across =
      room < kTaskUnits ? blocks : divide_up(p.size, room / kTaskUnits * kTaskUnits);
  const int down = std::clamp<int64_t>(blocks / least_across, 1, divide_up(p.in.batch, kTaskRows));
  const int units = divide_up(p.size, blocks / down * kTaskUnits) * kTaskUnits;
  const Split split{units, units <= room};
  const size_t bytes = split.on_chip ? units * unit_bytes : 0;
  launch(queue, kernel, {divide_up(p.size, units), kWideThreads, bytes, down, true}, p, buffers,
         split);
}

void recur_wide(const Pass& p, const grud::Forward& out, Queue queue) {
  launch_wide(grud_wide, p, out, queue);
}

void recur_wide(const Pass& p, const grud::Backward& io, Queue queue) {
  launch_wide(grud_wide_backward, p, io, queue);
}

}  // namespace pytsm::cuda
