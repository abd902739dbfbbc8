"""Progress bars on stderr."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

_REFRESH_SECONDS = 0.1
_one_bar = threading.RLock()  # of jobs that run side by side, one shows its bar


@contextlib.contextmanager
def progress(
    description: str, total: float | None, verbose: bool | None = None
) -> Iterator[Callable[[float, str], None]]:
    """Yields ``report(completed, note)``, which is cheap enough to call on every step.

    With ``verbose=None`` the bar shows in terminals and notebooks only. Under torchrun, only the
    first process shows it.
    """
    console = Console(stderr=True)
    shown = (console.is_terminal or console.is_jupyter) if verbose is None else verbose
    if not shown or os.environ.get("RANK", "0") != "0" or not _one_bar.acquire(blocking=False):
        yield lambda completed, note: None
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        auto_refresh=False,  # a refresh thread would compete with the kernels for a core
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(description, total=total, note="")
    due, latest = 0.0, ""

    def report(completed: float, note: str) -> None:
        nonlocal due, latest
        latest = note
        if (now := time.monotonic()) >= due:
            due = now + _REFRESH_SECONDS
            bar.update(task, completed=completed, note=note, refresh=True)

    try:
        with bar:
            yield report
            bar.update(task, total=1, completed=1, note=latest)
    finally:
        _one_bar.release()
