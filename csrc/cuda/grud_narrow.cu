// GRU-D's recurrence for up to 128 units. A block holds all recurrent weights in registers, walks
// one row to its own length with two barriers a step, and then takes the next row.
#include <algorithm>

#include "cuda/grud_cell.cuh"

namespace pytsm::cuda {

// kSize is H rounded up. A warp serves 16 units, and its two halves repeat each other's units.
template <int kSize>
struct Narrow {
  static constexpr int kThreads = 2 * kSize;
  static constexpr int kBlocks = kSize == 128 ? 1 : kSize == 64 ? 3 : 8;  // a multiprocessor's

  struct Memory {
    alignas(16) float vectors[3][kSize];  // what each gate's weights multiply
    unsigned row;
  };

  // For each gate, a quarter of the inputs of this thread's unit and of lane ^ 8's. Two units halve
  // the reads of shared memory; eight neighbouring lanes read the same address, which is one
  // access.
  float weights[3][2][kSize / 4];
  int place;    // in a vector
  int unit;     // past H, the last unit again: its weights are zero
  bool writes;  // to global memory

  // `by_input` is [3,H,H], with the units along the last axis.
  __device__ __forceinline__ Narrow(const float* by_input, int size)
      : place(threadIdx.x / kWarp * 16 + threadIdx.x % 16),
        unit(min(place, size - 1)),
        writes(place < size && threadIdx.x % kWarp < 16) {
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
#pragma unroll
      for (int other = 0; other < 2; ++other) {
#pragma unroll
        for (int i = 0; i < kSize / 4; ++i) {
          const int input = (i / 4 * 4 + quarter()) * 4 + i % 4, output = place ^ (other * 8);
          const bool inside = input < size && output < size;
          weights[gate][other][i] = inside ? by_input[(gate * size + input) * size + output] : 0;
        }
      }
    }
  }

  __device__ static int quarter() { return threadIdx.x % kWarp / 8; }

  __device__ void publish(int vector, float value) const {
    if (threadIdx.x % kWarp < 16) shared<Memory>()->vectors[vector][place] = value;
  }

  // This thread's share of a gate's product, for its own unit and for the other.
  struct Shares {
    float own, other;

    __device__ float sum() const {
      const float half = own + __shfl_xor_sync(kAllLanes, other, 8);
      return half + __shfl_xor_sync(kAllLanes, half, 16);
    }
  };

  __device__ __forceinline__ Shares multiply(int gate, int vector) const {
    const float4* inputs = reinterpret_cast<const float4*>(shared<Memory>()->vectors[vector]);
    float sums[2][2] = {};
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) {
      const float4 v = inputs[i * 4 + quarter()];
#pragma unroll
      for (int other = 0; other < 2; ++other) {
        const float* w = weights[gate][other] + 4 * i;
        sums[other][0] = fmaf(w[2], v.z, fmaf(w[0], v.x, sums[other][0]));
        sums[other][1] = fmaf(w[3], v.w, fmaf(w[1], v.y, sums[other][1]));
      }
    }
    return {sums[0][0] + sums[0][1], sums[1][0] + sums[1][1]};
  }

  // Which block takes which row has no effect on the result.
  __device__ static unsigned next_row(const Pass& p) {
    if (threadIdx.x == 0) shared<Memory>()->row = gridDim.x + atomicAdd(p.rows_taken, 1);
    __syncthreads();
    const unsigned row = shared<Memory>()->row;
    __syncthreads();
    return row;
  }

  static Shape shape(const Pass& p, Queue queue) {
    const int64_t resident = kBlocks * attribute(queue, cudaDevAttrMultiProcessorCount);
    return {std::min(p.in.batch, resident), kThreads, sizeof(Memory)};
  }
};

template <int kSize>
__global__ void __launch_bounds__(Narrow<kSize>::kThreads, Narrow<kSize>::kBlocks)
    grud_narrow(Pass p, grud::Forward out) {
  const Narrow<kSize> block(p.transposed, p.size);
  const bool decays = p.in.parameters.decay_h_weight;
  for (unsigned row = blockIdx.x; row < p.in.batch; row = block.next_row(p)) {
    const float keep = p.keep_hidden(row, block.unit);
    float hidden = p.first_hidden(row, block.unit) + p.poison[row];
    Unit<float> saved{out.saved + p.starts[row] * p.at.saved_width + block.unit, p.size};
    float* output = out.output + row * p.in.steps * p.size + block.unit;

    // A step's inputs are asked for one step early, to hide the wait for them.
    float4 next;
    const auto fetch = [&](Unit<float> from) {
      next = {from.reset(), from.update(), from.candidate(), decays ? from.decay() : 0};
    };
    int left = p.length(row);
    if (left > 0) fetch(saved);
#pragma unroll 1
    for (; left > 0; --left, saved.first += p.at.saved_width, output += p.size) {
      const float4 inputs = next;
      const float decayed = decay(inputs.w) * hidden, fed = decayed * keep;
      block.publish(0, fed);
      __syncthreads();
      if (left > 1) fetch({saved.first + p.at.saved_width, p.size});
      const auto to_reset = block.multiply(0, 0), to_update = block.multiply(1, 0);
      const float r = sigmoid(inputs.x + to_reset.sum()), z = sigmoid(inputs.y + to_update.sum());
      block.publish(1, r * fed);
      __syncthreads();
      const float n = fast_tanh(inputs.z + block.multiply(2, 1).sum());
      hidden = decayed + z * (n - decayed);
      if (!block.writes) continue;
      saved.reset() = r, saved.update() = z, saved.candidate() = n;
      saved.fed() = fed, saved.reset_fed() = r * fed;
      if (out.output) *output = hidden;
    }
    if (block.writes) out.new_hidden[int64_t(row) * p.size + block.unit] = hidden;
    pad_output(p, out.output, row);
  }
}

template <int kSize>
__global__ void __launch_bounds__(Narrow<kSize>::kThreads, Narrow<kSize>::kBlocks)
    grud_narrow_backward(Pass p, grud::Backward io) {
  const Narrow<kSize> block(p.in.parameters.weight_hh, p.size);
  for (unsigned row = blockIdx.x; row < p.in.batch; row = block.next_row(p)) {
    const int64_t in_state = int64_t(row) * p.size + block.unit;
    const float keep = p.keep_hidden(row, block.unit), first = p.first_hidden(row, block.unit);
    float carry = io.grad_new_hidden ? io.grad_new_hidden[in_state] : 0;
    int t = p.length(row) - 1;
    const int64_t end = p.starts[row + 1];
    Unit<const float> saved{io.saved + end * p.at.saved_width + block.unit, p.size};
    Unit<float> deltas{p.deltas + end * p.at.deltas_width + block.unit, p.size};
    int64_t in_output = (row * p.in.steps + t + 1) * p.size + block.unit;

    SavedUnit next;
    float next_upstream;
    const auto fetch = [&](int step) {
      saved.first -= p.at.saved_width, in_output -= p.size;
      next = SavedUnit::load(p, saved, step > 0 ? io.output[in_output - p.size] : first);
      next_upstream = io.grad_output ? io.grad_output[in_output] : 0;
    };
    if (t >= 0) fetch(t);
#pragma unroll 1
    for (; t >= 0; --t) {
      deltas.first -= p.at.deltas_width;
      const Derivatives d(next, keep);
      const float g = carry + next_upstream;
      const float of_update = d.of_update(g), of_candidate = d.of_candidate(g);
      block.publish(1, of_update);
      block.publish(2, of_candidate);
      __syncthreads();
      if (t > 0) fetch(t - 1);
      if (block.writes) deltas.update() = of_update, deltas.candidate() = of_candidate;
      const auto from_candidate = block.multiply(2, 2), from_update = block.multiply(1, 1);
      const float of_reset_fed = from_candidate.sum(), of_reset = d.of_reset(of_reset_fed);
      block.publish(0, of_reset);
      __syncthreads();
      auto to_fed = block.multiply(0, 0);
      to_fed.own += from_update.own, to_fed.other += from_update.other;
      const float of_decayed = d.of_decayed_in_part(g, of_reset_fed) + keep * to_fed.sum();
      carry = d.of_previous(of_decayed);
      if (block.writes) deltas.reset() = of_reset, deltas.decay() = d.of_decay(of_decayed);
    }
    if (block.writes && io.grad_hidden) io.grad_hidden[in_state] = carry;
  }
}

// Calls `use` with the least kSize that has room for H.
template <class Use>
static void with_size(const Pass& p, Use use) {
  if (p.size <= 32) return use(std::integral_constant<int, 32>());
  if (p.size <= 64) return use(std::integral_constant<int, 64>());
  use(std::integral_constant<int, kMostNarrowUnits>());
}

void recur_narrow(const Pass& p, const grud::Forward& out, Queue queue) {
  with_size(p, [&](auto size) {
    launch(queue, grud_narrow<size.value>, Narrow<size.value>::shape(p, queue), p, out);
  });
}

void recur_narrow(const Pass& p, const grud::Backward& io, Queue queue) {
  with_size(p, [&](auto size) {
    launch(queue, grud_narrow_backward<size.value>, Narrow<size.value>::shape(p, queue), p, io);
  });
}

}  // namespace pytsm::cuda
