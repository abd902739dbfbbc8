"""The least-squares attention beside plain torch, forward plus backward."""

import pytest
import torch

from benchmarks.measure import peak_memory, race
from pytsm.ops.least_squares import least_squares_attention, ridge_regression

RIDGE = 0.1


def by_cholesky(states, x, weight, bias, ridge):
    """The reference, less its care for missing values."""
    basis = torch.tanh(torch.addcmul(bias, x[..., None], weight))
    coefficients = ridge_regression(basis, states, ridge * weight.shape[1])
    return (coefficients[..., None, :] @ basis).squeeze(-2), coefficients


def by_solve(states, x, weight, bias, ridge):
    """Its backward pass is cheaper than Cholesky's."""
    basis = torch.tanh(torch.addcmul(bias, x[..., None], weight))
    variables, width = weight.shape
    identity = ridge * width * torch.eye(min(variables, width))
    if variables <= width:
        coefficients = torch.linalg.solve(basis @ basis.mT + identity, basis @ states[..., None])
    else:
        coefficients = basis @ torch.linalg.solve(basis.mT @ basis + identity, states[..., None])
    return (coefficients.mT @ basis).squeeze(-2), coefficients.squeeze(-1)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 12, 45, 32),
        (64, 12, 1, 32),
        (64, 12, 9, 128),
        (64, 12, 45, 32),
        (64, 12, 45, 128),
        (640, 12, 45, 128),
        (37, 23, 101, 67),
        (16, 12, 1000, 32),
    ],
    ids=str,
)
def test_forward_and_backward(benchmark, report, shape):
    *cells, variables, width = shape
    sizes = (*cells, width), (*cells, variables), (variables, width), (variables, width)
    inputs = [torch.randn(size, requires_grad=True) for size in sizes]
    upstream = torch.randn(sizes[0])

    def call(op):
        return lambda: torch.autograd.grad(op(*inputs, RIDGE)[0], inputs, upstream)

    ours = call(least_squares_attention)
    peers = {"cholesky": call(by_cholesky), "solve": call(by_solve)}
    for peer in peers.values():
        for got, want in zip(ours(), peer(), strict=True):
            torch.testing.assert_close(got, want, rtol=0, atol=1e-3 * want.abs().max().item())
    times = race(benchmark, {"pytsm": ours} | peers)
    best = min(times[name] for name in peers)
    memory, least = peak_memory(ours), min(map(peak_memory, peers.values()))
    report(
        "Least-squares attention, forward plus backward",
        shape=", ".join(map(str, shape)),
        ms=1e3 * times["pytsm"],
        torch_ms=1e3 * best,
        speedup=best / times["pytsm"],
        MB=memory / 1e6,
        torch_MB=least / 1e6,
    )
