"""GRU-D through ``pytsm.nn.GRUD``, beside its peers and the machine's multiply-add limit."""

import subprocess
import sys
from functools import partial

import pytest
import torch

import pytsm
from benchmarks.grud_inputs import ragged_peers, wide_batch, wide_records
from benchmarks.measure import keep_freed_memory, race
from pytsm.ops import backends
from pytsm.ops.grud import Inputs, grud
from pytsm.timing import dense, pypots_grud, series, training_step

# batch, steps, variables, hidden
SHAPES = [
    (1, 48, 37, 64),
    (32, 48, 37, 32),
    (32, 48, 37, 64),
    (64, 200, 37, 64),
    (128, 48, 37, 128),
    (64, 100, 100, 256),
]
ODD_SHAPES = [
    (7, 333, 5, 19),
    (45, 61, 13, 100),
    (33, 17, 100, 49),
    (512, 24, 1, 16),
    (50, 70, 81, 200),
    (8, 30, 100, 256),
]
LARGE_SHAPES = [
    (32, 40, 1000, 64),
    (32, 20, 37, 1024),
    (1, 100, 37, 1024),
    (320, 48, 37, 64),
    (32, 480, 37, 64),
]
FAST_SETS = backends.instruction_sets()[:0:-1] or backends.instruction_sets()


@pytest.fixture(autouse=True, scope="module")
def without_page_faults():
    keep_freed_memory()


def peak_flops(instruction_set):
    multiply_adds = backends.module(instruction_set).multiply_add_rate
    return 2 * max(multiply_adds(torch.get_num_threads()) for _ in range(5))


@pytest.mark.parametrize("shape", SHAPES + ODD_SHAPES + LARGE_SHAPES, ids=str)
def test_speed(benchmark, report, shape):
    pypots = pytest.importorskip("pypots.nn.modules.grud")
    batch, steps, variables, size = shape
    x, times = series(batch, steps, variables)
    layer = pytsm.nn.GRUD(variables, size)
    with pytsm.backend("reference"), torch.no_grad():
        wanted = layer(x, times)[0]

    def on(name):
        def forward():
            with pytsm.backend(name):
                return layer(x, times)[0]

        torch.testing.assert_close(forward(), wanted, rtol=0, atol=1e-4)
        return forward

    calls = {name: training_step(layer, on(name)) for name in FAST_SETS}
    best = FAST_SETS[0]
    calls["forward"] = torch.no_grad()(on(best))
    calls["nn.GRU"] = training_step(*dense(torch.nn.GRU, x, size))
    calls["nn.LSTM"] = training_step(*dense(torch.nn.LSTM, x, size))
    calls["PyPOTS"] = training_step(*pypots_grud(pypots, x, times, size))
    seconds = race(benchmark, calls)

    forward_flops = 2 * batch * steps * size * (7 * variables + 3 * size)
    # Backward repeats each product twice, less the gradients of the mask and the gaps.
    flops = 3 * forward_flops - 2 * batch * steps * size * 4 * variables
    limit = peak_flops(best)
    row = {
        "batch, steps, variables, hidden": str(shape)[1:-1],
        "forward ms": 1e3 * seconds["forward"],
        **{f"{name} ms": 1e3 * seconds[name] for name in FAST_SETS},
        "of limit": f"{flops / seconds[best] / limit:.0%}",
        "limit GFLOP/s": round(limit / 1e9),
    }
    for peer in ("nn.LSTM", "nn.GRU", "PyPOTS"):
        row[peer] = f"{seconds[peer] / seconds[best]:.1f}x"
    report("GRU-D", **row)


@pytest.mark.parametrize("lengths", ["uniform", "one long"])
def test_unequal_lengths_with_dropout(benchmark, report, lengths):
    x, times = series(32, 200, 37)
    sizes = torch.randint(1, 201, (32,)) if lengths == "uniform" else torch.tensor([200] + [5] * 31)
    layer = pytsm.nn.GRUD(37, 64, dropout=0.3)
    ours, peers = (
        training_step(layer, lambda: layer(x, times, sizes)[0]),
        ragged_peers(x, sizes, 64),
    )
    seconds = race(benchmark, {"pytsm": ours} | peers)
    fastest = min(peers, key=seconds.get)
    row = {"ms": 1e3 * seconds["pytsm"], "fastest peer": fastest}
    ratio = f"{seconds[fastest] / seconds['pytsm']:.1f}x"
    report("GRU-D, unequal lengths", lengths=lengths, **row, ratio=ratio)


@pytest.mark.parametrize("variables", [40, 400, 4000])
def test_sparse_values(benchmark, report, variables):
    x, times = wide_batch(32, 100, variables)
    layer, values = pytsm.nn.GRUD(variables, 64), pytsm.nn.SparseValues.from_dense(x)
    torch.testing.assert_close(layer(values, times), layer(x, times), rtol=1e-4, atol=1e-4)
    calls = {
        "sparse": training_step(layer, lambda: layer(values, times)[0]),
        "padded": training_step(layer, lambda: layer(x, times)[0]),
        "nn.LSTM": training_step(*dense(torch.nn.LSTM, x, 64)),
    }
    seconds = race(benchmark, calls)
    row = {f"{name} ms": 1e3 * seconds[name] for name in calls}
    ratio = f"{seconds['nn.LSTM'] / seconds['sparse']:.1f}x"
    report("GRU-D, sparse values", variables=variables, **row, ratio=ratio)


@pytest.mark.parametrize("variables", [40, 400, 4000])
def test_fit_on_wide_records(benchmark, report, variables):
    table = wide_records(300, 100, variables).astype({"variable": str})
    panel = pytsm.read_panel(table, id="id", time="time", variable="variable", value="value")
    labels = [0, 1] * 150
    calls = {
        kind.__name__: partial(kind(max_epochs=3, verbose=False).fit, panel, labels)
        for kind in (pytsm.GRUDClassifier, pytsm.Classifier)
    }
    report("GRU-D, fit on wide records, s", variables=variables, **race(benchmark, calls))


@pytest.mark.parametrize("shape", SHAPES[2:], ids=str)
def test_other_ways_in(benchmark, report, shape):
    """Forward plus backward through the op, a compiled layer and autocast, beside the layer."""
    x, times = series(*shape[:3])
    layer = pytsm.nn.GRUD(*shape[2:])
    weights = layer.state_dict(keep_vars=True)
    inputs = Inputs(**dict.fromkeys(Inputs._fields) | weights | {"x": x, "times": times})
    torch.compiler.reset()
    ways = {
        "layer": layer,
        "op": lambda *_: grud(inputs),
        "compiled": torch.compile(layer, fullgraph=True),
        "bfloat16": torch.autocast("cpu", torch.bfloat16)(layer),
    }
    wanted = layer(x, times)[0]
    for run in ways.values():
        torch.testing.assert_close(run(x, times)[0], wanted, rtol=0, atol=0.02)
    calls = {
        name: training_step(layer, lambda run=run: run(x, times)[0]) for name, run in ways.items()
    }
    seconds = race(benchmark, calls)
    report(
        "GRU-D, other ways in, ms",
        shape=str(shape)[1:-1],
        **{name: 1e3 * s for name, s in seconds.items()},
    )


MEMORY_PROBE = """
import sys, pytsm
from benchmarks.measure import peak_memory
from pytsm.timing import series, training_step
batch, steps, variables, size = map(int, sys.argv[2:])
layer = pytsm.nn.GRUD(variables, size)
with pytsm.backend(sys.argv[1]):
    training_step(layer, lambda: layer(*series(2, 2, variables))[0])()
    x, times = series(batch, steps, variables)
    print(peak_memory(training_step(layer, lambda: layer(x, times)[0])))
"""


@pytest.mark.parametrize(
    "shape", [(64, 200, 37, 64), (64, 2000, 37, 64), (64, 100, 100, 256)], ids=str
)
def test_training_memory(report, shape):
    def megabytes(backend):
        command = [sys.executable, "-c", MEMORY_PROBE, backend, *map(str, shape)]
        return int(subprocess.check_output(command)) / 1e6

    fused, plain = megabytes("auto"), megabytes("reference")
    report(
        "GRU-D, training memory",
        shape=str(shape)[1:-1],
        **{"MB": fused, "plain torch MB": plain, "share": f"{fused / plain:.0%}"},
    )
