"""The measurements of a padded batch, without its gaps."""

from typing import NamedTuple

import torch
from torch import Tensor

from pytsm.ops.ragged import can_read, locate


class SparseValues(NamedTuple):
    """What ``x`` [B,T,D] holds, as compressed rows: one for each real step, series after series.

    A variable stands at most once in a step, and a step's variables are in any order. A value of
    NaN is missing, as it is in ``x``.

    Example:
        >>> # One series of two steps: variables 7 and 2 are measured at the first, 7 at the second.
        >>> values, columns = torch.tensor([0.5, 1.0, -0.3]), torch.tensor([7, 2, 7])
        >>> x = SparseValues(values, columns, offsets=torch.tensor([0, 2, 3]))
    """

    values: Tensor  # float [measurements]
    columns: Tensor  # int64 [measurements]: each value's variable
    offsets: Tensor  # int64 [lengths.sum() + 1]: where each real step's measurements begin

    @classmethod
    def from_dense(cls, x: Tensor, lengths: Tensor | None = None) -> "SparseValues":
        """Collects the measurements of a padded batch.

        Args:
            x: Values [B,T,D], NaN where missing.
            lengths: [B], the number of real steps in each series. By default all have T.
        """
        steps = x.flatten(0, 1) if lengths is None else x[_real(lengths, x.shape[1])]
        observed = ~steps.isnan()
        return cls(steps[observed], observed.nonzero()[:, 1], _offsets(observed.sum(1)))

    def dense(self, lengths: Tensor, steps: int, width: int) -> Tensor:
        """The padded batch [B, steps, width], with NaN where missing and in the padding.

        Nothing here waits for a GPU. A measurement without a cell of its own is written as an
        infinite value, which every layer treats as bad input.
        """
        batch, places = lengths.shape[0], self.places(lengths, steps)
        cells = (places * width + self.columns.clamp(0, width - 1)).clamp(
            0, batch * steps * width - 1
        )
        x = self.values.new_full((batch * steps * width,), torch.nan).scatter(0, cells, self.values)
        if not self.values.is_cpu:  # where `check` does not look
            overwritten = (x.gather(0, cells) != self.values) & ~self.values.isnan()
            bad = overwritten | (self.columns < 0) | (self.columns >= width)
            x = x.scatter_add(0, cells, torch.where(bad, torch.inf, 0).to(x.dtype))
        return x.view(batch, steps, width)

    def places(self, lengths: Tensor, steps: int) -> Tensor:
        """Each measurement's step in the flattened [B, steps] batch."""
        series, step = locate(_offsets(lengths), self.offsets.shape[0] - 1)
        owners, _ = locate(self.offsets, self.values.shape[0])
        return (series * steps + step).index_select(0, owners)

    def check(self, lengths: Tensor, steps: int, width: int) -> None:
        """Raises ValueError unless these are measurements of a [B, steps, width] batch.

        Tensors that hold no data, as while tracing, pass. So do those on a GPU, since reading
        them would make the host wait.
        """
        if not all(map(can_read, (self.columns, self.offsets, lengths))):
            return
        if (outside := (lengths < 0) | (lengths > steps)).any():
            row = int(outside.nonzero()[0])
            raise ValueError(f"lengths is not between 0 and the number of steps at row {row}")
        if len(self.offsets) != (count := int(lengths.sum())) + 1:
            raise ValueError(
                f"x.offsets must have {count + 1} entries, one more than the {count} real steps, "
                f"not {len(self.offsets)}"
            )
        ends = self.offsets[[0, -1]].tolist()
        if ends != [0, len(self.values)] or (self.offsets.diff() < 0).any():
            raise ValueError(f"x.offsets must rise from 0 to the {len(self.values)} values")
        self._check_measurements(self.places(lengths, steps), steps, width)

    def _check_measurements(self, places: Tensor, steps: int, width: int) -> None:
        faults = {
            f"has no such variable, of {width},": (self.columns < 0) | (self.columns >= width)
        }
        if can_read(self.values):
            faults["is infinite"] = self.values.isinf()
        cells = places * width + self.columns
        if not (cells.diff() > 0).all():
            cells, order = cells.sort()
            repeats = order[1:][cells.diff() == 0]
            faults["has two values"] = torch.zeros_like(cells).index_fill(0, repeats, 1).bool()
        for problem, where in faults.items():
            if where.any():
                first = int(where.nonzero()[0])
                row, step = divmod(int(places[first]), steps)
                variable = int(self.columns[first])
                raise ValueError(f"x {problem} at row {row}, step {step}, variable {variable}")

    def reversed(self, lengths: Tensor) -> "SparseValues":
        """The same measurements, with the steps of each series in reverse order."""
        count, total, firsts = self.offsets.shape[0] - 1, self.values.shape[0], _offsets(lengths)
        series, step = locate(firsts, count)
        sources = (firsts[series + 1] - 1 - step).clamp(0, count - 1)
        offsets = _offsets(self.offsets.diff()[sources])
        owners, within_step = locate(offsets, total)
        order = (self.offsets[sources[owners]] + within_step).clamp(0, total - 1)
        return SparseValues(self.values.index_select(0, order), self.columns[order], offsets)


torch.serialization.add_safe_globals([SparseValues])
# Lets torch.export.save write a program that takes them.
torch.utils._pytree._register_namedtuple(SparseValues, serialized_type_name="pytsm.nn.SparseValues")


def _offsets(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def _real(lengths: Tensor, steps: int) -> Tensor:
    return torch.arange(steps, device=lengths.device) < lengths[:, None]
