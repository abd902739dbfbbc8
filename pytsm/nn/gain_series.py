"""GAIN's generator for series: GRU-D in both directions, and each variable's neighbours in time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pytsm.nn.gain_generators import Generator, Guess, Trunk, compress, observed
from pytsm.nn.grud import GRUD

REACH = 48  # steps on each side that a variable's local mean covers
_FEATURES = 7  # for each variable


def _before(x: Tensor, mask: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """Each variable's last value strictly before each step, and 1 / its age; zeros without one."""
    counts = torch.arange(1, x.shape[1] + 1, device=x.device)[:, None]
    latest = F.pad((mask.long() * counts).cummax(1).values, (0, 0, 1, -1))  # counts from 1
    value = F.pad(x, (0, 0, 1, 0)).gather(1, latest)
    then = F.pad(times, (1, 0), value=-torch.inf)[..., None].expand(-1, -1, x.shape[2])
    age = (times[..., None] - then.gather(1, latest)).to(x.dtype)
    return value, 1 / (age + 1e-3)


def _local_sum(x: Tensor) -> Tensor:
    totals = F.pad(x, (0, 0, REACH + 1, REACH)).cumsum(1)
    return totals[:, 2 * REACH + 1 :] - totals[:, : -2 * REACH - 1]


class SeriesGenerator(Generator):
    """Corrects linear interpolation from all variables' past and future.

    Values should have a spread of about 1, and a usual step should take about 1 unit of time.
    Each direction of GRU-D is a quarter of ``hidden_size`` wide.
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
        runs = (steps + torch.rand_like(x[:, :1])).frac() - 2 * rate * torch.rand_like(x[:, :1])
        runs = runs - (torch.rand_like(x[:, :1]) < rate / 4).to(x.dtype)  # the whole variable
        kind = torch.rand_like(x[:, :1, :1])
        structured = torch.where(kind < 0.1, torch.rand_like(x[..., :1]) - rate, runs)
        return torch.where(kind < 0.25, structured, torch.rand_like(x) - rate)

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
        past, near_past = _before(values, mask, clock)
        future, near_future = (
            part.flip(1) for part in _before(values.flip(1), mask.flip(1), -clock.flip(1))
        )
        near_past, near_future = near_past.abs(), near_future.abs()  # the padding's clock is 0
        line = (past * near_past + future * near_future) / (near_past + near_future + 1e-12)
        mean = (_local_sum(values) - values) / (_local_sum(mask) - mask).clamp(min=1)
        fresh_past, fresh_future = (near / (near + 0.25) for near in (near_past, near_future))
        slope = (future - past) * (fresh_past * fresh_future).sign()

        surprise = 2 * (values - line) * mask
        soft = [compress(part) for part in (line, mean - line, slope, surprise)]
        parts = [self.grud(compress(values), times, lengths, mask=mask)[0].to(x.dtype)]
        parts += [*soft, mask, fresh_past, fresh_future]
        if static is not None:
            parts.append(static[:, None].expand(-1, x.shape[1], -1))
        output = self.trunk(torch.cat(parts, -1)).to(x.dtype)
        shift, to_line, to_mean, to_slope, log_error = output.chunk(5, -1)
        value = shift + (1 + to_line) * line + to_mean * (mean - line) + to_slope * slope
        # A random walk's error grows with the root of the time to the nearest values.
        return Guess(
            value, log_error - 0.5 * (near_past + near_future + 0.02).clamp(max=8).log() - 0.7
        )
