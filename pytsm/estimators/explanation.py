"""Which measurements raised or lowered a supervised model's predictions.

The networks are explained by integrated gradients, from a row whose values are all typical to the
row itself, and the rest of a blend by its Shapley values. Both also give credit to summaries, which
is passed on to the measurements that each summary was made from.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pytsm.data import clock
from pytsm.data.cells import offsets_of, ranges
from pytsm.data.sequences import Measurements, Sequences
from pytsm.estimators.blend import Blend
from pytsm.features.batch import Batch
from pytsm.features.row_summaries import RowSummaries, SevenSummaries
from pytsm.features.scaling import Scaling
from pytsm.features.summaries import Meanings
from pytsm.ops.sparse import SparseValues
from pytsm.training.inputs import ScaledRows

WHOLE_ROW = "(duration)"  # stands for a row's length, its number of steps and its wait

_PATH_POINTS = 8
_TYPICAL = 0.01  # so that typical values share what a summary says of them, where none stands out


@dataclass(frozen=True)
class Credit:
    """What each input of a batch adds to the explained output."""

    measurements: np.ndarray  # [M], in the order of ``Sequences.measurements``
    absent: np.ndarray  # [R, D]: of variables without a measurement to give it to
    static: np.ndarray  # [R, static_size]
    whole_row: np.ndarray  # [R]


@dataclass(frozen=True)
class Explainer:
    members: nn.ModuleList
    scaling: Scaling
    summaries: RowSummaries | SevenSummaries | None
    blend: Blend | None
    inputs: ScaledRows  # in which each row is its own series
    unscaled: Sequences
    factors: Tensor  # [N, outputs]: a row's explained output is its outputs times these
    targets: np.ndarray  # [N]: the name of that output

    @cached_property
    def credit(self) -> Credit:
        """Of all the rows."""
        data, count = self.inputs.data, len(self.inputs)
        counts = np.bincount(self.cells.rows, minlength=count)
        starts = offsets_of(counts)
        total = Credit(
            np.zeros(starts[-1], np.float32),
            np.zeros((count, len(data.column_names) if self.meanings else 0), np.float32),
            np.zeros(self.inputs.static.shape, np.float32),
            np.zeros(count, np.float32),
        )
        width = len(self.members) * getattr(self.members[0], "width", 0)
        for rows in self.inputs.in_order_of_length(np.arange(count), width):
            part = self._batch_credit(rows)
            total.measurements[ranges(starts[rows], counts[rows])] = part.measurements
            total.absent[rows], total.static[rows] = part.absent, part.static
            total.whole_row[rows] = part.whole_row
        return total

    @cached_property
    def cells(self) -> Measurements:
        """The measurements that the model reads, with their scaled values."""
        return self.inputs.data.measurements()

    @cached_property
    def meanings(self) -> Meanings | None:
        """Of the summaries that the networks read, followed by those that the blend reads."""
        of_networks = self.summaries.meanings() if self.summaries else None
        if self.blend is None:
            return of_networks
        of_blend = self.blend.summaries.meanings()
        return of_networks.followed_by(of_blend) if of_networks else of_blend

    def _batch_credit(self, rows: np.ndarray) -> Credit:
        batch, factors, meanings = self.inputs.batch(rows), self.factors[rows], self.meanings
        share = self.blend.network_share if self.blend else 1.0
        values, static, summaries, waits = _integrated_gradients(
            self.members, batch, share * factors
        )
        whole_row = waits.sum(1)
        if meanings is None:
            return Credit(values, np.zeros((len(rows), 0)), static, whole_row)
        if self.blend is not None:
            of_summaries, of_static = self.blend.contributions(self.inputs, rows, factors.numpy())
            summaries, static = np.hstack([summaries, of_summaries]), static + of_static
        passed, absent = _passed_on(summaries, meanings, self.inputs.data[rows])
        whole_row = whole_row + summaries[:, meanings.sources < 0].sum(1)
        return Credit(values + passed, absent, static, whole_row)

    def table(self) -> pd.DataFrame:
        """See ``Ensemble.explain``."""
        data, cells, credit = self.inputs.data, self.cells, self.credit
        variables, features = data.column_names, self.scaling.static_names
        values = cells.values
        if self.scaling.variables:  # the model leaves out variables that it never saw in training
            given = self.unscaled.measurements()
            values = given.values[~np.isnan(self.scaling.values.center)[given.columns]]
        static = credit.static[:, : len(features)].copy()
        static[:, self.scaling.static_gappy] += credit.static[:, len(features) :]
        timeless = np.hstack([credit.absent, static, credit.whole_row[:, None]])
        listed = timeless != 0
        listed[:, credit.absent.shape[1] : -1] = True
        rows, columns = np.nonzero(listed)
        known = np.hstack([credit.absent * np.nan, self.unscaled.static, data.durations[:, None]])

        labels = [f"{name} (static)" if name in variables else name for name in features]
        columns_of_all = columns + len(variables) - credit.absent.shape[1]
        steps = np.append(cells.steps, np.full(len(rows), -1))
        table = pd.DataFrame(
            {
                "row": np.append(cells.rows, rows),
                "time": pd.Series(clock.with_zone(data.times, data.timezone)).reindex(steps).array,
                "variable": pd.Categorical.from_codes(
                    np.append(cells.columns, columns_of_all), [*variables, *labels, WHOLE_ROW]
                ),
                "value": np.append(values, known[rows, columns].astype(np.float32)),
                "importance": np.append(credit.measurements, timeless[rows, columns]),
            }
        ).sort_values("row", kind="stable", ignore_index=True)
        table.insert(1, "id", data.ids[table["row"]])
        return table.assign(target=pd.Categorical(self.targets).take(table["row"].to_numpy()))


def _integrated_gradients(
    members: nn.ModuleList, batch: Batch, factors: Tensor
) -> tuple[np.ndarray, ...]:
    """The credit of the observed values [M], the static features, the summaries and the waits."""
    dense = isinstance(batch.values, Tensor)
    ends = batch.x if dense else batch.sparse.values, batch.static, batch.summaries, batch.waits
    slopes = [torch.zeros_like(end) for end in ends]
    factors = factors.to(batch.static) / (len(members) * _PATH_POINTS)
    for point in range(_PATH_POINTS):
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [(end * ((point + 0.5) / _PATH_POINTS)).requires_grad_() for end in ends]
            values: Tensor | SparseValues
            values = leaves[0] if dense else batch.sparse._replace(values=leaves[0])
            moved = replace(
                batch, values=values, static=leaves[1], summaries=leaves[2], waits=leaves[3]
            )
            output = (torch.stack([member(moved) for member in members]) * factors).sum()
            gradients = torch.autograd.grad(output, leaves, materialize_grads=True)
        torch._foreach_add_(slopes, gradients)
    credit = [(slope * end).cpu().numpy() for slope, end in zip(slopes, ends, strict=True)]
    return credit[0][~ends[0].isnan().cpu().numpy()], *credit[1:]


def _passed_on(
    credit: np.ndarray, meanings: Meanings, data: Sequences
) -> tuple[np.ndarray, np.ndarray]:
    """Shares the summaries' ``credit`` [R, F] among measurements.

    Returns what each measurement gets, [M], and what is left for absent variables, [R, D].
    """
    cells, width = data.measurements(), len(data.column_names)
    pairs = cells.rows * width + cells.columns  # a row's variable
    ages = (data.durations + data.waits)[cells.rows] - data.elapsed()[cells.steps]
    unusual = np.square(cells.values, dtype=float) + _TYPICAL
    rankings = {
        "last": cells.steps,
        "first": -cells.steps,
        "max": cells.values,
        "min": -cells.values,
    }
    rules = pd.Series(meanings.kinds).replace(
        {"since_last": "last", "change": "last", "since_first": "first"}
    )
    rules = rules.where(rules.isin(list(rankings)), "all").to_numpy()

    passed, left = np.zeros(len(pairs)), np.zeros((len(data), width))
    of_variables = meanings.sources >= 0
    for rule, window in sorted(
        set(zip(rules[of_variables], meanings.windows[of_variables], strict=True))
    ):
        features = of_variables & (rules == rule) & (meanings.windows == window)
        by_variable = np.zeros((width, len(data)))
        np.add.at(by_variable, meanings.sources[features], credit[:, features].T)
        amounts = by_variable.T.ravel()
        weights = (ages < window) * (unusual if rule == "all" else 1.0)
        if rule != "all":
            ranks = np.where(ages < window, rankings[rule], -np.inf)
            best = np.full(len(amounts), -np.inf)
            np.maximum.at(best, pairs, ranks)
            weights *= ranks == best[pairs]
        totals = np.bincount(pairs, weights, len(amounts))
        passed += amounts[pairs] * weights / np.maximum(totals[pairs], 1e-12)
        left += np.where(totals > 0, 0, amounts).reshape(left.shape)
    return passed, left
