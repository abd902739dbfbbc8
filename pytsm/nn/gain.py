"""GAIN (Yoon, Jordon and van der Schaar, 2018): a generator, a discriminator and a hint."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytsm.nn.gain_columns import Slots
from pytsm.nn.gain_generators import Generator, Guess, NoiseGenerator, PublishedNetwork, observed

ERROR_QUANTILE = 0.8  # of the absolute error, which a generator learns to foresee
_CODE_WEIGHT = 0.3
_ERROR_WEIGHT = 0.05


class GAINLosses(NamedTuple):
    """Each network's loss reaches its own weights alone, so one step on ``total`` trains both."""

    total: Tensor  # discriminator + adversarial + alpha * reconstruction
    discriminator: Tensor
    adversarial: Tensor
    reconstruction: Tensor


class GAIN(nn.Module):
    """Fills the NaN in ``x`` [..., D]. The defaults are the published method, for values in [0, 1].

    Args:
        input_size: The number of columns, D.
        categories: Each column's number of classes, or 0 for a numeric one. A categorical column
            holds class numbers from 0. It takes one of the generator's inputs for each class.
        generator: A ``TableGenerator`` or ``SeriesGenerator``, which need a ``hide_rate``, in place
            of the published one.
        hidden_size: The width of the published networks; by default that of the generator's input.
        hint: ``"paper"`` tells the discriminator of all cells but one in each row, and scores that
            one. ``"code"``, as in the authors' code, confirms a share ``hint_rate`` of the observed
            cells, and scores all.
        alpha: The weight of the reconstruction loss.
        hide_rate: If above 0, about this share of the observed cells is hidden from the generator
            in ``losses``, and those are scored in place of the cells that it was shown.
        adversarial: Without it there is no discriminator.

    Example:
        >>> gain = GAIN(input_size=3)
        >>> gain.losses(x).total.backward()
        >>> complete = gain.eval()(x)
    """

    def __init__(
        self,
        input_size: int,
        *,
        categories: Sequence[int] | None = None,
        generator: Generator | None = None,
        hidden_size: int | None = None,
        hint: str = "paper",
        hint_rate: float = 0.9,
        alpha: float = 100.0,
        hide_rate: float = 0.0,
        adversarial: bool = True,
    ) -> None:
        super().__init__()
        categories = [0] * input_size if categories is None else categories
        if input_size < 1:
            raise ValueError(f"input_size must be at least 1, not {input_size}")
        if len(categories) != input_size or min(categories) < 0:
            raise ValueError(f"categories must be {input_size} counts, with 0 for numeric columns")
        if hint not in ("paper", "code"):
            raise ValueError(f"hint must be 'paper' or 'code', not {hint!r}")
        for name, rate in (("hint_rate", hint_rate), ("hide_rate", hide_rate)):
            if not 0 <= rate <= 1:
                raise ValueError(f"{name} must lie between 0 and 1, not {rate}")
        if not (hide_rate or generator is None):
            raise ValueError("this generator learns from hidden cells; set hide_rate, say to 0.2")
        self.input_size, self.hint, self.hint_rate = input_size, hint, hint_rate
        self.alpha, self.hide_rate = alpha, hide_rate
        self.slots = Slots(categories)
        width = hidden_size or self.slots.size
        self.generator = generator or NoiseGenerator(categories, width)
        if self.generator.input_size != self.slots.size:
            raise ValueError(
                f"generator needs input_size={self.slots.size}: one for each number or class"
            )
        self.discriminator = None
        if adversarial:
            self.discriminator = PublishedNetwork(self.slots.size + input_size, width, input_size)

    def guess(
        self,
        x: Tensor,
        times: Tensor | None = None,
        lengths: Tensor | None = None,
        static: Tensor | None = None,
    ) -> Guess:
        """The generator's output, for each slot."""
        if x.dim() < 1 or x.shape[-1] != self.input_size or not x.is_floating_point():
            raise ValueError(
                f"x must hold floats of shape [..., {self.input_size}], "
                f"not {x.dtype} of shape {list(x.shape)}"
            )
        if self.generator.timed:
            return self.generator(self.slots.expand(x), times, lengths, static)
        if times is not None or static is not None:
            raise ValueError("only a SeriesGenerator reads times and static; leave them out")
        return self.generator(self.slots.expand(x))

    def forward(
        self,
        x: Tensor,
        times: Tensor | None = None,
        lengths: Tensor | None = None,
        static: Tensor | None = None,
    ) -> Tensor:
        """``x`` with numbers, or the likeliest classes, in its gaps; zero past each length.

        For series [B,T,D], ``times`` and ``lengths`` are as for GRUD, and ``static`` is [B,S].
        """
        real = _real(x, lengths)
        x = torch.where(real, x, torch.nan)
        fills = self.slots.choose(self.guess(x, times, lengths, static).value)
        return torch.where(real, torch.where(x.isnan(), fills, x), 0)

    def losses(
        self,
        x: Tensor,
        times: Tensor | None = None,
        lengths: Tensor | None = None,
        static: Tensor | None = None,
    ) -> GAINLosses:
        """The losses of one batch. Steps past a series' length take no part."""
        if lengths is not None:
            x = torch.where(_real(x, lengths), x, torch.nan)
        shown = scored = seen = observed(x)
        given = x
        if self.hide_rate:
            kept = self.generator.hide(x.detach(), self.hide_rate) > 0
            given, shown = torch.where(kept, x, torch.nan), seen * kept
            scored = seen - shown
            if not self.generator.timed:  # rows that lost little resemble those to be filled
                left = (shown.sum(-1, keepdim=True) + 1) / (seen.sum(-1, keepdim=True) + 1)
                scored = scored * left**3
        guess = self.guess(given, times, lengths, static)
        truth = self.slots.expand(x).nan_to_num()
        reconstruction = self._reconstruction(guess, truth, scored)
        if self.discriminator is None:
            nothing = torch.zeros_like(reconstruction)
            return GAINLosses(self.alpha * reconstruction, nothing, nothing, reconstruction)

        filled = self.slots.soften(guess.value).lerp(truth, self.slots.repeat(shown))
        hint, asked = self.draw_hint(shown)
        if lengths is not None:
            asked = asked * _real(x, lengths)
        asked = asked / asked.sum().clamp(min=1)
        judged = torch.cat([filled, hint], -1)
        logits = self.discriminator(judged.detach()).to(x.dtype)
        discriminator = F.binary_cross_entropy_with_logits(logits, shown, asked, reduction="sum")
        logits = self.discriminator(judged, frozen=True).to(x.dtype)
        adversarial = ((shown - 1) * asked * F.logsigmoid(logits)).sum()
        total = (discriminator + adversarial).add(reconstruction, alpha=self.alpha)
        return GAINLosses(total, discriminator, adversarial, reconstruction)

    def draw_hint(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """For a mask of 1 (observed) and 0: the hint, and 1 where the discriminator is scored."""
        if self.hint == "code":
            return mask * (torch.rand_like(mask) < self.hint_rate), torch.ones_like(mask)
        column = torch.randint(self.input_size, (*mask.shape[:-1], 1), device=mask.device)
        asked = (torch.arange(self.input_size, device=mask.device) == column).to(mask.dtype)
        return mask.addcmul(asked, 0.5 - mask), asked

    def _reconstruction(self, guess: Guess, truth: Tensor, scored: Tensor) -> Tensor:
        """The mean error of the cells [..., D], weighted by ``scored``."""
        errors = self.slots.errors(guess.value, truth, self.generator.timed)
        if guess.code is not None:
            misses = F.mse_loss(guess.code, self.generator.encode(truth), reduction="none")
            errors = errors.add(misses.sum(-2), alpha=_CODE_WEIGHT)
        if guess.log_error is not None:
            error = (self.slots.soften(guess.value.detach()) - truth.detach()).abs() + 1e-3
            # The pinball loss, whose minimum lies at the quantile, is this times the quantile.
            pinball = F.leaky_relu(error.log() - guess.log_error, 1 - 1 / ERROR_QUANTILE)
            errors = errors.add(pinball, alpha=_ERROR_WEIGHT * ERROR_QUANTILE)
        return (errors * self.slots.repeat(scored / scored.sum().clamp(min=1))).sum()


def _real(x: Tensor, lengths: Tensor | None) -> Tensor:
    """[..., 1]: false in the padding."""
    if lengths is None:
        return torch.ones_like(x[..., :1], dtype=torch.bool)
    if x.dim() != 3 or lengths.shape != x.shape[:1]:
        raise ValueError("lengths must be [B], for x of shape [B,T,D]")
    return (torch.arange(x.shape[1], device=x.device) < lengths[:, None])[..., None]
