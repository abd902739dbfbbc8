"""Runs the Triton kernels without a GPU, each way in a process of its own.

Triton reads TRITON_INTERPRET when it is imported, so one process cannot both interpret and compile.
"""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from pytsm.ops import backends
from pytsm.ops.steps import lay_out_steps
from tests import ragged_cases
from tests.cuda import machine_code


def _route_cpu_tensors_to_triton():
    backends.choose = lambda device_type, gpu="cuda": gpu if gpu == "triton" else "reference"
    torch.set_num_threads(1)


def start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    _route_cpu_tensors_to_triton()
    import triton.language as tl
    from triton.runtime import interpreter

    # The interpreter holds bfloat16 as raw bits, and its dot multiplies those.
    dot = interpreter.InterpreterBuilder.create_dot

    def widened(block):
        if block.dtype != tl.bfloat16:
            return block
        values = (block.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(values, tl.float32)

    interpreter.InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(
        builder, widened(a), widened(b), *rest
    )

    # Triton 3.6 calls int() on a loop bound of shape [1], which NumPy 2.4 refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


def check_pooling_with_two_programs(lengths):
    with mock.patch("pytsm.kernels.pooling.MAX_PROGRAMS", 2):
        ragged_cases.check_op("pooling", lengths)


def check_bounds(name, offsets):
    """With these offsets, each load and store lies inside one of its launch's buffers."""
    from triton.runtime import interpreter

    spans, builder, executor = [], interpreter.InterpreterBuilder, interpreter.GridExecutor
    launch = executor.__call__

    def note_buffers(self, **named):
        tensors = filter(torch.is_tensor, named.values())
        spans[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        launch(self, **named)

    def guarded(access, mask_place):
        def check_then_access(self, *given, **named):
            used = given[0].data[np.broadcast_to(given[mask_place].data, given[0].data.shape) != 0]
            assert any(((low <= used) & (used < high)).all() for low, high in spans)
            return access(self, *given, **named)

        return check_then_access

    op, make = ragged_cases.OPS[name]
    options = {"timed": True, "heads": 1} if name == "attention" else {}
    inputs = make([1] * (len(offsets) - 1), **options) | {"offsets": torch.tensor(offsets)}
    with (
        mock.patch("pytsm.ops.ragged.can_read", return_value=False),  # as on a GPU
        mock.patch.object(executor, "__call__", note_buffers),
        mock.patch.object(builder, "create_masked_load", guarded(builder.create_masked_load, 1)),
        mock.patch.object(builder, "create_masked_store", guarded(builder.create_masked_store, 2)),
        np.errstate(all="ignore"),
    ):
        ragged_cases.results_and_gradients(op, ragged_cases.prepared(inputs))
    assert spans


def start_compiler(cache):
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_CACHE_DIR"] = cache
    _route_cpu_tensors_to_triton()


@contextlib.contextmanager
def _compiling_for(capability):
    """Inside, a launch only compiles. Yields the distinct binaries, by their hash."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock()
    driver.get_current_device.return_value = capability  # Triton keeps binaries by device
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    binaries, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **named):
        binary = run(kernel, *arguments, warmup=True, **named)
        assert binary.asm["cubin"]
        binaries[binary.hash] = binary

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield binaries


def compile_op(name, capability, batches, **options):
    """Takes the op forward and backward over each list of lengths.

    Returns the bytes of shared memory and of spills, for each distinct binary that was asked for.
    """
    op, make = ragged_cases.OPS[name]
    with _compiling_for(capability) as binaries:
        for lengths in batches:
            ragged_cases.results_and_gradients(op, ragged_cases.prepared(make(lengths, **options)))
    return [(binary.metadata.shared, _spilled_bytes(binary)) for binary in binaries.values()]


def compile_steps(capability, batches):
    """How many binaries it takes to find the real steps of these batches."""
    with _compiling_for(capability) as binaries:
        for lengths in batches:
            lay_out_steps(torch.zeros(len(lengths), max(lengths)), lengths, torch.float32)
    return len(binaries)


def _spilled_bytes(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        listing = machine_code.cuobjdump(file.name, "--dump-resource-usage")
    (usage,) = machine_code.resource_usage(listing).values()
    return usage["STACK"]
