"""The measurements of a padded batch, without its gaps."""

from typing import NamedTuple

import torch
from torch import Tensor

from pytsm.ops.fused import in_plain_memory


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
        """[B, steps, width], with NaN where missing and in the padding."""
        places, batch = self.places(lengths, steps), lengths.shape[0]
        x = self.values.new_full((batch * steps, width), torch.nan)
        return x.index_put((places, self.columns), self.values).unflatten(0, (batch, steps))

    def places(self, lengths: Tensor, steps: int) -> Tensor:
        """Each measurement's step in the flattened [B, steps] batch."""
        count = self.offsets.shape[0] - 1
        padding = steps - lengths
        skipped = (padding.cumsum(0) - padding).repeat_interleave(lengths, output_size=count)
        real = torch.arange(count, device=lengths.device) + skipped
        return real.repeat_interleave(self.offsets.diff(), output_size=self.values.shape[0])

    def check(self, lengths: Tensor, steps: int, width: int) -> None:
        """Raises ValueError unless these are measurements of a [B, steps, width] batch.

        Tensors that hold no data, as while tracing, pass. So do those on a GPU, since reading
        them would make the host wait.
        """
        if not lengths.is_cpu:
            return
        if torch.compiler.is_compiling() or not in_plain_memory((*self[1:], lengths)):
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
        if in_plain_memory([self.values]):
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
        count, total = self.offsets.shape[0] - 1, self.values.shape[0]
        first_plus_last = 2 * lengths.cumsum(0) - lengths - 1
        sources = first_plus_last.repeat_interleave(lengths, output_size=count)
        sources = sources - torch.arange(count, device=lengths.device)
        sizes = self.offsets.diff()[sources]
        offsets = _offsets(sizes)
        shifts = (self.offsets[sources] - offsets[:-1]).repeat_interleave(sizes, output_size=total)
        order = torch.arange(total, device=lengths.device) + shifts
        return SparseValues(self.values.index_select(0, order), self.columns[order], offsets)


torch.serialization.add_safe_globals([SparseValues])
# Lets torch.export.save write a program that takes them.
torch.utils._pytree._register_namedtuple(SparseValues, serialized_type_name="pytsm.nn.SparseValues")


def _offsets(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def _real(lengths: Tensor, steps: int) -> Tensor:
    return torch.arange(steps, device=lengths.device) < lengths[:, None]
