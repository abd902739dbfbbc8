"""Matches the names of columns and variables, whatever their case and outer spaces."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

# No-break and thin spaces look like plain ones, and zero-width ones like nothing.
_ODD_SPACES = str.maketrans("\u00a0\u2007\u2009\u202f", "    ", "\u200b\u2060\ufeff")


def tidy(name: object) -> str:
    """As the readers give text: trimmed, with accents composed and only plain spaces."""
    text = str(name)
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_ODD_SPACES))
    return text.strip()


def fold(name: object) -> str:
    return " ".join(tidy(name).split()).casefold()


def positions(wanted: Iterable[str], names: Sequence[str]) -> np.ndarray:
    """Where each wanted name stands in ``names``, or -1. An exact match goes first."""
    wanted = list(wanted)
    exact = {name: place for place, name in enumerate(names)}
    if all(name in exact for name in wanted):
        return np.array([exact[name] for name in wanted], np.int64)
    taken = set(wanted)
    spellings = Counter(fold(name) for name in names if name not in taken)
    loose = {fold(n): at for n, at in exact.items() if n not in taken and spellings[fold(n)] == 1}
    return np.array(
        [exact[name] if name in exact else loose.pop(fold(name), -1) for name in wanted], np.int64
    )


def distinct(names: Iterable[object], argument: str) -> tuple[str, ...]:
    if isinstance(names, str):
        names = [names]
    text = tuple(map(str, names))
    repeated = [name for name, count in Counter(text).items() if count > 1]
    if repeated:
        raise ValueError(f"{argument} names {repeated[0]!r} twice; give each name once")
    return text


def preview(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, for a message."""
    items = [item.item() if isinstance(item, np.generic) else item for item in items]
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(repr, items[:limit])) + more
