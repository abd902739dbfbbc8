"""Processes that share a saved index, or are killed while they save it."""

import itertools
import multiprocessing
import os
import re
import signal
import time
from pathlib import Path

import numpy as np

from pytsm import HammingIndex
from tests.hamming_cases import uniform


def _open_and_search(folder, barrier, results):
    barrier.wait()
    start = time.perf_counter()
    index = HammingIndex.load(folder)
    seconds = time.perf_counter() - start
    index.search(uniform(1, seed=2**40), 5)
    barrier.wait()
    mappings = Path("/proc/self/smaps").read_text().split(str(folder))[1:]
    sizes = [
        sum(1024 * int(re.search(rf"\n{name}: +(\d+)", text)[1]) for text in mappings)
        for name in ("Rss", "Pss")
    ]
    results.put((seconds, *sizes))
    barrier.wait()


def open_in_processes(folder, count):
    """For each process: seconds to open, then the bytes it has mapped, and its share of those."""
    context = multiprocessing.get_context("fork")
    arguments = folder, context.Barrier(count, timeout=300), (queue := context.Queue())
    processes = [context.Process(target=_open_and_search, args=arguments) for _ in range(count)]
    for process in processes:
        process.start()
    results = [queue.get(timeout=300) for _ in processes]
    for process in processes:
        process.join()
    return results


def _change(index, rows):
    """Round n adds ``rows`` codes and removes id n, so the notes tell what must be there."""
    done = index.notes.get("rounds", 0)
    index.add(uniform(rows, seed=done), times=done)
    index.remove([done])
    if done % 5 == 4:
        index.optimize()
    index.notes["rounds"] = done + 1


def _save_until_killed(folder, rows, pipe):
    index = HammingIndex.load(folder)
    while True:
        _change(index, rows)
        os.write(pipe, b"(")
        index.save(folder)
        os.write(pipe, b")")


def _check(folder, rows, saved_rounds):
    index = HammingIndex.load(folder)
    index.verify()
    rounds = index.notes["rounds"]
    assert rounds in (saved_rounds, saved_rounds + 1)
    codes = np.concatenate([uniform(rows, seed=done) for done in range(rounds)])
    assert len(index) == len(codes) - rounds
    assert np.array_equal(index.get(np.arange(rounds, len(codes))).codes, codes[rounds:])
    return rounds


def kill_saves(folder, kills, rows=2000):
    """Goes on until ``kills`` have struck inside a save. Returns how many left the old index."""
    rng, struck, old = np.random.default_rng(0), 0, 0
    for attempt in itertools.count():
        if attempt % 10 == 0:
            index, rounds = HammingIndex(64), 1
            _change(index, rows)
            start = time.perf_counter()
            index.save(folder, overwrite=True)
            seconds = time.perf_counter() - start
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                _save_until_killed(folder, rows, writer)
            finally:
                os._exit(1)
        os.close(writer)
        with os.fdopen(reader, "rb", buffering=0) as pipe:
            assert pipe.read(1) == b"("
            time.sleep(rng.uniform(0, 3 * min(seconds, 0.05)))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            marks = b"(" + pipe.readall()
        finished = rounds + marks.count(b")")
        rounds = _check(folder, rows, finished)
        if marks.endswith(b"("):
            struck, old = struck + 1, old + (rounds == finished)
        if struck == kills:
            return old
