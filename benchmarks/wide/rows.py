"""Cutting, joining and batching rows, beside the same work in pandas and torch."""

import numpy as np
import pandas as pd
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import pytsm
from benchmarks.wide.estimators import walks
from benchmarks.wide.job import Job


class PanelCalls(Job):
    title, axes = "Panel", "series, steps, variables"
    tiny, usual, tenfold = (10, 8, 3), (1000, 40, 12), (10_000, 40, 12)

    def prepare(self, count, steps, variables):
        self.times = np.random.default_rng(0).integers(1, 4, (count, steps)).cumsum(1)
        self.panel = pytsm.Panel.from_array(walks(count, steps, variables), self.times)
        self.frame = self.panel.to_frame()

    def at(self):
        """pandas only finds each case's last step."""
        ids, times = np.tile(self.panel.ids, 3), self.times[:, [1, 4, -2]].T.ravel() + 1
        cases, steps = pd.DataFrame({"id": ids, "time": times}), self.frame[["id", "time"]]

        def with_pandas():
            sides = cases.sort_values("time"), steps.reset_index().sort_values("time")
            return pd.merge_asof(*sides, on="time", by="id")

        return {"pytsm": lambda: self.panel.at(ids, times), "pandas": with_pandas}

    def each_step(self):
        return {
            "pytsm": self.panel.each_step,
            "pandas": lambda: self.frame.groupby("id").cumcount(),
        }

    def bin(self):
        def with_pandas():
            frame = self.frame
            elapsed = frame["time"] - frame.groupby("id")["time"].transform("first")
            return frame.assign(time=elapsed // 6).groupby(["id", "time"]).sum(min_count=1)

        np.testing.assert_allclose(self.panel.bin(6, "sum").values, with_pandas(), atol=1e-4)
        return {"pytsm": lambda: self.panel.bin(6, "sum"), "pandas": with_pandas}

    def join(self):
        other = pytsm.Panel.from_array(walks(*self.times.shape, 2), self.times + 1, None, [*"ab"])
        frame = other.to_frame()

        def with_pandas():
            return self.frame.merge(frame, "outer", ["id", "time"])

        np.testing.assert_array_equal(self.panel.join(other).values, with_pandas().iloc[:, 2:])
        return {"pytsm": lambda: self.panel.join(other), "pandas": with_pandas}

    def collate(self):
        """One epoch of a DataLoader. The peer pads a list of ready tensors."""
        series = list(torch.from_numpy(self.panel.values).split(self.panel.lengths.tolist()))
        ours = DataLoader(self.panel, 64, shuffle=True, collate_fn=pytsm.collate)
        theirs = DataLoader(series, 64, shuffle=True, collate_fn=pad_sequence)
        return {
            "pytsm": lambda: sum(1 for _ in ours),
            "pad_sequence": lambda: sum(1 for _ in theirs),
        }


JOBS = (PanelCalls,)
