"""``nn.GRUD`` under the tools that torch's own layers work with."""

import copy
import io

import pytest
import torch
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pytsm
from pytsm.nn import GRUD, GRUDState
from tests.grud_cases import gappy


def batch(rows, steps):
    return *gappy(rows, steps, 3), torch.randint(1, steps + 1, (rows,))


def with_gradients(layer, output):
    return output, torch.autograd.grad(output.square().sum(), list(layer.parameters()))


@pytest.mark.parametrize("shape", [{}, {"num_layers": 2, "bidirectional": True}], ids=str)
def test_compiles_once_for_all_sizes(shape):
    torch.compiler.reset()
    layer = GRUD(3, 9, **shape)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*batch(4, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in range(2, 52):
            given = batch(rows, 13 + rows % 3)
            assert_close(*(with_gradients(layer, run(*given)[0]) for run in (compiled, layer)))


@pytest.mark.parametrize("strict", [False, True])
def test_export_runs_at_another_length(strict):
    layer = GRUD(3, 9, bidirectional=True)
    rows, steps = torch.export.Dim("rows"), torch.export.Dim("steps")
    shapes = ({0: rows, 1: steps}, {0: rows, 1: steps}, {0: rows})
    with torch.no_grad():
        program = torch.export.export(layer, batch(4, 8), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    exported, given = torch.export.load(file).module(), batch(5, 13)
    assert_close(*(with_gradients(run, run(*given)[0]) for run in (exported, layer)))


def test_onnx_runs_any_batch_and_length_and_streams():
    runtime = pytest.importorskip("onnxruntime")
    layer, free = GRUD(3, 8).eval(), torch.export.Dim.DYNAMIC
    rows, both = {0: free}, {0: free, 1: free}
    example = (*batch(4, 7), layer.initial_state(4))
    shapes = (both, both, rows, GRUDState(*[rows] * 5))
    program = torch.onnx.export(layer, example, dynamic_shapes=shapes, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    state = layer.initial_state(5)
    for piece, steps in enumerate([13, 1, 2]):
        x, times, lengths = batch(5, steps)
        given = x, times + 100 * piece, lengths - (torch.arange(5) == piece).long()
        slots = zip(session.get_inputs(), (*given, *state), strict=True)
        found = session.run(None, {slot.name: t.numpy(force=True) for slot, t in slots})
        output, state = layer(*given, state)
        assert_close(list(map(torch.from_numpy, found)), [output, *state], equal_nan=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_tracing_onnx_exporter_is_refused(backend):
    with pytsm.backend(backend), pytest.raises(RuntimeError, match="dynamo=True"):
        torch.onnx.export(GRUD(3, 8), batch(4, 7), io.BytesIO(), dynamo=False)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_survives_a_huge_gap(backend, dtype):
    linear, layer, x = torch.nn.Linear(4, 3), GRUD(3, 8), torch.randn(2, 4, 4)
    times, mask = torch.tensor([0, 1, 100_001, 100_002]), torch.rand(2, 4, 3) > 0.7
    wanted, _ = layer(linear(x), times, mask=mask)
    with pytsm.backend(backend):
        with torch.autocast("cpu", dtype):
            mixed, _ = layer(linear(x), times, mask=mask)
        half = copy.deepcopy(layer).to(dtype)
        narrow, state = half(linear(x).to(dtype), times, mask=mask)
        assert half(linear(x).to(dtype), times + 10**6, state=state)[0].isfinite().all()
    assert narrow.dtype == dtype
    for output in (mixed, narrow):
        assert_close(output.float(), wanted, rtol=0, atol=0.02)
    (mixed.sum() + narrow.sum()).backward()
    assert all(p.grad.isfinite().all() for m in (linear, layer, half) for p in m.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    layer, (x, times, lengths) = GRUD(3, 8, dropout=0.3), batch(4, 6)

    def gradients(run):
        torch.manual_seed(0)
        layer.zero_grad()
        run(lambda x: layer(x, times, lengths)[0], x.requires_grad_()).sum().backward()
        return [parameter.grad for parameter in layer.parameters()]

    assert_close(
        gradients(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)),
        gradients(lambda f, x: f(x)),
    )


def test_meta_device():
    with torch.device("meta"):
        layer = GRUD(3, 8, num_layers=2, bidirectional=True)
        output, state = layer(torch.empty(2, 5, 3), torch.empty(2, 5), torch.tensor([2, 5]))
    assert (output.shape, state.hidden.shape) == ((2, 5, 16), (2, 16))
    layer.to_empty(device="cpu").reset_parameters()
    assert layer(*gappy(2, 5, 3))[0].isfinite().all()


def test_any_strides_in_eval_mode():
    layer, (x, times, lengths) = GRUD(3, 8, dropout=0.5).eval(), batch(8, 12)
    strided = (
        x.permute(2, 1, 0).contiguous().permute(2, 1, 0)[::2, ::2],
        times[::2, ::2],
        lengths[::2] // 2,
    )
    dense = [tensor.contiguous() for tensor in strided]
    assert_close(*(with_gradients(layer, layer(*given)[0].mT) for given in (strided, dense)))


def test_float64_passes_gradcheck_twice():
    layer, (x, times, lengths) = GRUD(3, 2).double(), batch(2, 3)
    seen, x = ~x.isnan(), x.nan_to_num().double().requires_grad_()
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: layer(x, times, lengths, mask=seen)[0], [x])


def test_function_transforms():
    layer, (x, times, _) = GRUD(3, 4), batch(3, 5)

    def loss(x, times):
        return layer(x[None], times[None])[0].sum()

    (wanted,) = torch.autograd.grad(layer(x.requires_grad_(), times)[0].sum(), x)
    assert_close(torch.func.vmap(torch.func.grad(loss))(x.detach(), times), wanted)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x[0].detach(), torch.ones(5, 3))
        assert_close(
            torch.autograd.forward_ad.unpack_dual(loss(dual, times[0])).tangent, wanted[0].sum()
        )


def test_parametrised_weights():
    layer, given = GRUD(3, 8), batch(2, 5)
    wanted = layer(*given)
    torch.nn.utils.parametrizations.weight_norm(layer, "weight_hh")
    assert_close(layer(*given), wanted)


def test_packed_sequences():
    layer, (x, times, lengths) = GRUD(3, 8, bidirectional=True), batch(6, 9)
    lengths[3] = 9
    packed = [rnn.pack_padded_sequence(t, lengths, True, enforce_sorted=False) for t in (x, times)]
    output, state = layer(*packed)
    assert_close((rnn.pad_packed_sequence(output, True)[0], state), layer(x, times, lengths))


def test_a_huge_batch_equals_its_halves():
    layer, (x, times) = GRUD(3, 4), gappy(70_000, 2, 3)
    halves = [layer(*half)[0] for half in zip(x.chunk(2), times.chunk(2), strict=True)]
    assert_close(layer(x, times)[0], torch.cat(halves))
