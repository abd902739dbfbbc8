"""What only a GPU can show: streams, devices, graphs, and sizes past the emulator's reach."""

import contextlib

import pytest
import torch

import pytsm
from pytsm.ops.hamming import hamming_topk
from tests.grud_cases import assert_matches_reference, random_inputs

pytestmark = pytest.mark.gpu
SIZES = pytest.mark.parametrize("size", [64, 128, 200])


def problem(size, device="cuda", batch=40, steps=30):
    inputs = random_inputs(batch, steps, 5, 1)
    layer = pytsm.nn.GRUD(5, size).to(device)
    return layer, [tensor.to(device) for tensor in (inputs.x, inputs.times, inputs.lengths)]


def step(layer, arguments):
    output, _ = layer(*arguments)
    return output.detach(), *torch.autograd.grad(output.square().sum(), list(layer.parameters()))


def search_problem(device="cuda"):
    torch.manual_seed(0)
    codes = torch.randint(256, (100_000, 8), dtype=torch.uint8)
    index = pytsm.HammingIndex(64)
    index.add(codes)
    return index.to(device), codes[:20].to(device)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_device=False)


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_kernels_are_in_use():
    layer, arguments = problem(64)
    index, queries = search_problem()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(layer, arguments), index.search(queries, 5)
        torch.cuda.synchronize()
    names = " ".join(event.key for event in profile.key_averages())
    assert "grud_narrow_backward" in names and "hamming_scan" in names


@pytest.mark.parametrize(
    "shape",
    [(64, 200, 37, 64), (150, 48, 37, 128), (64, 50, 100, 256), (9, 5, 3, 1024), (3, 3, 3, 2048)],
    ids=str,
)
def test_real_sizes(shape):
    assert_matches_reference(random_inputs(*shape), device="cuda")


@pytest.mark.parametrize("size", [8, 130])
def test_a_batch_past_the_grid_limit_equals_its_halves(size):
    layer, arguments = problem(size, batch=70_000, steps=2)
    whole = step(layer, arguments)
    first, second = (
        step(layer, half) for half in zip(*(a.chunk(2) for a in arguments), strict=True)
    )
    assert_same(whole[0], torch.cat([first[0], second[0]]))
    for total, a, b in zip(whole[1:], first[1:], second[1:], strict=True):
        torch.testing.assert_close(total, a + b, rtol=0, atol=1e-4 * total.abs().max().item())


@SIZES
def test_a_step_never_waits_and_replays_from_a_graph(size):
    layer, arguments = problem(size)
    with torch.cuda.stream(stream := torch.cuda.Stream()), no_synchronisation():
        step(layer, arguments)
    stream.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        replayed = step(layer, arguments)
    arguments[0].mul_(2)
    arguments[2].copy_(arguments[2].flip(0))  # the graph holds no length
    graph.replay()
    assert_same(replayed, step(layer, arguments))


@SIZES
def test_a_side_stream_gives_the_same_result(size):
    layer, (x, times, lengths) = problem(size)
    index, queries = search_problem()
    wanted = step(layer, (x, times, lengths)), index.search(queries, 5)
    late_x, late_queries = torch.zeros_like(x), torch.zeros_like(queries)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # work on any other stream would read the zeros
        late_x.copy_(x), late_queries.copy_(queries)
        found = step(layer, (late_x, times, lengths)), index.search(late_queries, 5)
    torch.cuda.synchronize()
    assert_same(found, wanted)


@SIZES
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(size):
    results = []
    for device in ("cuda:0", "cuda:1"):
        index, queries = search_problem(device)
        results.append((step(*problem(size, device)), index.search(queries, 5)))
    assert torch.cuda.current_device() == 0
    assert_same(*results)


def test_a_model_fitted_on_the_gpu_predicts_the_same_on_the_cpu(tmp_path):
    panel, died = pytsm.datasets.simulate_icu(200)
    model = pytsm.GRUDClassifier(max_epochs=2, device="cuda", random_state=0).fit(panel, died)
    model.save(tmp_path / "model")
    loaded = pytsm.load(tmp_path / "model").set_params(device="cpu")
    torch.testing.assert_close(
        loaded.predict_proba(panel), model.predict_proba(panel), rtol=0, atol=1e-4
    )


def test_rows_past_32_bits():
    rows = (1 << 32) + 1000
    if torch.cuda.mem_get_info()[0] < 2 * rows:
        pytest.skip("needs 9 GB of GPU memory")
    codes = torch.zeros(rows, 1, dtype=torch.uint8, device="cuda")
    planted = [5, (1 << 31) + 7, rows - 1]
    for row in planted:
        codes[row] = 255
    distances, found = hamming_topk(codes[5:6], codes, 4)
    assert found.tolist() == [[*planted, 0]] and distances.tolist() == [[0, 0, 0, 8]]
