"""GAIN's generator for series: GRU-D in both directions, and each variable's neighbours in time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pytsm.nn.gain_generators import Generator, Guess, Trunk, compress, observed
from pytsm.nn.grud import GRUD
from pytsm.ops.filling import latest_steps

REACH = 48  # steps on each side that a variable's local mean covers
_FEATURES = 7  # for each variable


def _nearest(x: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """Each variable's nearest values strictly before and after each step, and 1 / their distance.

    ``x`` is [B,T,D] with NaN, and both results are [2,B,T,D]. They are 0 where there is no value.
    """
    x, times = torch.cat([x, x.flip(1)]), torch.cat([times, times.flip(1)])
    # One step later, with an infinitely old step in front for the variables that have no value yet.
    earlier, then = F.pad(x, (0, 0, 1, -1)), F.pad(times, (1, -1), value=-torch.inf)
    latest = latest_steps(earlier == earlier)
    age = times[..., None] - then[..., None].expand_as(x).gather(1, latest)
    both = torch.stack([earlier.gather(1, latest), (age.to(x.dtype).abs() + 1e-3).reciprocal()])
    past, future = both.unflatten(1, (2, -1)).unbind(1)
    values, nearness = torch.stack([past, future.flip(2)], 1)
    return values, nearness


def _local_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of each variable's values within ``REACH`` steps, without the step's own."""
    both = torch.stack([values, mask])
    totals = F.pad(both, (0, 0, REACH + 1, REACH)).cumsum(2)
    total, count = totals[:, :, 2 * REACH + 1 :] - totals[:, :, : -2 * REACH - 1] - both
    return total / count.clamp(min=1)


class SeriesGenerator(Generator):
    """A generator for GAIN that corrects linear interpolation from all variables' past and future.

    Values should have a spread of about 1, and a usual step should take about 1 unit of time.

    Args:
        input_size: One for each numeric variable, and one for each class of the other variables.
        hidden_size: The width of the dense layers. Each direction of GRU-D has a quarter of it.
        static_size: The number of static features.
        dropout: The rate within the dense layers.

    Example:
        >>> gain = GAIN(3, generator=SeriesGenerator(3), hide_rate=0.2)
    """

    timed = True

    def __init__(
        self, input_size: int, hidden_size: int = 256, static_size: int = 0, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.input_size, self.static_size = input_size, static_size
        self.grud = GRUD(input_size, max(hidden_size // 4, 1), bidirectional=True)
        width = self.grud.output_size + _FEATURES * input_size + static_size
        self.trunk = Trunk(width, hidden_size, 5 * input_size, dropout)

    def hide(self, x: Tensor, rate: float) -> Tensor:
        """Scattered cells in most rows; whole steps, or long runs of a variable, in the others."""
        steps = torch.arange(x.shape[1], device=x.device)[:, None] / x.shape[1]
        start, length, whole = torch.rand(3, len(x), 1, x.shape[2], device=x.device, dtype=x.dtype)
        runs = (steps + start).frac().sub(length, alpha=2 * rate)
        runs = runs.masked_fill(whole < rate / 4, -1)
        scattered, kind = torch.rand_like(x) - rate, torch.rand_like(x[:, :1, :1])
        structured = torch.where(kind < 0.1, scattered[..., :1], runs)
        return torch.where(kind < 0.25, structured, scattered)

    def forward(
        self,
        x: Tensor,
        times: Tensor | None = None,
        lengths: Tensor | None = None,
        static: Tensor | None = None,
    ) -> Guess:
        """``x`` is [B,T,S] and ``static`` [B, static_size]; the others are as for GRUD."""
        if x.dim() != 3:
            raise ValueError(f"x must have shape [series, steps, variables], not {list(x.shape)}")
        if (0 if static is None else static.shape[-1]) != self.static_size:
            raise ValueError(f"static must have static_size={self.static_size} columns")
        steps = torch.arange(x.shape[1], device=x.device)
        times = (steps if times is None else times).expand(x.shape[:2])
        clock = (times - times[:, :1]).double()
        if lengths is not None:
            real = steps < lengths[:, None]
            x, clock = torch.where(real[..., None], x, torch.nan), torch.where(real, clock, 0)
        mask, values = observed(x), x.nan_to_num()
        neighbours, near = _nearest(x, clock)
        nearness = near.sum(0)
        line = (neighbours * near).sum(0) / (nearness + 1e-12)
        fresh = near / (near + 0.25)
        slope = (neighbours[1] - neighbours[0]) * (fresh[0] * fresh[1]).sign()
        to_mean, surprise = _local_mean(values, mask) - line, 2 * (values - line) * mask
        terms = torch.stack([line, to_mean, slope, surprise], -2)

        states = self.grud(compress(values), times, lengths, mask=mask)[0].to(x.dtype)
        parts = [states, compress(terms).flatten(-2), mask, *fresh]
        if static is not None:
            parts.append(static[:, None].expand(-1, x.shape[1], -1))
        output = self.trunk(torch.cat(parts, -1)).to(x.dtype).unflatten(-1, (5, -1))
        shift, weights, log_error = output.split([1, 3, 1], -2)
        value = line + shift.squeeze(-2) + (weights * terms[..., :3, :]).sum(-2)
        # A random walk's error grows with the root of the time to the nearest values.
        walk = 0.5 * (nearness + 0.02).clamp(max=8).log() + 0.7
        return Guess(value, log_error.squeeze(-2) - walk)
