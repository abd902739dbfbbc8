"""GAINImputer: fills the gaps in tables and in series."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import sklearn
import torch
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from torch import Tensor

from pytsm.data import Panel, names
from pytsm.data.cells import from_observed, offsets_of
from pytsm.estimators.base import Estimator
from pytsm.estimators.gain import gaussian
from pytsm.estimators.gain.calibration import Calibration, Prediction
from pytsm.estimators.gain.classes import spelled_like
from pytsm.estimators.gain.columns import Columns, Scale
from pytsm.estimators.gain.held_out import CellList, hide_variables, hold_out
from pytsm.estimators.gain.output import CONTAINERS, Fillable, in_container
from pytsm.estimators.gain.series import SeriesFiller
from pytsm.estimators.gain.settings import default_settings, trapezoid
from pytsm.estimators.gain.tables import TableFiller
from pytsm.estimators.options import Count, Fraction, NonNegative, Positive, Rule, whole
from pytsm.features.profile import Ranges
from pytsm.features.scaling import Scaling
from pytsm.missingness.table import TableView
from pytsm.modelfile import fingerprint, storable
from pytsm.nn.gain import GAIN
from pytsm.nn.gain_generators import Generator, TableGenerator
from pytsm.nn.gain_series import SeriesGenerator
from pytsm.nn.precision import fast_products
from pytsm.training import distributed
from pytsm.training.adam import Group
from pytsm.training.pasts import longest_of_each_past

Names = Annotated[
    tuple[str, ...],
    Rule("a list of column names or positions", lambda v: np.ndim(v) == 1 or isinstance(v, str)),
]
_PART_CELLS = 1 << 20  # filled at a time
_KNOT_ROWS = 20_000
_COMPARED_ROWS = 256


@storable("GAINImputer")
class GAINImputer(OneToOneFeatureMixin, TransformerMixin, Estimator, auto_wrap_output_keys=None):
    """Fills the gaps in an array, a data frame or a Panel, and leaves all else as it was.

    Args:
        variant: ``"masked"`` learns to predict observed cells that are hidden from it. It uses time
            on a Panel, and is blended with a simple fill where held-out cells favour that.
            ``"paper"`` and ``"code"`` are GAIN as its paper and its authors' code have it.
        categorical: Columns that hold classes, beyond those of text, boolean or category dtype.
        integer: Columns that are filled with whole numbers, beyond those of an integer dtype.
        ignore: Columns that are neither used nor filled.
        hidden_size: The width of the generator's layers.
        dropout: The rate within the generator, for ``"masked"``.
        adversarial: Whether a discriminator takes part.
        hide_rate: The share of observed cells that each training step hides and scores.
        hint_rate: For ``"code"``, the share of observed cells that the hint confirms.
        alpha: The weight of the reconstruction loss against the adversarial one.
        steps_per_epoch: The number of batches between two checks on the held-out cells.
        batch_size: Rows of a table, or steps of series.
        validation_fraction: The share of each column's cells, up to a few hundred, to hold out.

    Options that are None follow from the variant and the size of the data; see ``settings_``.

    Example:
        >>> filled = pytsm.GAINImputer().fit_transform(table)
    """

    variant: Literal["masked", "paper", "code"] = "masked"
    categorical: Names = ()
    integer: Names = ()
    ignore: Names = ()
    hidden_size: Count | None = None
    dropout: Fraction | None = None
    adversarial: bool | None = None
    hide_rate: Fraction | None = None
    hint_rate: Fraction = 0.9
    alpha: Positive = 100.0
    max_epochs: Count = 10
    steps_per_epoch: Count | None = None
    patience: Count | None = None
    batch_size: Count | None = None  # type: ignore[assignment]
    learning_rate: Positive | None = None  # type: ignore[assignment]
    weight_decay: NonNegative | None = None  # type: ignore[assignment]
    validation_fraction: Fraction | None = None  # type: ignore[assignment]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _settings(self, shape: tuple[int, int], timed: bool) -> dict[str, Any]:
        """The options, with a value for each that is None."""
        settings = default_settings(*shape, self.variant, timed)
        given = {name: getattr(self, name, None) for name in settings}
        settings |= {name: value for name, value in given.items() if value is not None}
        if self.variant == "masked" and not settings["hide_rate"]:
            raise ValueError("hide_rate must be above 0 for variant='masked'")
        if self.variant != "masked" and settings["dropout"]:
            raise ValueError("dropout belongs to variant='masked'; leave it out")
        return settings

    def _build(self) -> GAIN:
        categories, settings = self.columns_.categories, self.settings_
        slots, width = sum(max(count, 1) for count in categories), settings["hidden_size"]
        generator: Generator | None = None
        if self.scaling_ is not None:
            generator = SeriesGenerator(
                slots, width, self.scaling_.static_size, settings["dropout"]
            )
        elif self.variant == "masked":
            generator = TableGenerator(slots, width, settings["n_knots"], settings["dropout"])
        return GAIN(
            len(categories),
            categories=categories,
            generator=generator,
            hidden_size=width,
            hint="code" if self.variant == "code" else "paper",
            hint_rate=self.hint_rate,
            alpha=self.alpha,
            hide_rate=settings["hide_rate"],
            adversarial=settings["adversarial"],
        )

    def _fit(self, X: Fillable, y: object, rng: np.random.Generator) -> None:
        view = TableView(longest_of_each_past(X) if isinstance(X, Panel) else X)
        masked = self.variant == "masked"
        timed = masked and view.panel is not None
        self.settings_: dict[str, Any] = self._settings((len(view), len(view.names)), timed)
        self._describe(view, timed)
        self.gaussian_: gaussian.Gaussian | None = None
        self._start()

        # Without validation, the held cells are trained on too, and only calibrate.
        share = self.settings_["validation_fraction"]
        cells, is_held = hold_out(view, self.columns_, share or 0.1, timed, rng)
        held, shown = cells.take(is_held).by_row(), self._filler_of(cells.take(~is_held), view)
        is_class = np.isin(held.columns, list(self.columns_.classes))

        checks: list[Prediction] = []  # of the held cells, after each epoch

        def validate() -> float:
            checks.append(shown.predict_cells(held))
            misses = np.abs(checks[-1].value - held.values)
            return float(np.where(is_class, misses > 0, misses).mean())

        if share and is_held.any():
            self._learn(shown, validate, rng)
        else:
            self._learn(self._filler_of(cells, view), None, rng)
        numeric = self.columns_.numeric
        if masked and isinstance(shown, TableFiller) and 1 < len(numeric) <= gaussian.MAX_COLUMNS:
            x, hidden = cells.dense(shown.x.shape)[:, numeric], np.isnan(shown.x[:, numeric])
            without_held, self.gaussian_ = gaussian.fit(x, hidden & ~np.isnan(x), rng)
            shown = replace(shown, gaussian=without_held)
        predicted = checks[self.history_.best_epoch] if checks else shown.predict_cells(held)
        self.calibration_: Calibration = Calibration.fit(
            self.columns_, held, predicted, shown.simple_cells(held), timed, rng
        )
        if timed:
            left, absent = hide_variables(view, cells, rng)
            predicted = self._filler_of(left, view).predict_cells(absent)
            self.calibration_ = self.calibration_.with_absent(self.columns_, absent, predicted, rng)

    def _describe(self, view: TableView, timed: bool) -> None:
        """Fits all that is known of the data before training: names, kinds and scales."""
        self.n_features_in_ = len(view.names)
        if view.named:
            self.feature_names_in_ = np.array(view.names, object)
        scale: Scale = "unit_range"
        if self.variant == "masked":
            scale = "standard" if timed else "equal_ranges"
        declared = {name: getattr(self, name) for name in ("categorical", "integer", "ignore")}
        self.columns_: Columns = Columns.fit(view, scale, declared)
        ignored = np.append(self.columns_.places, view.places(self.ignore, "ignore"))
        self.unmodelled_ = np.setdiff1d(np.arange(len(view.names)), ignored)
        self.scaling_: Scaling | None = None
        self.ranges_: Ranges | None = None  # of a table's columns; for series, scaling_ has them
        if timed and view.panel is not None:
            self.scaling_ = self._fit_scaling(view.panel.select(self._modelled(view)))
        else:
            numbers = self.columns_.places[self.columns_.numeric]
            self.ranges_ = Ranges.fit([np.sort(view.observed_numbers(at)[1]) for at in numbers])
        if distributed.world_size() > 1:
            distributed.require_same((len(view), fingerprint(self.columns_)))

    def _modelled(self, view: TableView) -> list[str]:
        """The names that the modelled columns have in ``view``."""
        return [view.names[place] for place in self.columns_.places]

    def _learn(
        self,
        data: TableFiller | SeriesFiller,
        validate: Callable[[], float] | None,
        rng: np.random.Generator,
    ) -> None:
        network, settings = self.network_, self.settings_
        if isinstance(data, TableFiller) and isinstance(network.generator, TableGenerator):
            sample = torch.from_numpy(data.x[rng.permutation(len(data.x))[:_KNOT_ROWS]])
            network.generator.place_knots(network.slots.expand(sample.to(self._device)))
        masked = self.variant == "masked"

        def loss(batch: Any) -> Tensor:  # one of data.batches
            with fast_products(self._device) if masked else contextlib.nullcontext():
                return network.losses(*data.tensors(batch)).total

        betas = (0.9, 0.99) if masked else (0.9, 0.999)
        group = Group(
            network.parameters(), settings["learning_rate"], settings["weight_decay"], betas
        )
        self.history_ = self._train(
            network,
            loss,
            lambda: data.batches(settings["steps_per_epoch"], settings["batch_size"], rng),
            validate,
            groups=[group],
            schedule=trapezoid if masked else None,
        )

    def _filler_of(self, cells: CellList, view: TableView) -> TableFiller | SeriesFiller:
        """A filler of the training data that sees only these of its cells."""
        shape = len(view), len(self.columns_.places)
        if self.scaling_ is None or view.panel is None:
            return TableFiller(cells.dense(shape), self.columns_, self.network_, None)
        encoded = view.panel.with_cells(
            from_observed(*cells.by_row(), *shape), self._modelled(view)
        )
        return SeriesFiller(encoded, self.columns_, self.network_, self.scaling_)

    def _prepare(self, X: Fillable) -> TableView:
        """``X`` with its columns in the order of training."""
        self.check_fitted()
        fitted = getattr(self, "feature_names_in_", None)
        view = TableView(X) if fitted is None else TableView(X).arranged(fitted)
        if self.scaling_ is not None and view.panel is None:
            raise TypeError("the imputer was fitted on series; pass a Panel or an [N, T, D] array")
        by_name = view.named and fitted is not None
        if not by_name and len(view.names) != self.n_features_in_:
            raise ValueError(
                f"X has {len(view.names)} features, but GAINImputer is expecting "
                f"{self.n_features_in_} features as input"
            )
        left = [place for place in self.unmodelled_ if view.missing[:, place].any()]
        if left:
            warnings.warn(
                f"the columns {names.preview(view.names[place] for place in left)} keep their "
                "gaps: in training they were empty, held ids, or held neither numbers nor "
                "repeating classes",
                stacklevel=3,
            )
        if self.scaling_ is not None:
            given = X.variables if by_name and isinstance(X, Panel) else self.scaling_.variables
            self._compare_series(view, given, self.scaling_)
        return view

    def _compare_series(self, view: TableView, given: tuple[str, ...], scaling: Scaling) -> None:
        """Compares new series with those of training. ``given`` are the variables that X had.

        To fill a variable that X has, however empty it is, is what the caller asks for. So only
        a variable that X lacks altogether can be refused as absent.
        """
        panel, leeway = view.panel, self._leeway()
        assert panel is not None
        allowed = set(names.distinct(leeway["allow_absent"], "allow_absent"))
        if variables := scaling.variables:  # a file of format 1 remembers none here
            # The columns stand in the order of training, under any spelling or an array's names.
            panel = replace(panel.select(self._modelled(view)), variables=variables)
            allowed.update(np.array(variables)[names.positions(variables, given) >= 0].tolist())
        scaling.match(panel, list(allowed), leeway["unknown_categories"])

    def _compare_table(self, view: TableView, numbers: np.ndarray) -> None:
        """Warns of the numeric columns, given as ``numbers``, that seem to be in another unit."""
        if self.ranges_ is not None:
            sample = numbers[:: 1 + len(numbers) // _COMPARED_ROWS]
            rows, columns = np.nonzero(~np.isnan(sample))
            labels = [view.names[place] for place in self.columns_.places[self.columns_.numeric]]
            self.ranges_.warn_of_other_units(labels, rows, columns, sample[rows, columns])

    def _filled_parts(
        self, view: TableView, rng: np.random.Generator | None
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Some whole rows or series at a time, which bounds the memory, and their fills."""
        columns, scaling = self.columns_, self.scaling_
        panel = None if scaling is None else view.panel
        offsets = np.arange(len(view) + 1) if panel is None else offsets_of(panel.lengths)
        size = max(_PART_CELLS // len(columns.places), 1)
        cuts = np.searchsorted(offsets, np.arange(0, len(view), size))
        for first, stop in itertools.pairwise(np.unique([*cuts, len(offsets) - 1])):
            rows = slice(offsets[first], offsets[stop])
            numbers = view.numbers(columns.places[columns.numeric], rows)
            x = columns.encode(view, rows, numbers)
            filler: TableFiller | SeriesFiller
            if panel is None or scaling is None:
                self._compare_table(view, numbers)
                filler = TableFiller(columns.tame(x), columns, self.network_, self.gaussian_)
            else:
                encoded = panel[first:stop].with_values(x, self._modelled(view))
                filler = SeriesFiller(encoded, columns, self.network_, scaling)
            yield rows, filler.fill(self.calibration_, rng)

    def _fill(self, view: TableView, rng: np.random.Generator | None) -> Fillable:
        places, classes = self.columns_.places, {}
        for at, labels in self.columns_.classes.items():
            classes[at] = spelled_like(labels, view.observed(places[at])[1], view.names[places[at]])
        filled = view.filled(places, self._filled_parts(view, rng), classes)
        if isinstance(filled, Panel) and self.scaling_ is not None:
            return replace(filled, filled_from_future=True)
        return filled

    def set_output(self, *, transform: str | None = None) -> Self:
        """Chooses the container of filled tables, as scikit-learn's transformers do.

        Args:
            transform: ``"pandas"``, ``"polars"``, or ``"default"`` for the container of the input.
                A pandas result then has the columns of ``get_feature_names_out()``. Series are
                not tables, and always come back as they came.
        """
        if transform is not None:
            if transform not in CONTAINERS:
                raise ValueError(f"transform must be one of {CONTAINERS}, not {transform!r}")
            self._sklearn_output_config = {"transform": transform}  # the name that clone copies
        return self

    def transform(self, X: Fillable) -> Fillable:
        """A copy of ``X``, of the same type, with the best guess in each gap."""
        view = self._prepare(X)
        filled = self._fill(view, None)
        chosen = getattr(self, "_sklearn_output_config", {}).get("transform")
        container = chosen or sklearn.get_config()["transform_output"]
        if view.panel is not None or (chosen is None and container == "default"):
            return filled
        return in_container(filled, container, self.get_feature_names_out())

    def fit_transform(self, X: Fillable, y: object = None) -> Fillable:
        """Learns from ``X``, and fills it."""
        return self.fit(X, y).transform(X)

    def sample(
        self, X: Fillable, n_draws: int = 5, random_state: int | None = None
    ) -> list[Fillable]:
        """Draws plausible values for the gaps, for multiple imputation.

        Args:
            X: Data like that which ``fit`` took.
            n_draws: How many filled copies to make.
            random_state: The same number gives the same draws.

        Returns:
            A list of copies of ``X``, each with other values in its gaps.

        Example:
            >>> means = [copy["dose"].mean() for copy in imputer.sample(table, 20)]
        """
        if not whole(n_draws) or n_draws < 1:
            raise ValueError(f"n_draws must be a whole number from 1, not {n_draws!r}")
        view, rng = self._prepare(X), np.random.default_rng(random_state)
        return [self._fill(view, rng) for _ in range(n_draws)]
