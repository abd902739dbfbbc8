"""Prints what the benchmarks record through the ``report`` fixture, as Markdown tables."""

from collections import defaultdict

import pytest

from benchmarks.measure import markdown_table

_tables = defaultdict(list)


@pytest.fixture
def report():
    """``report("table title", column=value, ...)`` adds a row to a table."""
    return lambda title, **row: _tables[title].append(row)


def pytest_terminal_summary(terminalreporter):
    for title, rows in _tables.items():
        terminalreporter.section(title)
        terminalreporter.line(markdown_table(rows))
