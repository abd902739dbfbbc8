"""Random GRU-D problems, and the comparison of a backend with the float64 reference."""

import torch

from pytsm.nn.grud import GRUD
from pytsm.ops.grud import Inputs, grud
from pytsm.ops.grud_reference import reference

CONSTANTS = ("times", "lengths", "keep", "gap", "time", "mean")


def gappy(batch, steps, variables):
    """Values of which half are missing, and irregular times."""
    x = torch.randn(batch, steps, variables)
    x[torch.rand_like(x) < 0.5] = torch.nan
    return x, torch.rand(batch, steps, dtype=torch.float64).cumsum(1)


def random_inputs(
    batch, steps, variables, size, variant="decay", ragged=True, state=True, dropout=True, seed=0
):
    """Inputs with half the values missing, and decays on both sides of their relus."""
    torch.manual_seed(seed)
    weights = dict.fromkeys(Inputs._fields)
    weights.update(GRUD(variables, size, variant=variant).state_dict())
    for name, weight in weights.items():
        if weight is not None and name.startswith(("decay", "mean")):
            weight.normal_(0, 0.5 / variables if name == "decay_h_weight" else 0.5)
    x, times = gappy(batch, steps, variables)
    inputs = Inputs(**weights)._replace(x=x)
    if ragged:
        inputs = inputs._replace(times=1000 + times, lengths=torch.randint(steps + 1, (batch,)))
    if state:
        inputs = inputs._replace(
            hidden=torch.randn(batch, size),
            last=torch.randn(batch, variables),
            gap=torch.rand(batch, variables),
            time=999 + torch.rand(batch, dtype=torch.float64),
        )
    if dropout:
        paths = 1 + (inputs.weight_mh is not None) + (inputs.weight_dh is not None)
        inputs = inputs._replace(keep=(torch.rand(batch, paths * variables + size) > 0.3) / 0.7)
    return inputs


def results_and_gradients(run, inputs, forward_fill=False, dtype=torch.float32, device="cpu"):
    """Every result, and the gradients of a fixed random sum of them, by name, on the CPU."""
    tensors = {}
    for name, tensor in inputs._asdict().items():
        if tensor is not None:
            tensor = tensor.to(device, dtype if tensor.dtype is torch.float32 else None, copy=True)
            tensors[name] = tensor.requires_grad_(name not in CONSTANTS)
    outputs = run(inputs._replace(**tensors), forward_fill)
    generator = torch.Generator().manual_seed(1)
    loss = sum((t * torch.randn(t.shape, generator=generator).to(t)).sum() for t in outputs[:3])
    leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    loss = loss + 0 * leaves["bias"].sum()  # without steps, the reference uses no parameter
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    found = outputs._asdict() | dict(
        zip((f"grad_{name}" for name in leaves), gradients, strict=True)
    )
    return {name: tensor.detach().cpu() for name, tensor in found.items()}


def assert_matches_reference(inputs, forward_fill=False, device="cpu", run=grud):
    """Float32 results are within 2e-5 of the float64 reference, relative to each one's scale."""
    found = results_and_gradients(run, inputs, forward_fill, device=device)
    wanted = results_and_gradients(reference, inputs, forward_fill, torch.float64)
    for name, tensor in wanted.items():
        scale = max(1, tensor.abs().max().item()) if tensor.numel() and name != "time" else 0
        torch.testing.assert_close(
            found[name].double(),
            tensor.double(),
            rtol=0,
            atol=2e-5 * scale,
            equal_nan=name == "time",
            msg=lambda message, name=name: f"{name}: {message}",
        )
