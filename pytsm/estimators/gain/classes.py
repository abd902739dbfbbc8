"""Matches the values of a categorical column to the classes that it had in training."""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from decimal import Decimal, InvalidOperation

import numpy as np
import pandas as pd

from pytsm.data import names


def class_numbers(classes: np.ndarray, values: pd.Series | np.ndarray) -> np.ndarray:
    """Each value's position in ``classes``; NaN for a gap and for a value that is none of them."""
    codes, distinct = pd.factorize(values)
    positions = _positions(classes, np.asarray(distinct, object))
    return np.append(np.where(positions < 0, np.nan, positions), np.nan)[codes]


def spelled_like(classes: np.ndarray, values: pd.Series, column: str) -> np.ndarray:
    """``classes`` as ``values`` would write them, so that a filled column has one spelling."""
    distinct = np.asarray(values.dropna().unique(), object)
    if not len(distinct) or pd.Index(distinct, object).isin(classes.astype(object)).all():
        return classes
    spelled = classes.astype(object)
    is_text, was_text = isinstance(distinct[0], str), isinstance(classes[0], str)
    if is_text and not was_text:
        spelled[:] = [_without_zero_decimals(str(label)) for label in classes]
    elif was_text and not is_text:
        numbers = [_number(label) for label in classes]
        if None in numbers:
            raise ValueError(
                f"column {column!r} holds {names.preview(distinct, 3)}, and was fitted on "
                f"{names.preview(classes, 3)}; give it the same dtype"
            )
        spelled[:] = [int(n) if n == int(n) else float(n) for n in numbers if n is not None]
    positions = _positions(classes, distinct)
    spelled[positions[positions >= 0]] = distinct[positions >= 0]
    return np.asarray(pd.Series(spelled).infer_objects())


def _positions(classes: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    """Where each value stands in ``classes``, or -1.

    An exact match goes first. Otherwise text matches text whatever its case and spaces, and a
    number matches the text that spells it, provided that only one class fits.
    """
    positions = pd.Index(classes, object).get_indexer(pd.Index(distinct, object))
    unmatched = np.flatnonzero(positions < 0)
    if len(unmatched):
        both_text = isinstance(classes[0], str) and isinstance(distinct[unmatched[0]], str)
        key: Callable[[object], Hashable] = _plain_text if both_text else _number
        keys = [key(label) for label in classes]
        counts = Counter(keys)
        lookup = {k: at for at, k in enumerate(keys) if k is not None and counts[k] == 1}
        positions[unmatched] = [lookup.get(key(value), -1) for value in distinct[unmatched]]
    return positions


def _without_zero_decimals(text: str) -> str:
    return re.sub(r"(?<=\d)\.0+$", "", text)


def _plain_text(value: object) -> str:
    return _without_zero_decimals(names.fold(value))


def _number(value: object) -> Decimal | None:
    """The finite number that a value is or spells. True is 1."""
    text = names.fold(value)
    try:
        number = Decimal({"true": "1", "false": "0"}.get(text, text))
    except InvalidOperation:
        return None
    return number if number.is_finite() else None
