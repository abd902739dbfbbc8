"""GRU-D on ``SparseValues`` against the dense reference."""

import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pytsm
from pytsm.encoders.grud import GRUDEncoder
from pytsm.nn import GRUD, SparseValues
from pytsm.nn.grud import VARIANTS
from pytsm.ops import grud as op
from tests.grud_cases import assert_matches_reference, random_inputs, results_and_gradients

SPARSE_VARIANTS = [name for name, weights in VARIANTS.items() if "weight_dh" not in weights]


def thinned(x, density):
    """Each row has about a third of the variables."""
    absent = (torch.rand_like(x) > density) | (torch.rand_like(x[:, :1]) > 0.3)
    return x.masked_fill(absent, math.nan)


def shuffled(sparse):
    """The same measurements in a random order within each step."""
    steps = torch.arange(len(sparse.offsets) - 1).repeat_interleave(sparse.offsets.diff())
    order = (steps + torch.rand(len(steps), generator=torch.Generator()).double()).argsort()
    return SparseValues(sparse.values[order], sparse.columns[order], sparse.offsets)


def on_sparse_kernel(inputs, forward_fill):
    batch, steps, _ = inputs.x.shape
    lengths = torch.full((batch,), steps) if inputs.lengths is None else inputs.lengths
    sparse = shuffled(SparseValues.from_dense(inputs.x, lengths))
    inputs = inputs._replace(x=torch.empty(batch, steps, 0), lengths=lengths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(op, "_sparse_kernel_wins", lambda *_: True)
        return op.run_cell(inputs, forward_fill, True, sparse)


def batch(rows=4, steps=9, variables=300):
    """Padded values, the same as ``SparseValues``, times and lengths."""
    x, lengths = thinned(torch.randn(rows, steps, variables), 0.1), torch.arange(rows) * 4 % steps
    times = torch.rand(rows, steps, dtype=torch.float64).cumsum(1)
    return x, shuffled(SparseValues.from_dense(x, lengths)), times, lengths


@given(
    sizes=st.tuples(st.integers(0, 9), st.integers(0, 80), st.integers(1, 300), st.integers(1, 70)),
    variant=st.sampled_from(SPARSE_VARIANTS),
    extras=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    density=st.sampled_from([0, 0.05, 1]),
    has_mean=st.booleans(),
    threads=st.sampled_from([1, 3]),
)
def test_any_shape(
    instruction_set, set_threads, sizes, variant, extras, density, has_mean, threads
):
    set_threads(threads)
    inputs = random_inputs(*sizes, variant, *extras)
    inputs = inputs._replace(x=thinned(inputs.x, density), mean=inputs.mean * has_mean)
    assert_matches_reference(inputs, variant == "forward", run=on_sparse_kernel)


@pytest.mark.parametrize("variant", SPARSE_VARIANTS)
@pytest.mark.parametrize("state", [False, True])
def test_many_slabs_and_variables(set_threads, variant, state):
    set_threads(2)
    inputs = random_inputs(101, 7, 270, 33, variant, state=state)
    inputs = inputs._replace(x=thinned(inputs.x, 0.2))
    assert_matches_reference(inputs, variant == "forward", run=on_sparse_kernel)
    first, second = (results_and_gradients(on_sparse_kernel, inputs) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("state", [False, True])
def test_a_huge_gap_that_every_variable_then_ends_leaves_no_trace(instruction_set, state):
    """The hidden decay's running product loses terms a million times the size of what is left."""
    inputs = random_inputs(2, 30, 20, 8, state=state)._replace(lengths=None)
    inputs.decay_h_weight.abs_()
    inputs.times[:, 5:] += 1e7
    inputs.x[:, 5] = 0.5
    if state:
        inputs.gap.add_(1e6)
    assert_matches_reference(inputs, run=on_sparse_kernel)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}], ids=str)
def test_the_layer_gives_what_it_gives_on_padded_values(variant, options):
    layer, (x, sparse, *rest) = GRUD(300, 9, variant=variant, dropout=0.3, **options), batch()

    def run(values):
        torch.manual_seed(1)
        output, state = layer(values, *rest)
        return output, state, torch.autograd.grad(output.square().sum(), list(layer.parameters()))

    assert_close(run(sparse), run(x), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_other_dtypes_and_backends(dtype, backend):
    layer, (x, sparse, *rest) = GRUD(300, 9, dtype=dtype), batch()
    sparse = SparseValues(sparse.values.to(dtype), sparse.columns.int(), sparse.offsets.int())
    with pytsm.backend(backend):
        assert_close(layer(sparse, *rest), layer(x.to(dtype), *rest), equal_nan=True)


def test_times_or_lengths_alone_give_the_shape():
    layer, (x, sparse, times, lengths) = GRUD(300, 9), batch()
    assert_close(layer(sparse, lengths=lengths)[0], layer(x[:, :8], lengths=lengths)[0])
    assert_close(layer(SparseValues.from_dense(x), times), layer(x, times))
    with pytest.raises(ValueError, match="need lengths, or times"):
        layer(sparse)


def test_nan_is_missing():
    layer, (_, sparse, times, lengths) = GRUD(300, 9), batch()
    sparse.values[::3] = math.nan
    output = layer(sparse._replace(values=sparse.values.requires_grad_()), times, lengths)[0]
    assert_close(output, layer(sparse.dense(lengths, 9, 300), times, lengths)[0])
    assert not torch.autograd.grad(output.sum(), sparse.values)[0][::3].any()


@pytest.mark.parametrize("piece", [1, 4])
def test_streaming_equals_one_call(piece):
    layer, (x, _, times, _) = GRUD(300, 9), batch()
    layer.mean.normal_()
    state = None
    for values, clock in zip(x.split(piece, 1), times.split(piece, 1), strict=True):
        state = layer.final(SparseValues.from_dense(values), clock, state=state)
    ends = state, layer.final(x, times)
    assert_close(*ends)
    assert_close(*(torch.autograd.grad(end.hidden.sum(), list(layer.parameters())) for end in ends))


def test_gradients_from_a_detached_state():
    layer, (x, sparse, times, lengths) = GRUD(300, 9), batch()
    with torch.no_grad():
        state = layer.final(x.flip(0), times - 10)
    ends = (layer.final(values, times, lengths, state).hidden for values in (sparse, x))
    assert_close(*(torch.autograd.grad(end.sum(), list(layer.parameters())) for end in ends))


def test_the_padded_batch_is_never_built(monkeypatch):
    layer, (_, sparse, *rest) = GRUD(300, 9, bidirectional=True), batch()
    monkeypatch.delattr(SparseValues, "dense")
    layer(sparse, *rest)[0].sum().backward()
    assert layer.weight_ih.grad.any()


def test_second_derivatives_compile_and_export():
    layer, (_, sparse, *rest) = GRUD(300, 9), batch()
    values = sparse.values.requires_grad_()

    def curvature():
        (slope,) = torch.autograd.grad(
            layer(sparse, *rest)[0].abs().sum(), values, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), layer.weight_hh)

    found = curvature()
    with pytsm.backend("reference"):
        assert_close(found, curvature())
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    outputs = [run(sparse, *rest)[0] for run in (compiled, layer)]
    assert_close(*((each, torch.autograd.grad(each.sum(), values)) for each in outputs))
    torch.export.save(torch.export.export(layer, (sparse, *rest)), file := io.BytesIO())
    assert_close(torch.export.load(file).module()(sparse, *rest)[0], outputs[1])


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"columns": [3, 300, 5]}, "no such variable, of 300, at row 0, step 0, variable 300"),
        ({"columns": [3, 4, -1]}, "no such variable, of 300, at row 1, step 0, variable -1"),
        ({"columns": [3, 3, 5]}, "two values at row 0, step 0, variable 3"),
        ({"columns": [3, 4]}, r"x.columns must have shape \[3\]"),
        ({"values": [0, 0, math.inf]}, "infinite at row 1, step 0, variable 5"),
        ({"offsets": [0, 2, 3]}, "must have 4 entries"),
        ({"offsets": [0, 9, 2, 3]}, "must rise from 0 to the 3 values"),
        ({"offsets": [1, 2, 2, 3]}, "must rise from 0 to the 3 values"),
        ({"offsets": [0, 2, 2, 2]}, "must rise from 0 to the 3 values"),
        ({"lengths": [3, 0]}, "lengths is not between 0 and the number of steps at row 0"),
        ({"times": [1, 0]}, "times runs backwards at row 0, step 1"),
    ],
)
def test_bad_measurements(backend, change, message):
    good = {"values": [0.0, 1, 2], "columns": [3, 4, 5], "offsets": [0, 2, 2, 3]}
    given_ = good | {"times": [0, 1], "lengths": [2, 1]} | change
    *parts, times, lengths = map(torch.tensor, given_.values())
    with pytsm.backend(backend), pytest.raises(ValueError, match=message):
        GRUD(300, 9)(SparseValues(*parts), times, lengths)


def test_torchs_sparse_layouts_are_refused():
    with pytest.raises(TypeError, match="zeros or missing values"):
        GRUD(3, 4)(torch.ones(1, 2, 3).to_sparse())


@pytest.mark.parametrize(
    ("variant", "backend", "sparse"),
    [("decay", "auto", True), ("simple", "auto", False), ("decay", "reference", False)],
)
def test_estimators_size_batches_as_padded_where_the_layer_will_pad(variant, backend, sparse):
    with pytsm.backend(backend):
        assert GRUDEncoder(300, 9, variant=variant).takes_sparse is sparse
