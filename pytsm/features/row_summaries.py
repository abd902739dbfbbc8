"""A model's summaries of each row, and the form in which its networks read them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from pytsm.data import Panel
from pytsm.data.sequences import Sequences
from pytsm.features.scaling import RobustScaler, Scaling
from pytsm.features.summaries import ROW_FEATURES, Summaries
from pytsm.modelfile import storable
from pytsm.nn.summary import summarize
from pytsm.ops.running import OVERALL, WINDOWED

_SAMPLE_ROWS = 4096


@storable("RowSummaries")
@dataclass(frozen=True)
class RowSummaries:
    """Running summaries, with the scaling that brings each of them near 1."""

    summaries: Summaries
    scaler: RobustScaler

    @classmethod
    def fit(cls, data: Sequences, scaling: Scaling) -> Self:
        """From matched and scaled training data."""
        summaries = Summaries.fit(data, scaling, most_shapes=0)
        sample = summaries.transform(
            data[np.random.default_rng(0).permutation(len(data))[:_SAMPLE_ROWS]]
        )
        return cls(summaries, RobustScaler.fit([column[column == column] for column in sample.T]))

    @property
    def width(self) -> int:
        """Of what :meth:`for_network` gives."""
        return self.summaries.width

    def for_network(self, data: Sequences) -> np.ndarray:
        """float32 [rows, width], without NaN."""
        return np.nan_to_num(self.scaler.transform(self.summaries.transform(data)), copy=False)

    def meanings(self) -> "Meanings":
        """What each feature of :meth:`for_network`, and of ``summaries``, is made from."""
        summaries = self.summaries
        kinds = np.array(OVERALL + WINDOWED * len(summaries.windows))[summaries.statistics]
        windows = np.append([np.inf] * len(OVERALL), summaries.windows.repeat(len(WINDOWED)))
        windows = np.where(kinds == "mean_before", np.inf, windows[summaries.statistics])
        whole_row = np.full(len(ROW_FEATURES), np.inf)
        return Meanings(
            summaries.sources, np.append(kinds, ROW_FEATURES), np.append(windows, whole_row)
        )


@dataclass(frozen=True)
class Meanings:
    """For each feature, the measurements that it describes."""

    sources: np.ndarray  # int64 [F]: its variable, or -1 for the whole row
    kinds: np.ndarray  # str [F]: its statistic, such as "last" or "max"
    windows: np.ndarray  # float64 [F]: how far back from the prediction time it looks


@storable("SevenSummaries")
@dataclass(frozen=True)
class SevenSummaries:
    """The seven statistics of each variable that a GRUDClassifier saved by 0.1.0 was trained on."""

    variables: int

    @property
    def width(self) -> int:
        return 7 * self.variables

    def for_network(self, data: Sequences) -> np.ndarray:
        assert isinstance(data, Panel)
        rows = data.batch()
        return (
            summarize(torch.from_numpy(rows.x), torch.from_numpy(rows.lengths)).flatten(1).numpy()
        )

    def meanings(self) -> Meanings:
        kinds = np.repeat(["mean", "last", "min", "max", "std", "std", "count"], self.variables)
        return Meanings(np.tile(np.arange(self.variables), 7), kinds, np.full(self.width, np.inf))
