"""Times pytsm beside its peers, measures peak memory, and lays out the results."""

import ctypes
import re
import statistics
import time
from pathlib import Path

from pytsm.timing import time_in_turns


def race(benchmark, contenders, seconds=0.3, turns=3):
    """The median time in seconds of each call in ``{name: call}``; the first is pytsm's.

    pytest-benchmark records pytsm's call, with the rest as extra information.
    """
    samples = time_in_turns(contenders, seconds, turns)
    ours = next(iter(contenders))
    benchmark.pedantic(contenders[ours], rounds=max(1, len(samples[ours]) // turns))
    medians = {name: statistics.median(times) for name, times in samples.items()}
    benchmark.extra_info.update(medians)
    return medians


def keep_freed_memory():
    """Stops glibc handing memory back, whose page faults would slow most what allocates most."""
    trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(most_mappings, 0)


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def markdown_table(rows):
    """Of dictionaries from columns to cells."""

    def cell(value):
        if isinstance(value, float):
            return f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}"
        return str(value)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[cell(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory(call):
    """How many bytes the process's resident memory rose by during ``call()``. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    call()
    return _status_bytes("VmHWM") - before
