"""The one training loop."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from pytsm.modelfile import storable
from pytsm.nn.dropout import using_generator
from pytsm.progress import progress
from pytsm.training import distributed
from pytsm.training.adam import Adam, Group
from pytsm.training.seeding import draw_seed, seeded
from pytsm.training.side_by_side import stop_if_abandoned

B = TypeVar("B")


@storable("History")
@dataclass
class History:
    """The losses of each epoch, and the epoch (from 0) whose weights were kept."""

    training_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    best_epoch: int = 0


def cosine(done: float, warmup: float = 0.03) -> float:
    """A schedule: rises for the first ``warmup`` of the steps, then falls to nothing."""
    return min(1.0, done / warmup) * 0.5 * (1.0 + math.cos(math.pi * done))


class _Average:
    """A moving average of the parameters that looks back over a share of the steps so far."""

    def __init__(self, parameters: list[Tensor], span: float) -> None:
        self._live = [parameter.detach() for parameter in parameters]
        self._other = [parameter.clone() for parameter in self._live]
        self._span, self._steps = span, 0

    def update(self) -> None:
        self._steps += 1
        torch._foreach_lerp_(self._other, self._live, min(1.0, 1.0 / (self._span * self._steps)))

    def swap(self) -> None:
        for live, other in zip(self._live, self._other, strict=True):
            held = live.clone()
            live.copy_(other)
            other.copy_(held)


def train(
    network: nn.Module,
    loss: Callable[[B], Tensor],
    batches: Callable[[], Sequence[B]],
    validate: Callable[[], float] | None = None,
    *,
    groups: Iterable[Group],
    max_epochs: int,
    patience: int | Literal["auto"] | None = None,
    schedule: Callable[[float], float] | None = None,
    max_gradient_norm: float | None = None,
    averaging: float = 0.0,
    seed: int | None = None,
    description: str = "Training",
    verbose: bool | None = None,
) -> History:
    """Minimises ``loss(batch)`` with AdamW, and leaves ``network`` in eval mode.

    Args:
        network: Holds everything that training changes.
        batches: Called for each epoch's batches, which are usually arrays of row numbers.
        validate: Called after each epoch, in eval mode and without gradients. Lower is better.
            The best epoch's weights are restored; without it the last epoch's stay.
        groups: The parameters to train, with their learning rates.
        patience: Stops after this many epochs without a better validation loss. "auto" waits 3
            epochs and 100 steps, since the epochs of a small data set are only a few steps.
        schedule: From the share of ``max_epochs`` done to a factor on the learning rates.
        averaging: If above 0, the weights that are validated and kept are a moving average over
            about this share of the steps taken so far.
        seed: Gives pytsm's dropout a generator of its own, so that other threads can train too.
            By default torch's global generator is seeded, and they wait their turn.
    """
    optimiser = Adam(groups, max_gradient_norm)
    state = list(network.state_dict().values())
    distributed.copy_from_first_(state)
    average = _Average(optimiser.parameters, averaging) if averaging else None
    history, best, note = History(), None, ""
    device = optimiser.parameters[0].device

    randomness: AbstractContextManager[object]  # each process has its own dropout
    if seed is None:
        randomness = seeded(draw_seed() + distributed.rank(), device)
    else:
        randomness = using_generator(torch.Generator(device).manual_seed(seed + distributed.rank()))

    with (
        randomness,
        progress(description, max_epochs, verbose) as report,
        torch.enable_grad(),
    ):
        for epoch in range(max_epochs):
            network.train()
            mine, losses = distributed.share(batches()), []
            for step, batch in enumerate(mine):
                stop_if_abandoned()
                done = epoch + (step + 0.5) / len(mine)
                value = loss(batch)
                optimiser.step(value, schedule(done / max_epochs) if schedule else 1.0)
                losses.append(value.detach())
                if average:
                    average.update()
                report(done, note)

            network.eval()
            history.training_loss.append(_agreed(torch.stack(losses).mean(), device))
            distributed.copy_from_first_(network.buffers())
            note = f"epoch {epoch + 1}, loss {history.training_loss[-1]:.4f}"
            if average:
                average.swap()
            if validate is not None:
                with torch.no_grad():
                    history.validation_loss.append(_agreed(validate(), device))
                note += f", validation {history.validation_loss[-1]:.4f}"
            scores = history.validation_loss
            if not scores or epoch == 0 or scores[-1] < scores[history.best_epoch]:
                history.best_epoch, best = epoch, [tensor.clone() for tensor in state]
            if average:
                average.swap()
            report(epoch + 1, note)
            if patience == "auto":
                patience = max(3, round(100 / len(mine)))
            if patience is not None and epoch - history.best_epoch >= patience:
                break

    for tensor, kept in zip(state, best or state, strict=True):
        tensor.copy_(kept)
    return history


def _agreed(loss: Tensor | float, device: torch.device) -> float:
    """The mean over processes, so that all stop together."""
    value = torch.tensor(float(loss), device=device)
    distributed.average_(value)
    if not math.isfinite(number := value.item()):
        raise FloatingPointError(f"the loss became {number} in training; lower learning_rate")
    return number
