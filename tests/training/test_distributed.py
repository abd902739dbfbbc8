"""Fits in several processes: under torchrun, and in forked and spawned workers."""

import gc
import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import pytsm
from pytsm.training import distributed
from pytsm.training.adam import Adam, Group
from tests.cli_runs import QUICK, run, write_cohort
from tests.estimator_contract import small_cohort

PANEL, Y = small_cohort(100)


def small(**options):
    quick = {"hidden_size": 8, "n_members": 1, "max_epochs": 6, "learning_rate": 0.03}
    return pytsm.GRUDClassifier(**quick | {"batch_size": 16, "random_state": 0} | options)


def loopback_store():
    """The store that init_process_group will reuse. Left to itself it listens on all interfaces."""
    address = "127.0.0.1", int(os.environ["MASTER_PORT"])
    listener = socket.create_server(address).detach()
    return torch.distributed.TCPStore(
        *address, is_master=True, multi_tenant=True, master_listen_fd=listener
    )


def on_each_rank(folder):
    # Five batches for two ranks, and no seed to agree on.
    model = small(random_state=None, max_epochs=12).fit(PANEL, Y)
    rank = distributed.rank()
    assert distributed.world_size() == 2
    model.save(f"{folder}/{rank}")
    assert distributed.share(range(5)) == [[0, 2, 4], [1, 3, 0]][rank]

    # Gradients of 1 and -3 average to -1, so Adam's first step is up.
    weight = torch.nn.Parameter(torch.zeros(()))
    Adam([Group([weight], 0.5)]).step(weight * [1, -3][rank])
    assert weight.item() == pytest.approx(0.5)

    # torch's DDP raises on the second step if a parameter got no gradient.
    member = torch.nn.parallel.DistributedDataParallel(model.network_[0])
    batch = model._inputs(PANEL).batch(np.arange(rank, 20, 2))
    for _ in range(2):
        member(batch).square().sum().backward()
    for name, parameter in member.named_parameters():
        assert parameter.grad is not None, name
        assert torch.equal(*distributed.gathered(parameter.grad)), name

    for other, method in (
        (pytsm.HiTANetClassifier(n_members=1, width=8), "predict_proba"),
        (pytsm.CAMELOTClassifier(n_clusters=2, hidden_size=4), "predict_cluster_proba"),
        (pytsm.Retriever(bits=16, hidden_size=4), "embed"),
        (pytsm.GAINImputer(hidden_size=8, steps_per_epoch=3), "transform"),
    ):
        other.set_params(max_epochs=1, batch_size=32).fit(PANEL, Y)
        result = np.asarray(getattr(other, method)(PANEL))
        np.testing.assert_array_equal(*distributed.gathered(result), type(other).__name__)
    steps = PANEL.each_step()
    hourly = pytsm.Regressor(n_members=2, max_epochs=1, batch_size=32)
    hourly.fit(steps, steps.lengths, sample_weight=1 + steps.groups % 2)
    np.testing.assert_array_equal(*distributed.gathered(hourly.predict(steps)))
    os.chdir(folder)
    run(f"fit wide.csv --labels labels.csv {QUICK} --set n_members=1 -o m")
    by_step = "--label a --each-step -m regressor --groups sick --labels steps.csv"
    run(f"fit wide.csv {by_step} {QUICK} --set n_members=1 --set max_epochs=1 -o steps{rank}")

    with pytest.raises(ValueError, match="different data"):
        small().fit(PANEL[rank * 50 :][:50], Y[:50])
    if rank:  # a rank's own workers fit alone
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(small(max_epochs=1).fit, (PANEL, Y)).get(300)
    os.environ["PYTSM_DISTRIBUTED"] = "0"
    if rank:
        small(max_epochs=1).fit(PANEL, Y)  # alone, without waiting for the other


def test_two_ranks_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # see loopback_store
    wide, labels = write_cohort(tmp_path)
    wide.merge(labels).assign(a=wide["time"]).to_csv(tmp_path / "steps.csv", index=False)
    rendezvous = [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={tmp_path}/store",
        "--rdzv-conf=store_type=file",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    command += ["-m", "tests.training.test_distributed", tmp_path]
    subprocess.run(command, check=True, timeout=600, cwd=Path(__file__).parents[2])
    first, second = (pytsm.load(tmp_path / rank) for rank in "01")
    np.testing.assert_array_equal(first.predict_proba(PANEL), second.predict_proba(PANEL))
    assert pytsm.load(tmp_path / "m").history_
    assert pytsm.load(tmp_path / "steps0").history_ and not (tmp_path / "steps1").exists()
    assert first.history_ == second.history_
    assert first.score(*small_cohort(200, seed=1)) > 0.85


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_workers_fit_after_the_parent_used_threads(method, set_threads):
    set_threads(2)
    panel, y = small_cohort(64, steps=100)
    model = small(hidden_size=64, batch_size=64, max_epochs=1, learning_rate=1e-3)
    expected = model.fit(panel, y).predict_proba(panel)
    with multiprocessing.get_context(method).Pool(1) as pool:
        fitted = pool.apply_async(model.fit, (panel, y)).get(600)
    np.testing.assert_allclose(fitted.predict_proba(panel), expected, atol=1e-3)


def test_fits_in_threads_keep_their_seeds():
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: small().fit(PANEL, Y).predict_proba(PANEL), range(3))
    for other in others:
        np.testing.assert_array_equal(other, first)


if __name__ == "__main__":
    store = loopback_store() if os.environ["RANK"] == "0" else None
    on_each_rank(sys.argv[1])
    # A gloo thread that outlives this can abort the exiting process.
    gc.collect()
    distributed._leave()
    assert not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
