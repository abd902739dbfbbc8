"""Summarizer: the models' summary features as a named table, for any other model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from pytsm.data import Visits, clock, names
from pytsm.data.aliases import SeriesData
from pytsm.data.panel import as_panel
from pytsm.data.sequences import Sequences
from pytsm.estimators.options import Count, Rule, Whole, check_options, number
from pytsm.features.scaling import match_variables, refuse_other_clock
from pytsm.features.static import match_static
from pytsm.features.summaries import KINDS, USUAL_SHAPES, Summaries
from pytsm.ops.filters import BANK_WIDTH
from pytsm.ops.running import MOST_WINDOWS
from pytsm.training.pasts import Pasts


def _are_statistics(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(kind in KINDS for kind in value)


def _are_windows(value: Any) -> bool:
    if not isinstance(value, list | tuple) or len(value) > MOST_WINDOWS:
        return False
    return all(number(span) or isinstance(span, clock.Duration) for span in value)


Statistics = Annotated[Sequence[str], Rule(f"a list from {', '.join(KINDS)}", _are_statistics)]
Windows = Annotated[
    Sequence[float | clock.Duration],
    Rule(f"a list of at most {MOST_WINDOWS} numbers or durations such as '6h'", _are_windows),
]


@dataclass(eq=False, repr=False, kw_only=True)
class Summarizer(TransformerMixin, BaseEstimator):
    """Describes each row by a line of named features, from nothing later than the row's time.

    Args:
        statistics: What to compute of each variable. By default it is all of ``count``, ``last``,
            ``since_last``, ``mean``, ``min``, ``max``, ``first``, ``change``, ``std``, ``trend``
            and ``since_first``, and for each window ``window_count``, ``window_mean``,
            ``window_min``, ``window_max`` and ``window_mean_before``. Codes get only counts and
            times.
        windows: How far back each window reaches from a row's time: numbers in the data's unit,
            or durations such as ``"6h"``. By default, an eighth and a half of a typical row.
        shapes: How many shape features dense series get, in multiples of 64. With ``"auto"`` it is
            1,024, or none for rows that share a past, such as those of ``each_step``.
        max_statistics: The limit for all variables together. Beyond it, the variables that few
            rows have get fewer statistics, or none.

    Example:
        >>> table = pytsm.Summarizer(windows=[6, 24]).fit_transform(panel.each_step())
    """

    statistics: Statistics = KINDS
    windows: Windows | None = None
    shapes: Whole | Literal["auto"] = "auto"
    max_statistics: Count = 4096

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        tags.input_tags.two_d_array = False
        return tags

    def fit(self, X: SeriesData, y: object = None) -> Self:
        """Chooses the features.

        Args:
            X: A Panel, Visits, or an [N, T, D] array in which NaN marks a missing value.
            y: Not used. It lets the Summarizer stand in a scikit-learn pipeline.

        Returns:
            The fitted Summarizer itself.

        Example:
            >>> summarizer = pytsm.Summarizer().fit(past)
        """
        check_options(type(self), self.get_params(deep=False))
        data = X if isinstance(X, Sequences) else as_panel(X)
        if not data.lengths.any():
            raise ValueError("X has no steps to learn from")
        if self.shapes == "auto":
            shapes = 0 if Pasts.of(data) else USUAL_SHAPES
        elif (shapes := self.shapes) % BANK_WIDTH:
            raise ValueError(f"shapes must be a multiple of {BANK_WIDTH}, not {shapes}")
        spans = None
        if self.windows is not None:
            ticks = {clock.duration_ticks(span, data.starts, "windows") for span in self.windows}
            spans = [span / data.storage.ticks_per_unit for span in sorted(ticks)]
        summaries = Summaries.fit(data, self.statistics, spans, self.max_statistics, shapes)
        self.feature_names_ = names.distinct(
            [*summaries.names, *data.static_names], "the table of features"
        )
        self.summaries_, self.static_names_ = summaries, data.static_names
        self.takes_visits_ = isinstance(data, Visits)
        return self

    def transform(self, X: SeriesData) -> pd.DataFrame:
        """Computes the features. Variables are matched by name.

        Args:
            X: Rows like those that ``fit`` took.

        Returns:
            A float32 table with a line for each row, indexed by ``id``, and by ``time`` too if the
            rows have prediction times. The columns are the statistics, such as ``HR_max_6h``, the
            row's duration, steps and wait, the shapes, and the static features. A statistic is NaN
            where a row has too few measurements for it. Times are in the data's unit, which is
            seconds for datetimes.

        Example:
            >>> table = summarizer.transform(new)
        """
        check_is_fitted(self)
        data: Sequences
        if not self.takes_visits_:
            data = match_variables(X, self.summaries_.variables)
        elif isinstance(X, Visits):
            data = X.select(self.summaries_.variables)
        else:
            raise TypeError(f"the Summarizer was fitted on Visits, and X is {type(X).__name__}")
        refuse_other_clock(data, self.summaries_.has_datetimes)
        static = match_static(data, self.static_names_, refuse_unknown=True).static
        index = pd.Index(data.ids, name="id")
        if data.prediction_times is not None:
            times = clock.with_zone(data.prediction_times, data.timezone)
            index = pd.MultiIndex.from_arrays([index, times], names=["id", "time"])
        features = self.summaries_.transform(data, static)
        return pd.DataFrame(features, index, self.feature_names_, copy=False)

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """The names of the columns that ``transform`` gives.

        Args:
            input_features: Not used. scikit-learn's pipelines pass it.

        Returns:
            An array of text.

        Example:
            >>> summarizer.get_feature_names_out()[:3]
        """
        check_is_fitted(self)
        return np.array(self.feature_names_, object)
