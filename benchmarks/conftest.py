"""Prints what the benchmarks record through the ``report`` fixture, as Markdown tables."""

from collections import defaultdict

import pytest

_tables = defaultdict(list)


@pytest.fixture
def report():
    """``report("table title", column=value, ...)`` adds a row to a table."""
    return lambda title, **row: _tables[title].append(row)


def _cell(value):
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}"
    return str(value)


def pytest_terminal_summary(terminalreporter):
    for title, rows in _tables.items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        lines = [columns, ["---"] * len(columns)]
        lines += [[_cell(row.get(column, "")) for column in columns] for row in rows]
        terminalreporter.section(title)
        for line in lines:
            terminalreporter.line(f"| {' | '.join(line)} |")
