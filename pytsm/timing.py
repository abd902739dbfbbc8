"""pytsm's kernels and their peers as calls to time, for ``pytsm bench`` and the benchmarks."""

import contextlib
import importlib
import io
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import pytsm
from pytsm.nn.attention import TimeAwareAttention
from pytsm.ops import backends
from pytsm.ops.least_squares import least_squares_attention

Calls = dict[str, Callable[[], Any]]


def time_in_turns(calls: Calls, seconds: float, turns: int = 3) -> dict[str, list[float]]:
    """The durations of each call, which gets about ``seconds`` in all, after one to warm up.

    The calls take turns, so a drift in the machine's speed falls on all alike.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(turns):
        for name, call in calls.items():
            now = time.perf_counter()
            stop = now + seconds / turns
            while (start := now) <= stop:
                call()
                now = time.perf_counter()
                samples[name].append(now - start)
    return samples


def finishing(calls: Calls, device: torch.device) -> Calls:
    """The calls, each of which waits until the device has done its work."""

    def finished(call: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: (call(), torch.get_device_module(device).synchronize(device))

    return {name: finished(call) for name, call in calls.items()}


def median_seconds(calls: Calls, seconds: float, device: torch.device) -> dict[str, float]:
    samples = time_in_turns(finishing(calls, device), seconds)
    return {name: statistics.median(times) for name, times in samples.items()}


def peer(name: str) -> ModuleType | None:
    """A peer's module if it is installed, without the banner that some print."""
    unseen = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with contextlib.suppress(ImportError), contextlib.redirect_stdout(unseen):
        return importlib.import_module(name)
    return None


def series(batch: int, steps: int, variables: int) -> tuple[Tensor, Tensor]:
    """Values of which a fifth are observed, and their uneven times."""
    x = torch.randn(batch, steps, variables)
    x[torch.rand_like(x) < 0.8] = torch.nan
    return x, torch.rand(batch, steps, dtype=torch.float64).cumsum(1)


def stepper(
    forward: Callable[[], Tensor], leaves: Iterable[Tensor], train: bool = True
) -> Callable[[], Any]:
    """A call that runs ``forward``, and with ``train`` also backward from a dense gradient."""
    if not train:
        return torch.no_grad()(forward)
    wanted, upstream = list(leaves), torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), wanted, upstream, allow_unused=True)


def training_step(module: nn.Module, forward: Callable[[], Tensor]) -> Callable[[], Any]:
    return stepper(forward, module.parameters())


def dense(kind: type[nn.GRU | nn.LSTM], x: Tensor, size: int) -> tuple[nn.Module, Any]:
    """One of torch's recurrent layers, on the values and their mask."""
    module = kind(2 * x.shape[2], size, batch_first=True, device=x.device)
    both = torch.cat([x.nan_to_num(), (~x.isnan()).float()], 2)
    return module, lambda: module(both)[0]


def pypots_grud(pypots: ModuleType, x: Tensor, times: Tensor, size: int) -> tuple[nn.Module, Any]:
    """PyPOTS's backbone. It takes gaps, masks and last values ready-made, outside the timing."""
    backbone = pypots.BackboneGRUD(*x.shape[1:], size).to(x.device)
    values, mask, mean = x.nan_to_num(), (~x.isnan()).float(), x.new_zeros(x.shape[2])
    gaps = times.diff(prepend=times[:, :1]).float()[..., None].expand_as(x).contiguous()
    return backbone, lambda: backbone(values, mask, gaps, mean, values)[0]


def _in_plain_torch(call: Callable[[], Any]) -> Callable[[], Any]:
    return pytsm.backend("reference")(call)


def grud(batch: int, steps: int, variables: int, hidden: int, device: torch.device) -> Calls:
    x, times = (tensor.to(device) for tensor in series(batch, steps, variables))
    layer = pytsm.nn.GRUD(variables, hidden, device=device)
    ours = training_step(layer, lambda: layer(x, times)[0])
    calls: Calls = {"pytsm": ours, "plain torch": _in_plain_torch(ours)}
    calls["torch.nn.GRU"] = training_step(*dense(nn.GRU, x, hidden))
    calls["torch.nn.LSTM"] = training_step(*dense(nn.LSTM, x, hidden))
    if pypots := peer("pypots.nn.modules.grud"):
        calls["PyPOTS"] = training_step(*pypots_grud(pypots, x, times, hidden))
    return calls


def attention(batch: int, steps: int, hidden: int, device: torch.device) -> Calls:
    """Rows have from 1 to ``steps`` visits."""
    heads = 1 if hidden % 4 else 4
    x = torch.randn(batch, steps, hidden, device=device)
    times = torch.rand(batch, steps, device=device).cumsum(1)
    lengths = torch.linspace(steps, 1, batch, device=device).long()
    padding = torch.arange(steps, device=device) >= lengths[:, None]
    layer = TimeAwareAttention(hidden, heads).to(device)
    padded = nn.TransformerEncoderLayer(hidden, heads, 4 * hidden, 0.0, batch_first=True).to(device)
    return {
        "pytsm": training_step(layer, lambda: layer(x, times, lengths)[0]),
        "torch.nn.TransformerEncoderLayer": training_step(padded, lambda: padded(x, None, padding)),
    }


def least_squares(
    batch: int, steps: int, variables: int, hidden: int, device: torch.device
) -> Calls:
    shapes = (batch, steps, hidden), (variables, hidden), (variables, hidden)
    leaves = nn.ParameterList(torch.randn(shape, device=device) for shape in shapes)
    x, (states, weight, bias) = torch.randn(batch, steps, variables, device=device), leaves
    ours = training_step(leaves, lambda: least_squares_attention(states, x, weight, bias)[0])
    return {"pytsm": ours, "plain torch": _in_plain_torch(ours)}


def faiss_searches(codes: np.ndarray, queries: np.ndarray, k: int) -> Calls:
    """FAISS's exact search at each setting that may be its fastest; none if it is not installed.

    Those are a heap and counting, each at FAISS's default SIMD level and at AVX2 if that is lower.
    """
    if not (faiss := peer("faiss")):
        return {}
    faiss.omp_set_num_threads(torch.get_num_threads())
    flat = faiss.IndexBinaryFlat(8 * codes.shape[1])
    flat.add(codes)

    def search(use_heap: bool) -> tuple[np.ndarray, np.ndarray]:
        flat.use_heap = use_heap
        return flat.search(queries, k)

    def search_with_avx2(use_heap: bool) -> tuple[np.ndarray, np.ndarray]:
        default = faiss.SIMDConfig.get_level()
        faiss.SIMDConfig.set_level(faiss.SIMDLevel_AVX2)
        found = search(use_heap)
        faiss.SIMDConfig.set_level(default)
        return found

    calls: Calls = {}
    for method, use_heap in ("heap", True), ("counting", False):
        calls[f"FAISS/{method}"] = partial(search, use_heap)
        if "avx512" in backends.instruction_sets() and hasattr(faiss, "SIMDConfig"):
            calls[f"FAISS/{method}, AVX2"] = partial(search_with_avx2, use_heap)
    return calls


def search(codes: int, queries: int, bits: int, k: int, device: torch.device) -> Calls:
    """Exact search in uniform codes. FAISS runs on the CPU, and must find the same distances."""
    index, rng = pytsm.HammingIndex(bits), np.random.default_rng(0)
    stored, asked = (rng.integers(0, 256, (n, bits // 8), np.uint8) for n in (codes, queries))
    index.add(stored)
    index.to(device)
    peers, distances = faiss_searches(stored, asked, k), index.search(asked, k)[0]
    if peers and not np.array_equal(peers["FAISS/heap"]()[0][:, :codes], distances[:, :codes]):
        raise RuntimeError("pytsm and FAISS found different distances")
    return {"pytsm": lambda: index.search(asked, k), **peers}
