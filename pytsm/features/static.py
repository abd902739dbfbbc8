"""Brings new static features to the form that they had in training.

A number is one column. A category is a column of 0 and 1 for each class, named ``feature=class``.
Files do not say which of the two a feature is, so the same feature can arrive as either.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pytsm.data import names
from pytsm.data.sequences import Sequences


def match_static(data: Sequences, fitted: tuple[str, ...], refuse_unknown: bool) -> Sequences:
    """``data`` with the ``fitted`` static columns. A new class is refused, or else unknown."""
    if data.static_names == fitted:
        return data
    wanted, given = _by_feature(fitted), _by_feature(data.static_names)
    places = names.positions(wanted, list(given))
    if np.any(places < 0):
        absent = np.array(list(wanted), object)[places < 0]
        raise ValueError(
            f"X lacks the static features {names.preview(absent)}, which the model was fitted "
            "on; add them, with NaN where they are unknown"
        )
    static, sources = data.static, list(given.values())
    matched = np.empty((len(data), len(fitted)), np.float32)
    for (feature, columns), place in zip(wanted.items(), places, strict=True):
        source = sources[place]
        values, classes = static[:, source], _classes(data.static_names, source)
        if known := _classes(fitted, columns):
            matched[:, columns] = _as_classes(feature, values, classes, known, refuse_unknown)
        else:
            matched[:, columns] = _as_number(feature, values, classes)
    return data.with_static(matched, fitted)


def with_absent_codes(data: Sequences, flags: Sequence[str]) -> Sequences:
    """Adds as 0 those of ``flags`` that are static MEDS codes, and that no series here has.

    A file of women has ``GENDER//F``, and no trace of ``GENDER//M``.
    """
    families = tuple(name.partition("//")[0] + "//" for name in data.static_names if "//" in name)
    absent = [name for name in flags if name.startswith(families) and name not in data.static_names]
    if not absent:
        return data
    static = np.pad(data.static, [(0, 0), (0, len(absent))])
    return data.with_static(static, (*data.static_names, *absent))


def _by_feature(columns: Sequence[str]) -> dict[str, list[int]]:
    """Where each feature's columns stand. A comparison such as ``age>=65`` is a plain name."""
    features: dict[str, list[int]] = {}
    for place, name in enumerate(columns):
        feature = name.partition("=")[0]
        features.setdefault(name if feature.endswith(("<", ">", "!")) else feature, []).append(
            place
        )
    return features


def _classes(columns: Sequence[str], places: list[int]) -> list[str]:
    """The classes of one feature's columns; none for a number."""
    parts = [columns[place].partition("=") for place in places]
    return [label for feature, sign, label in parts if sign and feature[-1:] not in ("<", ">", "!")]


def _numbers(classes: list[str]) -> np.ndarray:
    """Each class as a number, or NaN. A file's true and false are read as 1 and 0."""
    spelled = pd.Series(classes, dtype=object).str.lower().replace({"true": "1", "false": "0"})
    return pd.to_numeric(spelled, errors="coerce").to_numpy(np.float32)


def _as_number(feature: str, values: np.ndarray, classes: list[str]) -> np.ndarray:
    """[rows, 1] from a number's column, or from the columns of classes that spell numbers."""
    if not classes:
        return values
    numbers = _numbers(classes)
    words = np.isnan(numbers) & (values == 1).any(axis=0)
    if words.any():
        raise ValueError(
            f"the static feature {feature!r} was a number in training, and X has "
            f"{names.preview(np.array(classes)[words])}; correct those, or read them as missing="
        )
    return values @ np.nan_to_num(numbers)[:, None]


def _as_classes(
    feature: str, values: np.ndarray, classes: list[str], known: list[str], refuse_unknown: bool
) -> np.ndarray:
    """[rows, len(known)] from the columns of other classes, or from a number's column."""
    if classes:
        codes = np.where((values == 1).any(axis=1), (values == 1).argmax(axis=1), -1)
        numbers, places = _numbers(classes), names.positions(classes, known)
    else:
        codes, numbers = pd.factorize(values[:, 0])
        classes, places = [f"{number:g}" for number in numbers], np.full(len(numbers), -1)
    same_number = numbers[:, None] == _numbers(known)  # 3, "3" and "3.0"
    places = np.where((places < 0) & (same_number.sum(1) == 1), same_number.argmax(1), places)
    new = [classes[code] for code in np.unique(codes[codes >= 0]) if places[code] < 0]
    if new and refuse_unknown:
        raise ValueError(
            f"the static feature {feature!r} has the classes {names.preview(new)}, and the model "
            f"knows {names.preview(known)}; rename them, or set unknown_categories='ignore' to "
            "take them as unknown"
        )
    chosen = np.append(places, -1)[codes, None]
    return np.where(chosen >= 0, chosen == np.arange(len(known)), np.nan)
