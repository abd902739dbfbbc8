"""What the attention and pooling ops have in common."""

import pytest
import torch

import pytsm
from pytsm.ops import backends
from tests.ragged_cases import (
    CONSTANTS,
    OPS,
    assert_near,
    attention_inputs,
    prepared,
    results_and_gradients,
)


@pytest.fixture(params=OPS)
def name(request):
    return request.param


def case(name, lengths):
    op, make = OPS[name]
    return op, make(lengths, timed=True) if make is attention_inputs else make(lengths)


def first(results):
    return results[0] if isinstance(results, tuple) else results


def test_opcheck(name):
    inputs = prepared(case(name, [3, 0, 5])[1])
    torch.library.opcheck(
        getattr(torch.ops.pytsm, name), (*inputs.values(), backends.choose("cpu"))
    )


def test_threads_do_not_change_a_bit(name, set_threads):
    op, inputs = case(name, [200, 3, 0, 150, 90])
    runs = []
    for threads in (1, 2, 5):
        set_threads(threads)
        runs.append(results_and_gradients(op, prepared(inputs)))
    for key in runs[0]:
        assert torch.equal(runs[0][key], runs[1][key]), key
        assert torch.equal(runs[0][key], runs[2][key]), key


def test_any_strides(name):
    op, inputs = case(name, [4, 6])
    spread = {
        key: torch.stack([value, value], -1)[..., 0] if torch.is_tensor(value) else value
        for key, value in inputs.items()
    }
    expected = results_and_gradients(op, prepared(inputs))
    torch.testing.assert_close(results_and_gradients(op, prepared(spread)), expected)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_nan_stays_in_its_sequence(name, backend):
    op, inputs = case(name, [3, 4, 5])
    with pytsm.backend(backend):
        clean = first(op(**inputs))
        next(iter(inputs.values()))[4] = torch.nan
        dirty = first(op(**inputs))
    spoilt = dirty.flatten(1).isnan().all(1)
    assert (
        spoilt.nonzero().flatten().tolist()
        == {"attention": [3, 4, 5, 6], "pooling": [1], "running_pooling": [4, 5, 6]}[name]
    )
    assert torch.equal(dirty[~spoilt], clean[~spoilt])


def test_second_derivatives_and_gradients_of_time_are_the_references(name):
    op, inputs = case(name, [3, 0, 5])

    def derivatives(wide, of_time):
        given = prepared(inputs, wide=wide)
        leaves = [value for key, value in given.items() if key not in CONSTANTS]
        if of_time and name != "running_pooling":
            leaves.append(given.get("times", given.get("ages")).requires_grad_())
        once = torch.autograd.grad(first(op(**given)).square().sum(), leaves, create_graph=True)
        twice = torch.autograd.grad(sum(gradient.square().sum() for gradient in once), leaves)
        return [gradient.detach() for gradient in once + twice]

    for of_time in (False, True):
        for pair in zip(derivatives(False, of_time), derivatives(True, of_time), strict=True):
            assert_near(*pair, 1e-4)


def test_torch_func(name):
    op, inputs = case(name, [3, 2])
    key, value = next(iter(inputs.items()))

    def function(value):
        return first(op(**inputs | {key: value}))

    expected = torch.autograd.functional.jacobian(function, value)
    torch.testing.assert_close(torch.func.jacrev(function)(value), expected)
    torch.testing.assert_close(torch.func.jacfwd(function)(value), expected)


@pytest.mark.parametrize("offsets", [[1, 3, 5], [0, 3, 6], [0, 7, 5], [0, -1, 5], [0.0, 3.0, 5.0]])
def test_bad_offsets_are_refused_by_the_op_and_by_the_kernel(name, offsets):
    op, inputs = case(name, [3, 2])
    inputs["offsets"] = torch.tensor(offsets)
    with pytest.raises(ValueError, match="offsets must"):
        op(**inputs)
    with pytest.raises(ValueError, match="offsets"):
        getattr(torch.ops.pytsm, name)(*inputs.values(), backends.choose("cpu"))


def test_a_program_from_another_cpu_runs_on_this_ones_kernels(name, monkeypatch):
    op, inputs = case(name, [3, 2])
    with pytsm.backend("baseline"):
        expected = first(op(**inputs))
    monkeypatch.setattr(backends, "instruction_sets", lambda: ("baseline",))
    assert torch.equal(first(getattr(torch.ops.pytsm, name)(*inputs.values(), "avx512")), expected)
