"""What all estimators share: options, seeding, devices, an all-or-nothing fit, and saving."""

import copy
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, dataclass_transform

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from torch import Tensor, nn

import pytsm
from pytsm import modelfile
from pytsm.data.aliases import SeriesData
from pytsm.data.sequences import Sequences
from pytsm.estimators.options import Count, Fraction, Names, NonNegative, Positive, check_options
from pytsm.features.scaling import Scaling
from pytsm.modelfile.codec import OwnModule
from pytsm.training import distributed
from pytsm.training.adam import Group
from pytsm.training.inputs import ScaledRows
from pytsm.training.loop import History, train
from pytsm.training.seeding import seeded


def as_device(device: str | torch.device) -> torch.device:
    """Checks that a device exists on this machine."""
    try:
        return torch.empty(0, device=device).device if device != "cuda" else _any_gpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"device {device!r} cannot be used ({reason}); try 'cpu'") from None


def _any_gpu() -> torch.device:
    torch.cuda.init()
    return torch.device("cuda")


@dataclass_transform(kw_only_default=True, eq_default=False)
class _Declared(BaseEstimator):
    """Writes each subclass's keyword-only constructor from its annotated class attributes."""

    def __init_subclass__(cls, **options: Any) -> None:
        if "__init__" not in vars(cls):
            dataclasses.dataclass(cls, eq=False, repr=False, kw_only=True)
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("pytsm.") and cls.__name__ not in pytsm.__all__:
            modelfile.storable(cls.__name__)(cls)  # a user's subclass; ours carry explicit tags


class Estimator(_Declared):
    """A subclass declares its options as class attributes, and defines two methods.

    ``_fit(X, y, rng)`` sets the fitted attributes, whose names end in "_" and which ``save``
    stores. ``_build()`` makes the untrained network from the options and those attributes alone;
    ``_fit`` gets it through ``_start()``, and ``load`` fills it with the saved weights.
    """

    max_epochs: Count = 100
    patience: Count | Literal["auto"] | None = 5
    batch_size: Count = 64
    learning_rate: Positive = 1e-3
    weight_decay: NonNegative = 0.0
    validation_fraction: Fraction = 0.2
    random_state: int | np.random.RandomState | None = None
    device: str | torch.device = "cpu"
    verbose: bool | None = None
    allow_absent: Names = ()
    unknown_categories: Literal["refuse", "ignore"] = "refuse"

    def _fit(self, X: Any, y: Any, rng: np.random.Generator) -> None:
        raise NotImplementedError

    def _build(self) -> nn.Module:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learns from ``X`` afresh. If that fails or is interrupted, the model stays as it was."""
        return self._fit_afresh(X, y)

    def _fit_afresh(self, X: Any, y: Any, **more: Any) -> Self:
        """Runs ``_fit(X, y, rng, **more)`` on a copy, and then becomes that copy.

        The copy is unfitted, unless the estimator has the option ``warm_start`` and it is set.
        """
        check_options(type(self), self.get_params(deep=False))
        fresh = copy.copy(self)
        if not getattr(self, "warm_start", False):
            for name in self._fitted():
                delattr(fresh, name)
        fresh._device = distributed.join(as_device(self.device))
        try:
            seed = int(check_random_state(self.random_state).randint(2**31))
        except ValueError as error:
            raise ValueError(f"random_state must be None or a whole number: {error}") from None
        seed = distributed.gathered(seed)[0]
        with torch.inference_mode(False), seeded(seed, fresh._device):
            fresh._fit(X, y, np.random.default_rng(seed), **more)
        fresh.options_ = self.get_params(deep=False)
        self.__dict__ = fresh.__dict__
        return self

    def _fit_scaling(self, data: Sequences, time_scale: float | None = None) -> Scaling:
        """The scaling of the training data, which must be the same in every process."""
        scaling = Scaling.fit(data, time_scale)
        if distributed.world_size() > 1:
            distributed.require_same((len(data), modelfile.fingerprint(scaling)))
        return scaling

    def _leeway(self) -> dict[str, Any]:
        """The options that say what ``Scaling.match`` accepts. They may be set after ``fit``."""
        leeway = {"allow_absent": self.allow_absent, "unknown_categories": self.unknown_categories}
        check_options(Estimator, leeway)
        return leeway

    def _scaled(self, X: SeriesData, scaling: Scaling) -> ScaledRows:
        """``X`` compared with the training data, matched to it and scaled."""
        return ScaledRows.of(scaling, X, self._device, **self._leeway())

    def _start(self) -> Any:
        """Builds ``network_`` on the device, and returns it."""
        self.network_: Any = self._build().to(self._device, torch.float32)
        return self.network_

    def _train(
        self,
        network: nn.Module,
        loss: Callable[[Any], Tensor],
        batches: Callable[[], Sequence[Any]],
        validate: Callable[[], float] | None = None,
        **settings: Any,
    ) -> History:
        """:func:`train` with this estimator's options, unless ``settings`` overrides them."""
        defaults: dict[str, Any] = {
            "groups": [Group(network.parameters(), self.learning_rate, self.weight_decay)],
            "max_epochs": self.max_epochs,
            "patience": self.patience,
            "verbose": self.verbose,
        }
        return train(network, loss, batches, validate, **defaults | settings)

    def _fitted(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k.endswith("_") and not k.startswith("_")}

    def check_fitted(self) -> None:
        """Raises scikit-learn's ``NotFittedError`` before the first ``fit``."""
        if not self._fitted():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call fit first")

    def to(self, device: str | torch.device) -> Self:
        """Moves the model to a device, in place."""
        self._device: torch.device = as_device(device)
        self.device = device
        if hasattr(self, "network_"):
            self.network_.to(self._device)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the fitted model to the file ``path``, which :func:`pytsm.load` reads."""
        self.check_fitted()
        modelfile.save(self, path)

    def stored_state(self) -> dict[str, Any]:
        """What ``save`` stores. Extend it and ``restore_state`` to store anything else."""
        fitted = self._fitted()
        # The network was built from the options as they were then, whatever set_params did since.
        fitted["options_"] = _portable(self.options_)
        weights = fitted.pop("network_").state_dict()
        options = _portable(self.get_params(deep=False))
        return {"options": options, "fitted": fitted, "weights": dict(weights)}

    def restore_state(self, state: dict[str, Any]) -> None:
        """Makes a new estimator into the one that stored this ``state``, on the CPU."""
        # A missing option would take today's default, which need not be what the model used.
        for options in (state["options"], state["fitted"]["options_"]):
            if missing := set(self.get_params(deep=False)) - {"device", "random_state", *options}:
                raise ValueError(f"the file lacks the options {sorted(missing)}")
        self.__dict__.update(state["fitted"])
        self.set_params(**self.options_).to("cpu")
        with seeded(0, self._device):
            self._start().eval().load_state_dict(state["weights"])
        self.set_params(**state["options"]).to("cpu")


def _portable(options: dict[str, Any]) -> dict[str, Any]:
    """The options without those that mean nothing in another process, and without code."""
    return {
        name: OwnModule(type(value).__name__) if isinstance(value, nn.Module) else value
        for name, value in options.items()
        if name != "device" and not isinstance(value, np.random.RandomState)
    }
