"""The joint binary embedding of Song, Xia, Cheng, Chen and Tao (KDD 2018)."""

import torch
from torch import Tensor, nn

from pytsm.nn.linear import Linear
from pytsm.nn.lstm import LSTM
from pytsm.ops.summary import observed_cells

MOST_VARIABLES = 256  # the first dense layer grows with the square: 67M weights here
_DENSE = 256


def correlations(x: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Pearson's r [B,D,D] of each pair of variables, over the steps where both are observed.

    It is 0 where either is constant on those steps, or there are fewer than two.
    """
    observed = observed_cells(x, lengths)
    # float64: a pair's variance is a difference of sums, and autocast leaves this type alone.
    seen, values = observed.double(), torch.where(observed, x, 0).double()
    values = (values - values.sum(1, keepdim=True) / seen.sum(1, keepdim=True).clamp(min=1)) * seen
    count = (seen.mT @ seen).clamp(min=1)
    sums, squares = values.mT @ seen, values.square().mT @ seen  # [i,j]: of i, where j is seen
    covariance = values.mT @ values - sums * sums.mT / count
    variance = squares - sums.square() / count
    varies = variance > 1e-12 * squares
    defined = varies & varies.mT
    scale = torch.where(defined, variance * variance.mT, 1).rsqrt()
    return torch.where(defined, covariance * scale, 0).to(x.dtype)


class _BatchNorm(nn.BatchNorm2d):
    """Reads a lone image with the running statistics, since one row has none of its own."""

    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1 or not self.training:
            return super().forward(input)
        assert self.running_mean is not None and self.running_var is not None
        statistics = self.running_mean.clone(), self.running_var.clone()  # later rows update them
        return nn.functional.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)


class JointEncoder(nn.Module):
    """An LSTM's last state beside a CNN's reading of the variables' correlations.

    Takes ``x`` [B,T,D] scaled to about 1, and gives [B, ``output_size``]. The LSTM reads a missing
    value (NaN, or false in ``mask``) as 0.
    """

    def __init__(self, input_size: int, hidden_size: int = 64) -> None:
        super().__init__()
        if not 1 <= input_size <= MOST_VARIABLES:
            raise ValueError(
                f"the joint embedding takes 1 to {MOST_VARIABLES} variables, not {input_size}; "
                "select fewer, or use GRU-D"
            )
        self.input_size, self.output_size = input_size, hidden_size + _DENSE
        self.lstm = LSTM(input_size, hidden_size)
        layers: list[nn.Module] = []
        for before, after, stride in (1, 16, 1), (16, 32, 2), (32, 64, 2), (64, 64, 1):
            convolution = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
            layers += [convolution, _BatchNorm(after), nn.ReLU(inplace=True)]
        side = (input_size + 3) // 4
        self.cnn = nn.Sequential(
            *layers,
            nn.Flatten(),
            Linear(64 * side * side, _DENSE),
            nn.ReLU(),
            Linear(_DENSE, _DENSE),
        )

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        if x.dim() != 3 or x.shape[2] != self.input_size or x.shape[1] < 1:
            raise ValueError(f"x must be [batch, steps, {self.input_size}], not {list(x.shape)}")
        if mask is not None:
            x = torch.where(mask.bool(), x, torch.nan)
        states = self.lstm(torch.where(observed_cells(x, lengths), x, 0))
        if lengths is None:
            last = states[:, -1]
        else:
            steps = torch.arange(1, x.shape[1] + 1, device=x.device)
            ends = lengths.to(x.device).clamp(max=x.shape[1])
            last = torch.where((steps == ends[:, None])[..., None], states, 0).sum(1)
        # With the channels last in memory, convolutions need not reorder their inputs.
        image = correlations(x, lengths)[..., None].permute(0, 3, 1, 2).to(states.dtype)
        return torch.cat([last, self.cnn(image).to(last.dtype)], 1)


class JointBinaryEmbedding(JointEncoder):
    """Learns binary codes with an LSTM and a CNN over the variables' correlations.

    It takes ``(x, lengths=None, mask=None)``, with ``x`` [B,T,D] scaled to about 1 and NaN for
    gaps. It gives ``tanh(W (y - mean y))`` [B, bits] of both networks' outputs y, and the signs are
    the codes. ``mean y`` is the batch's in training, and a running mean in evaluation.

    Args:
        input_size: The number of variables, up to 256.
        hidden_size: The LSTM's width.
        bits: The length of a code.

    Example:
        >>> h = JointBinaryEmbedding(input_size=6, bits=32)(x)
        >>> loss = root_rank_loss(torch.cdist(h, h, p=1), labels[:, None] == labels)
    """

    center: Tensor

    def __init__(self, input_size: int, hidden_size: int = 64, bits: int = 64) -> None:
        super().__init__(input_size, hidden_size)
        self.register_buffer("center", torch.zeros(self.output_size))
        self.projection = nn.Linear(self.output_size, bits, bias=False)
        self.output_size = bits

    def reset_parameters(self) -> None:
        self.center.zero_()

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        joint, center = super().forward(x, lengths, mask), self.center
        if self.training:
            center = joint.mean(0)
            self.center.lerp_(center.detach().to(self.center.dtype), 0.1)
        return self.projection(joint - center).tanh()
