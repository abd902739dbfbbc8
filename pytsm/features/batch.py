"""The record that every encoder reads."""

from dataclasses import dataclass

from torch import Tensor

from pytsm.ops.sparse import SparseValues


@dataclass(frozen=True)
class Batch:
    """B scaled series, padded to T steps, as tensors on one device."""

    values: Tensor | SparseValues  # see ``x`` and ``sparse``; a code of Visits has the value 1
    width: int  # D: the number of variables or codes
    times: Tensor  # float64 [B, T] since each series' first step, in the model's unit of time
    lengths: Tensor  # int64 [B]
    static: Tensor  # float32 [B, S], without NaN

    @property
    def x(self) -> Tensor:
        """The values as float32 [B, T, D], with NaN where missing and in the padding."""
        if isinstance(self.values, Tensor):
            return self.values
        return self.values.dense(self.lengths, self.times.shape[1], self.width)

    @property
    def sparse(self) -> SparseValues:
        """The values without their gaps."""
        if isinstance(self.values, Tensor):
            return SparseValues.from_dense(self.values, self.lengths)
        return self.values
