"""GAINImputer: fills the gaps in tables and in series."""

import contextlib
import itertools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from torch import Tensor

from pytsm.data import Panel, names
from pytsm.data.cells import offsets_of
from pytsm.estimators.base import Estimator
from pytsm.estimators.gain import gaussian
from pytsm.estimators.gain.calibration import Calibration
from pytsm.estimators.gain.columns import Columns
from pytsm.estimators.gain.series import Steps
from pytsm.estimators.gain.settings import default_settings, fast_products, trapezoid
from pytsm.estimators.gain.tables import Rows
from pytsm.estimators.options import Count, Fraction, NonNegative, Positive, Rule, whole
from pytsm.features.scaling import Scaling
from pytsm.missingness.grid import Grid
from pytsm.missingness.hiding import pick
from pytsm.modelfile import fingerprint, storable
from pytsm.nn.gain import GAIN
from pytsm.nn.gain_generators import Generator, TableGenerator
from pytsm.nn.gain_series import SeriesGenerator
from pytsm.training import distributed
from pytsm.training.adam import Group

Names = Annotated[
    tuple[str, ...],
    Rule("a list of column names or positions", lambda v: np.ndim(v) == 1 or isinstance(v, str)),
]
_BLOCK_STEPS, _HELD_BLOCKS = 1024, 32
_PART_CELLS = 1 << 20  # filled at a time
_KNOT_ROWS = 20_000


@storable("GAINImputer")
class GAINImputer(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """Fills the gaps in an array, a data frame or a Panel, and leaves all else as it was.

    Args:
        variant: ``"masked"`` learns to predict observed cells that are hidden from it, uses time
            on a Panel, and is blended with a simple fill where held-out cells favour that.
            ``"paper"`` and ``"code"`` are GAIN as its paper and its authors' code have it.
        categorical: Columns that hold classes, beyond those of text, boolean or category dtype.
        integer: Columns that are filled with whole numbers, beyond those of an integer dtype.
        ignore: Columns that are neither used nor filled.
        adversarial: Whether a discriminator takes part.
        hide_rate: The share of observed cells that each training step hides and scores.
        hint_rate: For ``"code"``, the share of observed cells that the hint confirms.
        alpha: The weight of the reconstruction loss against the adversarial one.
        steps_per_epoch: Batches between two checks on the held-out cells.
        batch_size: Rows of a table, or steps of series.
        validation_fraction: The share of each column's cells, up to a few hundred, to hold out.

    Options that are None follow from the variant and the size of the data; see ``settings_``.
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

    def __sklearn_tags__(self) -> Any:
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

    def _fit(self, X: Any, y: Any, rng: np.random.Generator) -> None:
        grid = Grid(X)
        masked = self.variant == "masked"
        timed = masked and grid.panel is not None
        self.settings_: dict[str, Any] = self._settings(grid.frame.shape, timed)
        self.n_features_in_ = len(grid.names)
        if grid.named:
            self.feature_names_in_ = np.array(grid.names, object)
        declared = {name: getattr(self, name) for name in ("categorical", "integer", "ignore")}
        self.columns_: Columns = Columns.fit(
            grid, "standard" if timed else "equal_ranges" if masked else "unit_range", **declared
        )
        ignored = np.append(self.columns_.places, grid.places(self.ignore, "ignore"))
        self.unmodelled_ = np.setdiff1d(np.arange(len(grid.names)), ignored)
        self.scaling_: Scaling | None = None
        if timed and grid.panel is not None:
            self.scaling_ = replace(
                self._fit_scaling(grid.panel), variables=()
            )  # Columns scales them
        x = self.columns_.encode(grid)
        x[self.columns_.unusual(x)] = np.nan  # wild values teach nothing
        if distributed.world_size() > 1:
            distributed.require_same((len(x), fingerprint(self.columns_)))
        self.gaussian_: gaussian.Gaussian | None = None
        self._start()

        held = self._hold_out(x, grid, rng)
        wanted = np.asarray(held.any(1))
        shown = self._view(np.where(held, np.nan, x), grid.panel)
        truth = np.where(held[wanted], x[wanted], np.nan)
        categorical, numeric = list(self.columns_.classes), self.columns_.numeric

        def validate() -> float:
            misses = np.abs(shown.predict(wanted).value - truth)
            misses[:, categorical] = np.sign(misses[:, categorical])
            return float(np.mean(misses[held[wanted]]))

        if self.settings_["validation_fraction"] and len(truth):
            self._learn(shown, validate, rng)
        else:
            self._learn(self._view(x, grid.panel), None, rng)
        if masked and isinstance(shown, Rows) and 1 < len(numeric) <= gaussian.MAX_COLUMNS:
            shown.gaussian, self.gaussian_ = gaussian.fit(x[:, numeric], held[:, numeric], rng)
        truth[:, categorical] = np.nan
        self.calibration_: Calibration = Calibration.fit(
            truth, shown.predict(wanted), shown.simple(wanted), robust=timed
        )

    def _hold_out(self, x: np.ndarray, grid: Grid, rng: np.random.Generator) -> np.ndarray:
        """The cells that choose the epoch and calibrate. Without validation they only calibrate."""
        seen, scores = ~np.isnan(x), rng.random(x.shape, np.float32)
        pool = np.ones(len(x), bool)
        most = np.clip(6000 // x.shape[1], 100, 150)  # in each column
        if self.scaling_ is not None:  # a check runs whole series, so the cells lie in a few
            blocks = np.arange(len(x)) // _BLOCK_STEPS
            pool, most = rng.permutation(blocks[-1] + 1)[blocks] < _HELD_BLOCKS, 3 * most
        counts = (self.settings_["validation_fraction"] or 0.1) * seen[pool].sum(0)
        return pick(grid, scores + pool[:, None], seen, np.minimum(counts, most).astype(int))

    def _learn(
        self, data: Any, validate: Callable[[], float] | None, rng: np.random.Generator
    ) -> None:
        network, settings = self.network_, self.settings_
        if isinstance(network.generator, TableGenerator):
            (sample,) = data.tensors(rng.permutation(len(data.x))[:_KNOT_ROWS])
            network.generator.place_knots(network.slots.expand(sample))
        masked = self.variant == "masked"

        def loss(batch: Any) -> Tensor:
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

    def _view(self, x: np.ndarray, panel: Panel | None) -> Rows | Steps:
        if self.scaling_ is None or panel is None:
            return Rows(x, self.columns_, self.network_, self.gaussian_)
        return Steps(x, self.columns_, self.network_, panel, self.scaling_)

    def _prepare(self, X: Any) -> Grid:
        """``X`` with its columns in the order of training."""
        self._check_fitted()
        fitted = getattr(self, "feature_names_in_", None)
        grid = Grid(X) if fitted is None else Grid(X).arranged(fitted)
        if self.scaling_ is not None and grid.panel is None:
            raise TypeError("the imputer was fitted on series; pass a Panel or an [N, T, D] array")
        by_name = grid.named and fitted is not None
        if not by_name and len(grid.names) != self.n_features_in_:
            raise ValueError(
                f"X has {len(grid.names)} features, but GAINImputer is expecting "
                f"{self.n_features_in_} features as input"
            )
        if len(left := self.unmodelled_[grid.missing[:, self.unmodelled_].any(0)]):
            warnings.warn(
                f"the columns {names.preview(grid.names[place] for place in left)} keep their "
                "gaps: in training they were empty, or held neither numbers nor repeating classes",
                stacklevel=3,
            )
        return grid

    def _fill(self, grid: Grid, rng: np.random.Generator | None) -> Any:
        """Works through parts of whole rows or series, which bounds the memory."""
        columns, x = self.columns_, self.columns_.encode(grid)
        panel = None if self.scaling_ is None else grid.panel
        offsets = np.arange(len(x) + 1) if panel is None else offsets_of(panel.lengths)
        cuts = np.searchsorted(offsets, np.arange(0, len(x), max(_PART_CELLS // x.shape[1], 1)))
        values = np.empty(x.shape)
        for first, stop in itertools.pairwise(np.unique([*cuts, len(offsets) - 1])):
            part = slice(offsets[first], offsets[stop])
            view = self._view(x[part], None if panel is None else panel[first:stop])
            values[part] = view.fill(self.calibration_, rng)
        return grid.filled(columns.places, values, columns.classes)

    def transform(self, X: Any) -> Any:
        """A copy of ``X``, of the same type, with the best guess in each gap."""
        return self._fill(self._prepare(X), None)

    def sample(self, X: Any, n_draws: int = 5, random_state: int | None = None) -> list[Any]:
        """Copies of ``X`` with plausible values drawn for the gaps, for multiple imputation."""
        if not whole(n_draws) or n_draws < 1:
            raise ValueError(f"n_draws must be a whole number from 1, not {n_draws!r}")
        grid, rng = self._prepare(X), np.random.default_rng(random_state)
        return [self._fill(grid, rng) for _ in range(n_draws)]
