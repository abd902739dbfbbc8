"""AdamW in a handful of calls a step. torch.optim takes longer than a small model's kernels."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pytsm.training import distributed


class Group(NamedTuple):
    """Parameters that share their optimiser settings."""

    parameters: Iterable[nn.Parameter]
    learning_rate: float
    weight_decay: float = 0.0  # decoupled
    betas: tuple[float, float] = (0.9, 0.999)


class Adam:
    """Keeps all gradients in one buffer, so clipping and averaging over processes are one call."""

    def __init__(self, groups: Iterable[Group], max_gradient_norm: float | None = None) -> None:
        members = [(group, [p for p in group.parameters if p.requires_grad]) for group in groups]
        self.parameters: list[Tensor] = [p for _, parameters in members for p in parameters]
        for parameter in self.parameters:  # the fused step walks all its buffers in one order
            parameter.data = parameter.data.contiguous()
        sizes = [parameter.numel() for parameter in self.parameters]
        self._max_norm = max_gradient_norm
        self._gradient, *moments = self.parameters[0].new_zeros(3, sum(sizes))
        self._steps = torch.zeros((), dtype=torch.float32, device=self._gradient.device)
        self._gradients, first, second = (
            [part.view_as(p) for part, p in zip(flat.split(sizes), self.parameters, strict=True)]
            for flat in (self._gradient, *moments)
        )
        self._groups = []
        stop = 0
        for group, parameters in members:
            start, stop = stop, stop + len(parameters)
            if parameters:
                lists = [self.parameters, self._gradients, first, second]
                steps = [self._steps] * len(parameters)
                self._groups.append((group, [*(each[start:stop] for each in lists), [], steps]))

    def step(self, loss: Tensor, rate_factor: float = 1.0) -> None:
        """Moves the parameters down the gradient of ``loss``. Their ``.grad`` is not used."""
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_copy_(self._gradients, gradients)
            distributed.average_(self._gradient)
            excess = None
            if self._max_norm is not None:
                norm = torch.linalg.vector_norm(self._gradient)
                excess = norm.div_(self._max_norm).clamp_(min=1.0)
            self._steps.add_(1.0)
            for group, tensors in self._groups:
                torch._fused_adamw_(
                    *tensors,
                    lr=group.learning_rate * rate_factor,
                    beta1=group.betas[0],
                    beta2=group.betas[1],
                    weight_decay=group.weight_decay,
                    eps=1e-8,
                    amsgrad=False,
                    maximize=False,
                    grad_scale=excess,
                )
            torch.autograd.graph.increment_version(self.parameters)
