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
        real = _real(x, lengths)
        x = x if lengths is None else torch.where(real, x, torch.nan)
        shown = scored = observed(x)
        given = x
        if self.hide_rate:
            kept = self.generator.hide(x.detach(), self.hide_rate).sign().clamp(min=0)
            shown, scored, seen = shown * kept, shown * (1 - kept), shown.sum(-1, keepdim=True)
            if not self.generator.timed:  # rows that lost little resemble those to be filled
                scored = scored * ((shown.sum(-1, keepdim=True) + 1) / (seen + 1)) ** 3
            given = torch.where(kept > 0, x, torch.nan)
        guess = self.guess(given, times, lengths, static)
        truth = self.slots.expand(x).nan_to_num()
        reconstruction = self._reconstruction(guess, truth, scored)
        discriminator = adversarial = torch.zeros_like(reconstruction)
        if self.discriminator is not None:
            filled = self.slots.soften(guess.value).lerp(truth, self.slots.repeat(shown))
            hint, asked = self.draw_hint(shown)
            judged = torch.cat([filled, hint], -1)
            verdict = self.discriminator(judged.detach()).to(x.dtype)
            mistakes = F.binary_cross_entropy_with_logits(verdict, shown, reduction="none")
            discriminator = _mean(mistakes, asked * real)
            verdict = self.discriminator(judged, frozen=True).to(x.dtype)
            adversarial = _mean((shown - 1) * F.logsigmoid(verdict), asked * real)
        total = discriminator + adversarial + self.alpha * reconstruction
        return GAINLosses(total, discriminator, adversarial, reconstruction)

    def draw_hint(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """For a mask of 1 (observed) and 0: the hint, and 1 where the discriminator is scored."""
        if self.hint == "code":
            return mask * (torch.rand_like(mask) < self.hint_rate), torch.ones_like(mask)
        column = torch.randint(self.input_size, (*mask.shape[:-1], 1), device=mask.device)
        asked = (torch.arange(self.input_size, device=mask.device) == column).to(mask.dtype)
        return mask * (1 - asked) + 0.5 * asked, asked

    def _reconstruction(self, guess: Guess, truth: Tensor, scored: Tensor) -> Tensor:
        errors = self.slots.errors(guess.value, truth, self.generator.timed)
        if guess.code is not None:
            misses = (guess.code - self.generator.encode(truth)).square().sum(-2)
            errors = errors + _CODE_WEIGHT * self.slots.reduce(misses)
        if guess.log_error is not None:
            error = (self.slots.soften(guess.value) - truth).detach().abs() + 1e-3
            excess = error.log() - guess.log_error
            pinball = excess.relu() - (1 - ERROR_QUANTILE) * excess
            errors = errors + _ERROR_WEIGHT * self.slots.reduce(pinball)
        return _mean(errors, scored)


def _real(x: Tensor, lengths: Tensor | None) -> Tensor:
    """[..., 1]: false in the padding."""
    if lengths is None:
        return torch.ones_like(x[..., :1], dtype=torch.bool)
    if x.dim() != 3 or lengths.shape != x.shape[:1]:
        raise ValueError("lengths must be [B], for x of shape [B,T,D]")
    return (torch.arange(x.shape[1], device=x.device) < lengths[:, None])[..., None]


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)
