// Gaps, last values and the input decay. A block takes 32 variables of one row, and each of its
// warps a run of the row's steps. An observation cuts off the past, so a warp first sums up its own
// run, then learns from the others' summaries where it starts, and walks the run again.
#include <algorithm>

#include "cuda/grud_cell.cuh"

namespace pytsm::cuda {

constexpr int kMostRuns = 16;
constexpr int kLeastRunSteps = 8;
constexpr int kLoadsAhead = 4;

// One thread's variable and steps.
struct Run {
  int64_t row, first_step, in_state;  // first_step: the row's in `saved`; in_state: in [B,D]
  int variable, begin, end;
  bool writes;  // lanes past D repeat the last variable
  float mean, weight, bias;

  __device__ explicit Run(const Pass& p) {
    const unsigned groups = divide_up(p.variables, kWarp);
    row = blockIdx.x / groups;
    variable = blockIdx.x % groups * kWarp + threadIdx.x % kWarp;
    writes = variable < p.variables;
    variable = min(variable, p.variables - 1);
    first_step = p.starts[row], in_state = row * p.variables + variable;
    const int length = p.length(row), steps = divide_up(length, blockDim.x / kWarp);
    begin = min(int(threadIdx.x / kWarp) * steps, length), end = min(begin + steps, length);
    const auto& given = p.in.parameters;
    mean = p.in.mean ? p.in.mean[variable] : 0;
    weight = given.decay_x_weight ? given.decay_x_weight[variable] : 0;
    bias = given.decay_x_weight ? given.decay_x_bias[variable] : 0;
  }

  __device__ int64_t in_x(const Pass& p, int t) const {
    return (row * p.in.steps + t) * p.variables + variable;
  }
  __device__ float decay_argument(float delta) const { return weight * delta + bias; }
  __device__ float decay_x(const Pass& p, float delta) const {
    return p.in.parameters.decay_x_weight ? decay(decay_argument(delta)) : p.in.forward_fill;
  }
};

// What a run passes on: `amount` replaces what came in if the run saw a value, else it adds to it.
struct Summary {
  float value;  // one that the run observed, or NaN
  float amount;

  __device__ float after(float before) const { return isnan(value) ? before + amount : amount; }
};

template <class Time>
__global__ void __launch_bounds__(kMostRuns* kWarp)
    grud_observe(Pass p, grud::Clock<Time> clock, grud::Forward out) {
  const Run run(p);
  const int d = p.variables;
  const auto& given = p.in.parameters;
  const int delta_path = given.weight_mh ? 2 * d : d;
  const float keep_value = p.keep(run.row, run.variable);
  const float keep_mask = given.weight_mh ? p.keep(run.row, d + run.variable) : 0;
  const float keep_delta = given.weight_dh ? p.keep(run.row, delta_path + run.variable) : 0;
  const Time* times = clock.times ? clock.times + run.row * p.in.steps : nullptr;
  Time start = clock.time ? clock.time[run.row] : grud::no_time<Time>();
  if (run.begin > 0) {
    start = times ? times[run.begin - 1] : (grud::is_fresh(start) ? -1 : start) + run.begin;
  }

  // `value` is the last observation and `amount` the gap. Returns the time at the end.
  const auto walk = [&](Summary& state, bool write) {
    Time time = start;
#pragma unroll 1
    for (int first = run.begin; first < run.end; first += kLoadsAhead) {
      float values[kLoadsAhead];
      Time moments[kLoadsAhead];
#pragma unroll
      for (int i = 0; i < kLoadsAhead; ++i) {
        const int t = min(first + i, run.end - 1);
        values[i] = p.in.x[run.in_x(p, t)];
        moments[i] = times ? times[t] : 0;
      }
#pragma unroll
      for (int i = 0; i < kLoadsAhead; ++i) {
        if (first + i >= run.end) break;
        const float passed =
            times ? grud::advance(time, &moments[i]) : grud::advance<Time>(time, nullptr);
        const float delta = state.amount + passed;
        const bool seen = !isnan(values[i]);
        state = seen ? Summary{values[i], 0} : Summary{state.value, delta};
        if (!write) continue;
        if (isinf(values[i]) || !(passed >= 0 && isfinite(passed))) p.poison[run.row] = NAN;
        float* saved = out.saved + (run.first_step + first + i) * p.at.saved_width + run.variable;
        const float filled = run.mean + run.decay_x(p, delta) * (state.value - run.mean);
        saved[p.at.features] = (seen ? state.value : filled) * keep_value;
        if (given.weight_mh) saved[p.at.features + d] = seen * keep_mask;
        if (given.weight_dh) saved[p.at.features + delta_path] = delta * keep_delta;
        if (run.variable == 0) saved[p.at.one] = 1;
        saved[p.at.delta] = delta;
        saved[p.at.last] = state.value;
      }
    }
    return time;
  };

  const bool is_last = threadIdx.x + kWarp >= blockDim.x;
  Summary state{NAN, 0};
  if (!is_last) walk(state, false);
  Summary* summaries = shared<Summary>();
  summaries[threadIdx.x] = state;
  __syncthreads();
  if (!run.writes) return;

  state = {p.in.last ? p.in.last[run.in_state] : run.mean, out.gap ? out.gap[run.in_state] : 0};
  for (int earlier = threadIdx.x % kWarp; earlier < threadIdx.x; earlier += kWarp) {
    const Summary other = summaries[earlier];
    state = {isnan(other.value) ? state.value : other.value, other.after(state.amount)};
  }
  const Time time = walk(state, true);
  if (!is_last) return;
  out.new_last[run.in_state] = state.value;
  out.new_gap[run.in_state] = state.amount;
  if (run.variable == 0) clock.new_time[run.row] = time;
}

__global__ void __launch_bounds__(kMostRuns* kWarp)
    grud_observe_backward(Pass p, grud::Backward io) {
  const Run run(p);
  const float keep = p.keep(run.row, run.variable);

  // Walks from the end. `amount` is the gradient of the last observation.
  const auto walk = [&](Summary& state, bool write) {
#pragma unroll 1
    for (int first = run.end - 1; first >= run.begin; first -= kLoadsAhead) {
      float values[kLoadsAhead], gradients[kLoadsAhead], gaps[kLoadsAhead], lasts[kLoadsAhead];
#pragma unroll
      for (int i = 0; i < kLoadsAhead; ++i) {
        const int t = max(first - i, run.begin);
        const float* saved = io.saved + (run.first_step + t) * p.at.saved_width + run.variable;
        values[i] = p.in.x[run.in_x(p, t)];
        gradients[i] =
            p.deltas[(run.first_step + t) * p.at.deltas_width + p.at.decay_x_weight + run.variable];
        gaps[i] = saved[p.at.delta], lasts[i] = saved[p.at.last];
      }
#pragma unroll
      for (int i = 0; i < kLoadsAhead; ++i) {
        const int t = first - i;
        if (t < run.begin) break;
        const bool seen = !isnan(values[i]);
        const float of_last = gradients[i] * keep * (seen ? 1 : run.decay_x(p, gaps[i]));
        const float total = state.amount + of_last;
        state = seen ? Summary{values[i], 0} : Summary{state.value, total};
        if (!write) continue;
        if (io.grad_x) io.grad_x[run.in_x(p, t)] = seen ? total : 0;
        const bool decays = !seen && run.decay_argument(gaps[i]) > 0;
        const float of_argument = decays ? -of_last * (lasts[i] - run.mean) : 0;
        float* deltas = p.deltas + (run.first_step + t) * p.at.deltas_width + run.variable;
        deltas[p.at.decay_x_weight] = of_argument * gaps[i];
        deltas[p.at.decay_x_bias] = of_argument;
      }
    }
  };

  const bool is_first = threadIdx.x < kWarp;
  Summary state{NAN, 0};
  if (!is_first && (io.grad_x || io.grad_last)) walk(state, false);
  Summary* summaries = shared<Summary>();
  summaries[threadIdx.x] = state;
  __syncthreads();
  if (!run.writes) return;

  state.amount = io.grad_new_last ? io.grad_new_last[run.in_state] : 0;
  for (int later = blockDim.x - kWarp + threadIdx.x % kWarp; later > threadIdx.x; later -= kWarp) {
    state.amount = summaries[later].after(state.amount);
  }
  walk(state, true);
  if (io.grad_last && is_first) io.grad_last[run.in_state] = state.amount;
  if (!io.grad_x) return;
  for (int t = p.length(run.row) + threadIdx.x / kWarp; t < p.in.steps; t += blockDim.x / kWarp) {
    io.grad_x[run.in_x(p, t)] = 0;
  }
}

static Shape over_runs(const Pass& p) {
  const int threads = kWarp * std::clamp<int64_t>(p.in.steps / kLeastRunSteps, 1, kMostRuns);
  return {p.in.batch * divide_up(p.variables, kWarp), threads, threads * sizeof(Summary)};
}

template <class Time>
void observe(const Pass& p, const grud::Clock<Time>& clock, const grud::Forward& out, Queue queue) {
  launch(queue, grud_observe<Time>, over_runs(p), p, clock, out);
}

template void observe(const Pass&, const grud::Clock<double>&, const grud::Forward&, Queue);
template void observe(const Pass&, const grud::Clock<int64_t>&, const grud::Forward&, Queue);

void observe(const Pass& p, const grud::Backward& io, Queue queue) {
  launch(queue, grud_observe_backward, over_runs(p), p, io);
}

}  // namespace pytsm::cuda
