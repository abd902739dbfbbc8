"""Runs the independent parts of a fit, such as an ensemble's members, in threads of their own.

Threads that each train a whole network never wait for each other. Threads that share each step do,
and lose most of their time when another program takes one of their cores.
"""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import torch

from pytsm.ops import backends

_abandoned: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "abandoned", default=None
)


class Abandoned(Exception):
    """Ends a job whose result is no longer wanted."""


def stop_if_abandoned() -> None:
    """A long job calls this often, so that Ctrl-C, or another job's failure, stops it soon."""
    event = _abandoned.get()
    if event is not None and event.is_set():
        raise Abandoned


def side_by_side(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """The results of ``jobs``, which share out torch's threads among themselves."""
    threads = torch.get_num_threads()
    workers = min(threads, len(jobs))
    if workers < 2:
        return [job() for job in jobs]
    abandoned, backend = threading.Event(), backends.current()

    def run(job: Callable[[], Any]) -> Any:
        _abandoned.set(abandoned)
        stop_if_abandoned()
        with backends.backend(backend):
            return job()

    torch.set_num_threads(threads // workers)  # a new thread starts with this count
    try:
        with ThreadPoolExecutor(workers, "pytsm-fit") as pool:
            try:
                futures = [pool.submit(contextvars.copy_context().run, run, job) for job in jobs]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
                return [future.result() for future in futures]
            finally:
                abandoned.set()
    finally:
        torch.set_num_threads(threads)
