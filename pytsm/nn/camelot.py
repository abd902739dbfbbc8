"""CAMELOT (Aguiar, Santos, Watkinson and Zhu, 2022): series sorted into clusters by outcome."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytsm.nn.dropout import dropout_mask
from pytsm.nn.grud import GRUD
from pytsm.nn.least_squares import Attended, LeastSquaresAttention, real_steps
from pytsm.nn.lstm import LSTM
from pytsm.ops.filling import fill_forward
from pytsm.ops.least_squares import ridge_regression

_STATE_GAIN = 4.0  # states lie within [-1, 1] and the ridge shrinks them; heads like unit scale
_STEP_RIDGE = 1e-3  # of the paper's regression over steps, relative to the size of its basis


class _FilledLSTM(nn.Module):
    """Stacked LSTMs on the last values and the mask, with one dropout mask for each row."""

    def __init__(self, input_size: int, width: int, num_layers: int, dropout: float) -> None:
        super().__init__()
        sizes = [2 * input_size] + [width] * (num_layers - 1)
        self.layers = nn.Sequential(*(LSTM(size, width) for size in sizes))
        self.dropout = dropout

    def forward(self, x: Tensor, filled: Tensor) -> Tensor:
        inputs = torch.cat([filled.nan_to_num(), x == x], 2)
        if self.training and self.dropout:
            inputs = inputs * dropout_mask(inputs[:, :1].shape, self.dropout, inputs)
        return self.layers(inputs)


class CAMELOTOutput(NamedTuple):
    embedding: Tensor  # [B,width]
    cluster_logits: Tensor  # [B,clusters]
    outcome_logits: Tensor  # [B,classes]: those of each row's likeliest cluster


class CAMELOT(nn.Module):
    """Encodes a series on a regular grid, picks its cluster, and predicts from the cluster alone.

    Train it with the losses of :mod:`pytsm.nn.camelot_losses`, on ``cluster_logits`` and
    ``cluster_outcomes()``. The choice of the likeliest cluster passes no gradient.

    Args:
        input_size: The number of variables, D.
        max_steps: The length of the grid.
        n_clusters: The number of clusters.
        n_classes: The number of outcome classes.
        width: The size of the states, the embedding and the cluster vectors.
        encoder: ``"lstm"``, ``"grud"``, or a causal module from ``x`` [B,T,D], with its NaNs, to
            states [B,T,width]. Such a module also gets any further keywords that a method is given.
        num_layers: The depth of the LSTM or of GRU-D.
        dropout: The rate on their inputs.
        ridge: The penalty in the attention's regression.

    Example:
        >>> network = CAMELOT(input_size=5, max_steps=12)
        >>> clusters = network(torch.randn(16, 12, 5)).cluster_logits.argmax(1)
    """

    def __init__(
        self,
        input_size: int,
        max_steps: int,
        n_clusters: int = 6,
        n_classes: int = 2,
        *,
        width: int = 32,
        encoder: str | nn.Module = "lstm",
        num_layers: int = 2,
        dropout: float = 0.0,
        ridge: float = 0.1,
    ) -> None:
        super().__init__()
        sizes = {"n_clusters": n_clusters, "n_classes": n_classes, "num_layers": num_layers}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} must be at least 1, not {size}")
        self.attention = LeastSquaresAttention(input_size, width, max_steps, ridge)
        if encoder == "lstm":
            encoder = _FilledLSTM(input_size, width, num_layers, dropout)
        elif encoder == "grud":
            encoder = GRUD(input_size, width, num_layers=num_layers, dropout=dropout)
        elif not isinstance(encoder, nn.Module):
            raise ValueError(f"encoder must be 'lstm', 'grud' or a module, not {encoder!r}")
        self.encoder = encoder
        self.identifier = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, n_clusters)
        )
        self.predictor = nn.Linear(width, n_classes)
        self.clusters = nn.Parameter(torch.empty(n_clusters, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.clusters)

    def attend(self, x: Tensor, lengths: Tensor | None = None, **extras: object) -> Attended:
        """The attention's results for ``x`` [B,T,D], NaN where missing. ``pooled`` embeds a row."""
        x = x.where(real_steps(x, lengths), torch.nan)
        if x.shape[2] != len(self.attention.weight):
            raise ValueError(
                f"x must have {len(self.attention.weight)} variables, not {x.shape[2]}"
            )
        filled = fill_forward(x)
        if isinstance(self.encoder, _FilledLSTM):
            states = self.encoder(x, filled)
        elif isinstance(self.encoder, GRUD):
            states = self.encoder(x)[0]
        else:
            states = self.encoder(x, **extras)
        return self.attention(_STATE_GAIN * states, filled, lengths)

    def cluster_outcomes(self) -> Tensor:
        """Each cluster's outcome logits, [clusters, classes]."""
        return self.predictor(self.clusters)

    def forward(self, x: Tensor, lengths: Tensor | None = None, **extras: object) -> CAMELOTOutput:
        embedding = self.attend(x, lengths, **extras).pooled
        logits = self.identifier(embedding)
        return CAMELOTOutput(embedding, logits, self.cluster_outcomes()[logits.argmax(1)])

    def attention_map(self, x: Tensor, lengths: Tensor | None = None, **extras: object) -> Tensor:
        """The paper's map [B,T,D] for each row's own cluster. It sums to 1 over the real steps.

        A step's weight comes from regressing the cluster's vector on the steps' fits, and a
        variable's from its coefficient. Neither is an effect on the result.
        """
        real = real_steps(x, lengths)
        pooled, fitted, coefficients = self.attend(x, lengths, **extras)
        basis, target = fitted.double(), self.clusters[self.identifier(pooled).argmax(1)].double()
        size = basis.square().sum((1, 2), keepdim=True) / real.sum(1, keepdim=True).clamp(min=1)
        steps = ridge_regression(basis, target, _STEP_RIDGE * size + 1e-12).abs()[..., None]
        steps = steps.where(real, torch.finfo(steps.dtype).min).softmax(1) * real
        return steps.to(fitted.dtype) * coefficients.abs().softmax(2)

    def attribution(
        self,
        x: Tensor,
        lengths: Tensor | None = None,
        points: int = 16,
        rates: Tensor | None = None,
        **extras: object,
    ) -> Tensor:
        """How far each value of ``x`` draws its row to the row's own cluster.

        It integrates the gradient (Sundararajan, Taly and Yan, 2017) of the cluster's logit less
        the mean logit, from zero to ``x``. What is missing stays so, and scores 0.

        Args:
            x: Values [B,T,D], NaN where missing.
            lengths: [B], the number of real steps in each row.
            points: How many gradients are taken on the way.
            rates: [clusters], each cluster's probability of some outcome. If given, the log-odds
                of that outcome are explained instead, with each cluster weighted by its chance.

        Returns:
            [B,T,D], in logits.
        """
        with torch.no_grad():
            logits = self(x, lengths, **extras).cluster_logits
        direction = functional.one_hot(logits.argmax(1), logits.shape[1]) - 1 / logits.shape[1]
        values = x.detach().where(real_steps(x, lengths), torch.nan)
        total = torch.zeros_like(values)
        with torch.inference_mode(False), torch.enable_grad():
            factors = (direction if rates is None else rates).to(logits, copy=True)
            for point in range(points):
                scaled = (values * ((point + 0.5) / points)).requires_grad_()
                logits = self(scaled, lengths, **extras).cluster_logits
                score = logits * factors if rates is None else (logits.softmax(1) @ factors).logit()
                total = total + torch.autograd.grad(score.sum(), scaled)[0]
        return (total * values / points).where(~values.isnan(), 0)
