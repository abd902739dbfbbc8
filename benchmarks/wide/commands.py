"""The commands, each in a new process, and pytsm.evaluate beside scikit-learn."""

import os
import subprocess
import sys

import numpy as np
from sklearn import metrics

import pytsm
from benchmarks.wide.job import Job


class Evaluation(Job):
    """Both sides give intervals from 20 resamples of the stays; the default is 1,000."""

    title, axes = "pytsm", "stays, hours of each"
    tiny, usual, tenfold = (30, 20), (500, 40), (5000, 40)
    _RESAMPLES = 20

    def prepare(self, stays, hours):
        rng = np.random.default_rng(0)
        self.X = pytsm.Panel.from_array(np.zeros((stays, hours, 1))).each_step()
        self.y = rng.random((stays, hours)) < 0.05
        self.risk = 1 / (1 + np.exp(3 - self.y - rng.normal(size=self.y.shape)))

    def evaluate_in_python(self):
        scores = metrics.roc_auc_score, metrics.average_precision_score, metrics.brier_score_loss

        def ours():
            risks = {"model": self.risk.ravel()}
            return pytsm.evaluate(risks, self.X, self.y.ravel(), n_bootstrap=self._RESAMPLES)

        def of_stays(stays):
            return [score(self.y[stays].ravel(), self.risk[stays].ravel()) for score in scores]

        def with_scikit_learn():
            count = len(self.y)
            draws = np.random.default_rng(0).integers(count, size=(self._RESAMPLES, count))
            return np.quantile(list(map(of_stays, draws)), [0.025, 0.975], axis=0)

        found = ours().set_index("metric")["value"][["auroc", "auprc", "brier"]]
        np.testing.assert_allclose(found, of_stays(slice(None)))
        return {"pytsm": ours, "scikit-learn": with_scikit_learn}


class Commands(Job):
    """Each runs in a new process on a long CSV, and returns that process's peak memory."""

    title, axes = "pytsm", "simulated stays"
    tiny, usual, tenfold = (30,), (1000,), (10_000,)
    unsized = (
        *("imports_alone", "help", "info", "options", "demo", "bench", "bench_on_data"),
        *("fit_each_step", "fit_quantiles", "explain_one_series"),
    )
    # A child's peak memory starts at that of its parent, so a small launcher stands between.
    _LAUNCHER = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )

    def prepare(self, count):
        panel, died = pytsm.datasets.simulate_icu(count, seed=7)
        panel = panel.select_static([])
        panel.to_frame(long=True).to_csv(self.folder / "stays.csv", index=False)
        died.to_csv(self.folder / "died.csv")
        steps = panel.each_step().spans()[["id", "time"]]
        steps.assign(died=steps["id"].map(died)).to_csv(self.folder / "steps.csv", index=False)
        panel[0].last(8).to_frame(long=True).to_csv(self.folder / "query.csv", index=False)
        few = {"max_epochs": 1}
        pytsm.Classifier(**few).fit(panel[:300], died).save(self.folder / "classifier")
        pytsm.GRUDClassifier(**few).fit(panel[:300], died).save(self.folder / "grud")
        pytsm.Retriever(**few).fit(panel[:300], died).save(self.folder / "retriever")
        camelot = pytsm.CAMELOTClassifier(n_clusters=3, **few)
        camelot.fit(panel[:300], died).save(self.folder / "camelot")
        pytsm.GAINImputer(steps_per_epoch=2, **few).fit(panel[:300]).save(self.folder / "gain")

    def _python(self, *arguments):
        def run():
            launched = [sys.executable, "-c", self._LAUNCHER, sys.executable, *arguments]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            printed = subprocess.check_output(launched, cwd=self.folder, env=environment)
            return int(printed.split()[-1])

        return {"pytsm": run}

    def _command(self, line):
        return self._python("-m", "pytsm", *line.split())

    def imports_alone(self):
        """The baseline: what any script on these libraries pays before it starts."""
        return self._python("-c", "import torch, pandas, sklearn.base")

    def help(self):
        return self._command("--help")

    def info(self):
        return self._command("info")

    def options(self):
        return self._command("options grud")

    def demo(self):
        return self._command("demo -q")

    def bench(self):
        return self._command("bench grud --seconds 0.1 -q")

    def bench_on_data(self):
        return self._command("bench stays.csv --labels died.csv --set max_epochs=2 -q")

    def fit(self):
        return self._command("fit stays.csv --labels died.csv --set max_epochs=2 -o fitted -q")

    def fit_each_step(self):
        return self._command("fit stays.csv --labels steps.csv --set max_epochs=2 -o fitted -q")

    def fit_quantiles(self):
        model = "-m regressor --set quantiles=0.1,0.9 --set max_epochs=2"
        return self._command(f"fit stays.csv --labels died.csv {model} -o fitted -q")

    def predict(self):
        return self._command("predict classifier stays.csv -o risks.csv")

    def predict_each_step(self):
        return self._command("predict classifier stays.csv --each-step -o risks.csv")

    def evaluate(self):
        return self._command("evaluate classifier grud stays.csv --labels died.csv -o scores.csv")

    def embed(self):
        return self._command("embed classifier stays.csv -o vectors.parquet")

    def summarize(self):
        return self._command("summarize stays.csv -o features.parquet -q")

    def explain_one_series(self):
        return self._command("explain classifier stays.csv --series 0 -o importance.csv")

    def find(self):
        return self._command("find query.csv stays.csv --bin 2 -o hits.csv -q")

    def cluster(self):
        return self._command("cluster camelot stays.csv -o clusters.csv")

    def explain(self):
        return self._command("explain camelot stays.csv -o importance.csv")

    def impute(self):
        return self._command("impute stays.csv -m gain -o filled.csv -q")

    def index(self):
        return self._command("index retriever stays.csv --history history -q")

    def search(self):
        if not (self.folder / "history").exists():
            self.index()["pytsm"]()
        return self._command("search retriever stays.csv --history history -o hits.csv")


JOBS = Evaluation, Commands
