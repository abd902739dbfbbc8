"""GRU-D in plain torch: the kernels' specification, their test oracle, and the fallback.

With ``m`` the mask of observed values and ``s`` the times::

    delta = (s_t - s_{t-1}) + (1 - m_{t-1}) * delta_{t-1}
    gx    = exp(-relu(decay_x_weight * delta + decay_x_bias))
    gh    = exp(-relu(decay_h_weight @ delta + decay_h_bias))
    u     = m * x + (1 - m) * (gx * last + (1 - gx) * mean)
    hd    = gh * h_{t-1}
    r, z  = sigmoid(W u + V m + U hd + b)
    n     = tanh(W u + V m + U (r * hd) + b)
    h_t   = (1 - z) * hd + z * n
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from pytsm.ops.scan import Tensors, scan

# An int64 clock's "no step yet", as in NumPy's NaT. A float64 clock uses NaN.
NO_TIME = torch.iinfo(torch.int64).min


class Inputs(NamedTuple):
    """Everything one direction of one layer reads. Floats share one dtype, except the clock."""

    x: Tensor  # [B,T,D]; NaN is missing
    times: Tensor | None  # [B,T] float64 or int64; None: steps are 1 apart
    lengths: Tensor | None  # [B] int64; None: T
    keep: Tensor | None  # [B,F+H] dropout factors on [u; m; delta], as far as used, then on hd
    hidden: Tensor | None  # [B,H]; None: zero
    last: Tensor | None  # [B,D] last observed values; None: mean
    gap: Tensor | None  # [B,D] time from each last observation to `time`; None: zero
    time: Tensor | None  # [B] time of the previous step, in the dtype of `times` or float64
    weight_ih: Tensor  # [3H,D] W; gates are stacked r, z, n
    weight_hh: Tensor  # [3H,H] U
    bias: Tensor  # [3H]
    mean: Tensor | None  # [D]; None: zero
    weight_mh: Tensor | None  # [3H,D] V; None: the gates do not see m
    weight_dh: Tensor | None  # [3H,D] the gates' weights on delta; None: they do not see it
    decay_x_weight: Tensor | None  # [D]; None: gx is 1 with `forward_fill`, else 0
    decay_x_bias: Tensor | None  # [D]
    decay_h_weight: Tensor | None  # [H,D]; None: gh is 1
    decay_h_bias: Tensor | None  # [H]


class Outputs(NamedTuple):
    """The output, and the state after each row's last real step."""

    output: Tensor  # [B,T,H], zero past a length
    hidden: Tensor
    last: Tensor
    gap: Tensor
    time: Tensor


def real_steps(inputs: Inputs) -> Tensor:
    """[B,T], true before each row's length."""
    batch, steps, _ = inputs.x.shape
    if inputs.lengths is None:
        return inputs.x.new_ones((batch, steps), dtype=torch.bool)
    return torch.arange(steps, device=inputs.x.device) < inputs.lengths[:, None]


def elapsed(inputs: Inputs, real: Tensor) -> tuple[Tensor, Tensor]:
    """The time [B,T] since the step before, zero on padding, and each row's final time [B]."""
    x, times, time = inputs.x, inputs.times, inputs.time
    if time is None:
        time = x.new_full(x.shape[:1], torch.nan, dtype=torch.float64)
        if times is not None and not times.is_floating_point():
            time = times.new_full(x.shape[:1], NO_TIME)
    time, step = time[:, None], torch.arange(x.shape[1], device=x.device)
    fresh = time.isnan() if time.is_floating_point() else time == NO_TIME
    if times is None:
        times = torch.where(fresh, 0, time + 1) + step
    clock = torch.cat([time, times], dim=1)
    before = torch.where(fresh & (step == 0), times, clock.index_select(1, step))
    passed = torch.where(real, times - before, 0).to(x.dtype)
    return passed, clock.gather(1, real.sum(1, keepdim=True))[:, 0]


def faults(inputs: Inputs, real: Tensor, passed: Tensor) -> dict[str, Tensor]:
    """Where each kind of bad value is, [B,...], by the message that describes it."""
    found = {
        "x is infinite at {}; use NaN for a missing value": inputs.x.isinf() & real[..., None],
        "times is not finite at {}": ~passed.isfinite(),
        "times runs backwards at {}; sort each row by time, after any time in the state": passed
        < 0,
    }
    if inputs.lengths is None:
        return found
    outside = (inputs.lengths < 0) | (inputs.lengths > inputs.x.shape[1])
    return {"lengths is not between 0 and the number of steps at {}": outside[:, None], **found}


def check_values(inputs: Inputs) -> None:
    """Raises ValueError for the first bad value. Reads the tensors, so it is for the CPU."""
    real = real_steps(inputs)
    for message, where in faults(inputs, real, elapsed(inputs, real)[0]).items():
        if where.any():
            place = where.nonzero()[0].tolist()
            axes = ("row",) if message.startswith("lengths") else ("row", "step", "variable")
            raise ValueError(
                message.format(", ".join(f"{a} {i}" for a, i in zip(axes, place, strict=False)))
            )


def reference(inputs: Inputs, forward_fill: bool) -> Outputs:
    """Runs the cell. A row with a bad value gives NaN."""
    x = inputs.x
    batch, _, variables = x.shape
    size = inputs.weight_hh.shape[1]
    mean = x.new_zeros(variables) if inputs.mean is None else inputs.mean
    hidden = x.new_zeros(batch, size) if inputs.hidden is None else inputs.hidden
    last = mean.expand(batch, -1) if inputs.last is None else inputs.last
    gap = x.new_zeros(batch, variables) if inputs.gap is None else inputs.gap
    real = real_steps(inputs)
    passed, time = elapsed(inputs, real)
    if x.shape[1] == 0:
        return Outputs(x.new_zeros(batch, 0, size), hidden, last, gap, time)

    observed = ~x.isnan() & real[..., None]
    (last, gap), (latest, delta) = scan(_observe, (last, gap), (x, observed, passed))
    if inputs.decay_x_weight is not None and inputs.decay_x_bias is not None:
        gx = torch.exp(-torch.relu(inputs.decay_x_weight * delta + inputs.decay_x_bias))
        filled = torch.where(observed, latest, mean + gx * (latest - mean))
    else:
        filled = latest if forward_fill else torch.where(observed, latest, mean)
    gh = x.new_ones(batch, x.shape[1], 1)
    if inputs.decay_h_weight is not None:
        gh = torch.exp(-torch.relu(linear(delta, inputs.decay_h_weight, inputs.decay_h_bias)))
    hidden, output = _recur(inputs, hidden, _project(inputs, filled, observed, delta), gh, real)

    bad = torch.stack([where.flatten(1).any(1) for where in faults(inputs, real, passed).values()])
    poison = torch.where(bad.any(0), torch.nan, 0).to(x.dtype)[:, None]
    padded = torch.where(real[..., None], output, 0)
    return Outputs(padded + poison[:, None], hidden + poison, last, gap, time)


def _observe(state: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
    """One step of each variable's last value and of the time since it was observed."""
    (last, gap), (value, observed, passed) = state, now
    last, delta = torch.where(observed, value, last), gap + passed[:, None]
    return (last, torch.where(observed, 0, delta)), (last, delta)


def _project(inputs: Inputs, filled: Tensor, observed: Tensor, delta: Tensor) -> Tensor:
    """What the variables and the bias add to the gates, [B,T,3H]."""
    paths = [(filled, inputs.weight_ih)]
    if inputs.weight_mh is not None:
        paths.append((observed.to(filled.dtype), inputs.weight_mh))
    if inputs.weight_dh is not None:
        paths.append((delta, inputs.weight_dh))
    features = torch.cat([feature for feature, _ in paths], 2)
    if inputs.keep is not None:
        features = features * inputs.keep[:, None, : features.shape[2]]
    return linear(features, torch.cat([weight for _, weight in paths], 1), inputs.bias)


def _recur(
    inputs: Inputs, hidden: Tensor, projected: Tensor, gh: Tensor, real: Tensor
) -> tuple[Tensor, Tensor]:
    """The state after each row's last real step, and the states [B,T,H] of all steps."""
    size = inputs.weight_hh.shape[1]
    # Copies, because an exported loop cannot read two views of one tensor.
    weight_rz, weight_n = (part.clone() for part in inputs.weight_hh.split([2 * size, size]))
    keep = None if inputs.keep is None else inputs.keep[:, -size:]
    has_padding = inputs.lengths is not None

    def step(state: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        (previous,), (gates, decay, is_real) = state, now
        gates_rz, gates_n = gates.split([2 * size, size], 1)
        decayed = decay * previous
        fed = decayed if keep is None else decayed * keep
        reset, update = torch.sigmoid(gates_rz + linear(fed, weight_rz)).chunk(2, 1)
        new = torch.tanh(gates_n + linear(reset * fed, weight_n))
        output = decayed + update * (new - decayed)
        kept = torch.where(is_real[:, None], output, previous) if has_padding else output
        return (kept,), (output,)

    (hidden,), (output,) = scan(step, (hidden,), (projected, gh, real))
    return hidden, output
