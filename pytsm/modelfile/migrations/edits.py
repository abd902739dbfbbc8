"""The edits that migrations make to a stored estimator."""

import re
from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]
Migrations = dict[tuple[int, str], Callable[[Fields], None]]


def add_options(model: Fields, **values: Any) -> None:
    """Gives options that are new the values with which the model behaves as it did."""
    for options in (model["options"], model["fitted"]["options_"]):
        options.update(values)


def drop_options(model: Fields, *names: str) -> None:
    for options in (model["options"], model["fitted"]["options_"]):
        for name in names:
            del options[name]


def move_weights(model: Fields, pattern: str, replacement: str) -> None:
    """Renames the weights whose paths match a regular expression."""
    weights = model["weights"]
    model["weights"] = {re.sub(pattern, replacement, path): weights[path] for path in weights}
