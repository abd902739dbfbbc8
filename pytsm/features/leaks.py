"""Notices a label that was left among the inputs."""

import numpy as np
import pandas as pd

from pytsm.data import Panel, names
from pytsm.data.cells import merge_repeats
from pytsm.data.sequences import Sequences

_LEAST_SERIES = 30
_CHUNKS = (128, 1024, 16_384)  # rows are judged in growing chunks, until no input is left
_LAST_STEPS = 256


def refuse_label_inputs(data: Sequences, labels: pd.DataFrame) -> None:
    """Raises if an input has a label's name in whole series, or its last value is the label."""
    variables = data.variables if isinstance(data, Panel) else ()
    inputs = (*variables, *data.static_names)
    features = {names.fold(name.partition("=")[0]) for name in data.static_names}
    features |= set(map(names.fold, variables if data.whole else ()))
    for name, column in labels.items():
        if isinstance(name, str) and names.fold(name) in features:
            raise _leak(name, "has the name of the label")
        if (place := _equal_input(data, len(variables), column)) is not None:
            raise _leak(inputs[place], "equals the label")


def _leak(name: str, fault: str) -> ValueError:
    return ValueError(
        f"the input {name!r} {fault}, so the model would learn to copy it. Leave it out when you "
        "read the data, or set allow_label_input=True if it is really known at prediction time"
    )


def _equal_input(data: Sequences, variables: int, label: pd.Series) -> int | None:
    """An input that matches ``label`` wherever both are known, in enough series of two labels."""
    classes, distinct = pd.factorize(label, sort=True)
    # What an input would hold: the label itself, or for two classes 0 and 1 either way round.
    spellings = [pd.to_numeric(label, errors="coerce").to_numpy(np.float32, na_value=np.nan)]
    if len(distinct) == 2:
        spellings += [classes, 1 - classes]
    width = variables + len(data.static_names)
    matching = np.ones((len(spellings), width), bool)
    known = np.random.default_rng(0).permutation(np.flatnonzero(classes >= 0))
    seen = []
    for chunk in np.split(known, _CHUNKS)[:-1]:
        places, columns, values = _latest(data[chunk], variables)
        for possible, spelling in zip(matching, spellings, strict=True):
            possible[columns[values != spelling[chunk[places]]]] = False
        kept = matching[:, columns].any(0)
        seen.append((chunk[places[kept]], columns[kept]))
        if not matching.any():
            return None
    rows, columns = (np.concatenate(part) for part in zip(*seen, strict=True))
    often = np.bincount(columns, minlength=width) >= _LEAST_SERIES
    for column in np.flatnonzero(matching.any(0) & often):
        own = rows[columns == column]
        if len(np.unique(data.groups[own])) >= _LEAST_SERIES and np.ptp(classes[own]) > 0:
            return int(column)
    return None


def _latest(data: Sequences, variables: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, input and value of each row's last measurements and known static features."""
    static = data.static
    rows, columns = np.nonzero(~np.isnan(static))
    parts = [(rows, columns + variables, static[rows, columns])]
    if variables:
        cells = data.last(_LAST_STEPS).measurements()
        parts.append(merge_repeats(cells.rows, cells.columns, cells.values, variables, "last"))
    rows, columns, values = (np.concatenate(part) for part in zip(*parts, strict=True))
    return rows, columns, values
