"""HiTANet from coded visits to logits (Luo, Ye, Xiao and Ma, KDD 2020)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytsm.nn.attention import TimeAwareAttention
from pytsm.nn.dropout import Dropout
from pytsm.ops import backends, ragged
from pytsm.ops.fused import transformed


class CodeEmbedding(nn.Module):
    """A visit's vector: the sum of its codes' vectors, plus a bias."""

    def __init__(self, n_codes: int, width: int) -> None:
        super().__init__()
        if n_codes < 1:
            raise ValueError(f"n_codes must be at least 1, not {n_codes}")
        self.weight = nn.Parameter(torch.empty(n_codes, width))
        self.bias = nn.Parameter(torch.empty(width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.1)  # a rare code stays close to having no effect
        nn.init.zeros_(self.bias)

    def forward(self, codes: Tensor, offsets: Tensor) -> Tensor:
        """Visit v has ``codes[offsets[v]:offsets[v + 1]]``. Returns [visits, width]."""
        if codes.dim() != 1 or codes.is_floating_point() or codes.dtype is torch.bool:
            raise ValueError(
                f"codes must be integers [count], not {codes.dtype} {list(codes.shape)}"
            )
        ragged.check_offsets(offsets, codes)
        count, largest = codes.shape[0], self.weight.shape[0] - 1
        known = codes.long().clamp(0, largest)
        unknown = known != codes
        if ragged.can_read(codes) and unknown.any():
            raise ValueError(f"codes must lie in 0..{largest}, but one is {int(codes[unknown][0])}")
        factors = self.bias.new_ones(count).masked_fill(unknown, torch.nan)
        if not _can_use_embedding_bag(codes.device):
            vectors = self.weight.index_select(0, known) * factors[:, None]
            owners, _ = ragged.locate(offsets, count)
            return self.bias + ragged.sum_by_owner(vectors, owners, offsets.shape[0] - 1)
        offsets = offsets.clamp(0, count).cummax(0).values  # on a GPU, nothing has checked them
        return self.bias + functional.embedding_bag(
            known,
            self.weight,
            offsets,
            mode="sum",
            per_sample_weights=factors,
            include_last_offset=True,
        )


def _can_use_embedding_bag(device: torch.device) -> bool:
    """torch's ``embedding_bag`` has no second derivative, and ONNX would run it as a slow loop."""
    if backends.choose(device.type, gpu="triton") == "reference":
        return False
    if torch.compiler.is_compiling():
        return not torch.onnx.is_in_onnx_export()
    return not transformed()


class HiTANet(nn.Module):
    """Classifies histories of coded visits: code embeddings, time-aware attention and a head.

    Args:
        n_codes: How many different codes there are.
        n_classes: The number of logits.
        width: Of a visit's vector. A multiple of ``heads``.
        heads: Of the transformer.
        head_dropout: On the pooled vector. The paper has 0.5.
        options: Go to :class:`TimeAwareAttention`. The paper's ablations are ``local_time=False``
            and ``global_time=False``.

    Example:
        >>> # One patient: codes 3 and 7 on day 0, and code 1 on day 30.
        >>> codes, offsets = torch.tensor([3, 7, 1]), torch.tensor([0, 2, 3])
        >>> logits, weights = HiTANet(10, time_scale=180)(codes, offsets, torch.tensor([[0, 30]]))
    """

    def __init__(
        self,
        n_codes: int,
        n_classes: int = 2,
        width: int = 256,
        heads: int = 4,
        *,
        head_dropout: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__()
        self.attention = TimeAwareAttention(width, heads, **options)
        self.embedding = CodeEmbedding(n_codes, width)
        self.dropout = Dropout(head_dropout)
        self.head = nn.Linear(width, n_classes)
        self.to(self.attention.summary)  # the device and dtype in `options`

    def forward(
        self, codes: Tensor, offsets: Tensor, times: Tensor, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logits [B, n_classes], and each visit's local, global and fused weight, [B,T,3].

        The arguments are those of ``Visits.batch``: ``times`` is [B,T], and the v-th real visit,
        counted row after row, has ``codes[offsets[v]:offsets[v + 1]]``.
        """
        visits = self.embedding(codes, offsets)
        layout = self.attention.lay_out(times, lengths, visits.shape[0])
        pooled, weights = self.attention.attend(visits, layout)
        return self.head(self.dropout(pooled)), weights
