"""Hamming search and the index, beside FAISS."""

import functools
import itertools

import faiss
import numpy as np
import torch

import pytsm
from benchmarks.wide.job import Job, flushed
from pytsm.timing import faiss_searches
from tests import hamming_cases

M = 1_000_000


class Searching(Job):
    axes = "codes, bits, queries, k"
    tiny, usual, tenfold = (10_000, 64, 1, 10), (M, 64, 100, 50), (10 * M, 64, 100, 50)

    def prepare(self, count, bits, queries, k, kind="uniform"):
        make = getattr(hamming_cases, kind.replace(" ", "_"))
        self.codes, self.queries = make(count, bits // 8), make(queries, bits // 8, seed=1)
        self.index, self.k = pytsm.HammingIndex(bits), k
        self.index.add(self.codes)

    def _nearest(self, ours):
        peers = faiss_searches(self.codes, self.queries, self.k)
        assert np.array_equal(ours()[0], next(iter(peers.values()))()[0])
        return {"pytsm": ours} | peers

    def _within(self, search):
        """The radius is one less than the first query's k-th distance."""
        radius = max(int(self.index.search(self.queries[:1], self.k)[0].max()) - 1, 0)
        flat = faiss.IndexBinaryFlat(self.index.bits)
        flat.add(self.codes)
        calls = {
            "pytsm": lambda: search(radius),
            "FAISS": lambda: flat.range_search(self.queries, radius + 1),  # its radius is strict
        }
        assert np.array_equal(*(call()[0] for call in calls.values()))
        return calls


class Ops(Searching):
    title = "ops.hamming_*"

    @classmethod
    def name_of(cls, method):
        return f"ops.{method}"

    def hamming_topk(self):
        tensors = torch.from_numpy(self.queries), torch.from_numpy(self.codes)
        return self._nearest(lambda: pytsm.ops.hamming_topk(*tensors, self.k))

    def hamming_within(self):
        tensors = torch.from_numpy(self.queries), torch.from_numpy(self.codes)
        return self._within(functools.partial(pytsm.ops.hamming_within, *tensors))


class Search(Searching):
    title = "HammingIndex"
    awkward = (
        (100, 64, 1, 10),
        (777_777, 64, 33, 1),
        (777_777, 64, 3, 100_000),
        (777_777, 64, 33, 70, "equal"),
        (777_777, 64, 33, 70, "far to near"),
        (777_777, 64, 33, 70, "clustered"),
        (2000, 64, 5000, 7),
        (222_222, 40, 1, 7),
        (55_555, 1000, 33, 7),
    )

    def search(self):
        return self._nearest(lambda: self.index.search(self.queries, self.k))


class RangeSearch(Searching):
    title = "HammingIndex"

    def range_search(self):
        return self._within(functools.partial(self.index.range_search, self.queries))


class Changes(Job):
    title, axes = "HammingIndex", "codes"
    tiny, usual, tenfold = (1000,), (500_000,), (5 * M,)

    def prepare(self, count):
        self.codes, self.ids = hamming_cases.uniform(count), torch.randperm(count).numpy()

    def _filled(self, kind, pieces):
        index = kind(64)
        for piece in pieces:
            index.add(piece)
        bool(index)  # pytsm joins small adds at the next look
        return index

    def _adding(self, pieces):
        kinds = {"pytsm": pytsm.HammingIndex, "FAISS": faiss.IndexBinaryFlat}
        return {name: functools.partial(self._filled, kind, pieces) for name, kind in kinds.items()}

    def _with_ids(self):
        index = pytsm.HammingIndex(64)
        index.add(self.codes, self.ids)
        return index

    def _faiss_with_ids(self):
        index = faiss.IndexBinaryIDMap(faiss.IndexBinaryFlat(64))
        index.add_with_ids(self.codes, self.ids)
        return index

    def add(self):
        return self._adding([self.codes])

    def add_in_100_calls(self):
        return self._adding(np.split(self.codes, 100))

    def add_with_shuffled_ids(self):
        return {"pytsm": self._with_ids, "FAISS": self._faiss_with_ids}

    def remove(self):
        """One id a call. It is put back, so that any number of calls can be timed."""
        index, peer = self._with_ids(), self._faiss_with_ids()

        def replacing(remove, add):
            turns = itertools.cycle(self.ids[:, None])
            return lambda: (remove(one := next(turns)), add(self.codes[:1], one))

        return {
            "pytsm": replacing(index.remove, index.add),
            "FAISS": replacing(peer.remove_ids, peer.add_with_ids),
        }

    def optimize(self):
        def multi_hash(bits):
            return faiss.IndexBinaryMultiHash(bits, 3, min(len(self.codes).bit_length(), 21))

        return {
            "pytsm": lambda: self._filled(pytsm.HammingIndex, [self.codes]).optimize(),
            "FAISS MultiHash": lambda: self._filled(multi_hash, [self.codes]),
        }

    def save(self):
        """A new index each time: one that was saved before would write nothing."""
        ours, theirs = self._adding([self.codes]).values()
        return {
            "pytsm": lambda: ours().save(self.folder / "index", overwrite=True),
            "FAISS": flushed(lambda to: faiss.write_index_binary(theirs(), to), self.folder / "f"),
        }

    def load(self):
        for save in self.save().values():
            save()
        return {
            "pytsm": lambda: pytsm.HammingIndex.load(self.folder / "index"),
            "FAISS": lambda: faiss.read_index_binary(str(self.folder / "f")),
        }


JOBS = Ops, Search, RangeSearch, Changes
