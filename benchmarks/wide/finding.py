"""Search in the signal, beside a float32 FFT, which is faster than STUMPY."""

import pytsm
from benchmarks.signals import OverlapAdd, autoregressive
from benchmarks.wide.job import Job

M = 1_000_000


class Finding(Job):
    title = "search by signal:"
    axes = "steps, variables, queries, their length"
    tiny, usual, tenfold = (2_000, 3, 1, 30), (M // 5, 3, 5, 100), (2 * M, 3, 5, 100)
    awkward = ((M // 5, 1, 1, 5_000),)

    def prepare(self, steps, variables, count, length):
        self.x = autoregressive(steps, variables, 0.95)
        self.history = pytsm.Panel.from_array(self.x[None])
        self.queries = autoregressive(count * length, variables, 0.95, 1).reshape(count, length, -1)

    def _beside_fft(self, ours, metric):
        peer = OverlapAdd(self.x, self.queries.shape[1], metric)
        return {
            "pytsm": ours,
            "SciPy FFT": lambda: [peer.profile(q).argmin() for q in self.queries],
        }

    def _exact(self, metric, **options):
        calls = self._beside_fft(
            lambda: pytsm.find(self.queries, self.history, metric=metric, **options), metric
        )
        assert calls["pytsm"]().query("rank == 1")["start"].tolist() == calls["SciPy FFT"]()
        return calls

    def find(self):
        return self._exact("euclidean", scale=1)

    def find_by_shape(self):
        return self._exact("shape")

    def refine(self):
        length = self.queries.shape[1]
        windows = self.history.windows(length, length // 5)
        model = (
            pytsm.Retriever(max_epochs=1, batch_size=32, random_state=0)
            .fit(windows[:64])
            .add(windows)
        )
        return self._beside_fft(
            lambda: model.search(self.queries, refine=self.history), "euclidean"
        )


JOBS = (Finding,)
