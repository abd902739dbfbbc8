"""The upkeep of a Retriever's history, beside what one would write with pandas and FAISS."""

import copy

import faiss
import numpy as np
import pandas as pd

import pytsm
from benchmarks.wide.job import Job
from pytsm.timing import faiss_searches


class History(Job):
    """Windows have 32 steps of 8 variables, and are 4 steps apart."""

    title, axes = "Retriever", "stored windows"
    tiny, usual, tenfold = (100,), (20_000,), (200_000,)

    def prepare(self, count):
        each = min(count // 2, 1000)
        values = np.random.default_rng(0).normal(size=(count // each, 28 + 4 * each, 8)).cumsum(1)
        self.windows = pytsm.Panel.from_array(values, ids=range(len(values))).windows(32, 4)
        self.model = pytsm.Retriever(encoder="none", max_epochs=1).fit(self.windows[:2000])
        self.model.add(self.windows)
        self.spans, self.codes = self.windows.spans(), self.model.encode(self.windows)
        self.middle = 2 * each

    def add_again(self):
        """Every window is stored already. pandas compares spans, and hashes of the values."""

        def hashed():
            values = pd.DataFrame(np.asarray(self.windows).reshape(len(self.windows), -1))
            return self.windows.spans().assign(hash=pd.util.hash_pandas_object(values, index=False))

        stored = hashed()
        assert self.model.add(self.windows).last_add.skipped == len(hashed().merge(stored))
        return {
            "pytsm": lambda: self.model.add(self.windows),
            "pandas": lambda: hashed().merge(stored),
        }

    def remove(self):
        """The older half goes, from a fresh handle or copy each time."""
        self.model.save_history(self.folder / "history")
        peer = faiss.IndexBinaryFlat(64)
        peer.add(self.codes)

        def ours():
            model = copy.copy(self.model).open_history(self.folder / "history")
            return model.remove(before=self.middle)

        def theirs():
            old = self.spans["end"].to_numpy() < self.middle
            kept = self.spans[~old]
            faiss.clone_binary_index(peer).remove_ids(np.flatnonzero(old))
            return len(old) - len(kept)

        assert ours() == theirs()
        return {"pytsm": ours, "FAISS": theirs}

    def search_since(self):
        """30 queries in the later half. FAISS is given the codes of the windows that pass."""
        queries = self.windows[-30:]

        def theirs():
            later = np.flatnonzero(self.spans["start"].to_numpy() >= self.middle)
            search = faiss_searches(self.codes[later], self.model.encode(queries), 10)["FAISS/heap"]
            distances, rows = search()
            return self.spans.iloc[later[rows.ravel()]].assign(distance=distances.ravel())

        def ours():
            return self.model.search(queries, 10, since=self.middle, collapse=False)

        assert np.array_equal(ours()["distance"], theirs()["distance"])
        return {"pytsm": ours, "FAISS": theirs}


JOBS = (History,)
