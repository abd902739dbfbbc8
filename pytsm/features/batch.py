"""The record that every encoder reads."""

from dataclasses import dataclass

from torch import Tensor

from pytsm.ops.sparse import SparseValues


@dataclass(frozen=True)
class Batch:
    """What an encoder reads: R rows of B scaled series, padded to T steps, on one device.

    Usually each row is its own series, so R is B. For a causal encoder, rows that share a past
    are given as one series, and ``owners`` and ``ends`` say how far each row reaches in it.

    Attributes:
        values: The measurements, dense or sparse. Read them as ``x`` or as ``sparse``.
        times, lengths, static: Each series' times [B, T], its steps, and its static features.
        rows, summaries, waits: Each row's position in the data, its summaries, and the time from
            its last step to its prediction.
        width, step_count: The number of variables, and the sum of ``lengths``.

    Example:
        >>> means = batch.x.nanmean(1).nan_to_num()  # in an encoder's forward
    """

    # For each series
    values: Tensor | SparseValues  # see ``x`` and ``sparse``; a code of Visits has the value 1
    times: Tensor  # float64 [B, T] since the series' first step, in the model's unit of time
    lengths: Tensor  # int64 [B]
    static: Tensor  # float32 [B, S], without NaN
    # For each row
    rows: Tensor  # int64 [R]: its position in the data
    summaries: Tensor  # float32 [R, F], scaled and without NaN; F is 0 if the model has none
    waits: Tensor  # float32 [R, 1]: the scaled wait since its last step; [R, 0] if none was learned
    owners: Tensor | None  # int64 [R]: its series, where rows share them
    ends: Tensor | None  # int64 [R]: its number of steps, where rows share them
    # Known on the host, so that a GPU is not waited for
    width: int  # D: the number of variables or codes
    step_count: int  # the sum of ``lengths``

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
