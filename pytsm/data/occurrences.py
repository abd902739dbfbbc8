"""Names of occurrences: codes that come without a value, such as a diagnosis.

An occurrence takes its code's name, unless that code has values too. So its name depends on the
table, and a model must bring new data to the names that it was fitted with.
"""

from collections.abc import Collection
from dataclasses import replace

from pytsm.data.panel import Panel

OCCURRED = ":occurred"


def named_like(panel: Panel, measured: Collection[str], occurrences: Collection[str]) -> Panel:
    """``panel`` with its codes named as in data that had these two kinds of variable."""
    renamed = {}
    for name in panel.occurrences:
        code = name.removesuffix(OCCURRED)
        if name in measured:
            renamed[name] = name + OCCURRED
        elif name not in occurrences and code in occurrences:
            renamed |= {name: code, code: f"{code}:value"}
    if not renamed:
        return panel
    return replace(
        panel,
        variables=tuple(renamed.get(name, name) for name in panel.variables),
        occurrences=frozenset(renamed.get(name, name) for name in panel.occurrences),
    )
