"""A pretend GPU, which shows without hardware what code would ask of a real one.

Inside ``pretend_gpu()``, a tensor that is sent to "cuda" stays in main memory but is tagged, and
says that it is on ``cuda:0``. Every torch operation then passes through CUDA's rules: tensors of
two devices may not meet, and NumPy cannot read a tagged tensor. The results are real, so whole fits
run. Three things are recorded:

- operations: each would launch at least one kernel;
- waits: the host would stop until the GPU has finished all earlier work;
- atomic sums: their order, and so their rounding, would differ from run to run.

A CUDA or Triton op is played by its CPU kernel, and counts as one operation.
"""

import contextlib
import sys
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch._dynamo  # loaded later, it would keep the patched methods of Tensor for good
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pytsm.ops import backends, fused
from pytsm.training.adam import Adam

aten, Plain = torch.ops.aten, torch._C.TensorBase  # Plain has the methods that are not patched
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")

# The host needs these results, or their sizes, before it can go on.
_WAITING = {
    aten._local_scalar_dense,
    aten._linalg_check_errors,
    aten._unique2,
    aten.bincount,
    aten.cholesky_solve,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ATOMIC = {aten.index_add, aten.index_add_, aten.scatter_add, aten.scatter_add_}
_WITHOUT_KERNEL = {
    aten._local_scalar_dense,
    aten._unsafe_view,
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.lift_fresh,
    aten.new_empty,
    aten.new_empty_strided,
    aten.squeeze_,
    aten.transpose_,
    aten.unsqueeze_,
}


@dataclass
class Work:
    """Operations by name, and waits and atomic sums by name and by the line that caused them."""

    operations: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    atomics: Counter = field(default_factory=Counter)
    copied_bytes: int = 0


class Recorder:
    """``current`` is the work since the last training step, and ``steps`` has that of each step.

    A step runs from one update of the weights to the next, so it includes making its batch. An
    epoch's first step is left out, because it cannot be told from the epoch's preparation.
    """

    def __init__(self):
        self.current, self.steps, self.within_epoch = Work(), [], False

    def wait(self, cause):
        self.current.waits[f"{cause} at {_caller()}"] += 1

    def end_step(self):
        if self.within_epoch:
            self.steps.append(self.current)
        self.current, self.within_epoch = Work(), True


def _caller():
    """The innermost line of pytsm that is running."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("pytsm."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "the caller"


# Tags belong to the storage, so that views share them.
def _tag(tensor, place):
    Plain.untyped_storage(tensor).pretend_place = place
    return tensor


def _place(tensor):
    return getattr(Plain.untyped_storage(tensor), "pretend_place", "host")


def on_gpu(tensor):
    return _place(tensor) == "gpu"


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _unobserved():
    """Runs operations without the rules."""
    return torch._C._DisableTorchDispatch()


def _record_transfer(recorder, source, non_blocking):
    """Only a non-blocking copy from pinned memory is sure to leave the host free."""
    recorder.current.operations["transfer"] += 1
    recorder.current.copied_bytes += source.nbytes
    if source.numel() and not (non_blocking and _place(source) == "pinned"):
        recorder.wait("copy to the host" if on_gpu(source) else "copy to the GPU")


def _collides(dim, index):
    """Whether an ``index_add`` or a ``scatter_add`` adds two numbers to one place."""
    dim = dim if index.dim() > 1 else 0
    return bool((index.sort(dim).values.diff(dim=dim) == 0).any())


class _DeviceRules(TorchDispatchMode):
    def __init__(self, recorder):
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, op = dict(kwargs or {}), function.overloadpacket
        given = _tensors((args, kwargs))
        if op is aten.copy_ and on_gpu(args[0]) != on_gpu(args[1]):
            non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
            if args[1].dim() or on_gpu(args[1]):  # a number from the host is only a fill
                _record_transfer(self.recorder, args[1], non_blocking)
            return function(*args, **kwargs)

        # A backward formula in C++ makes new tensors on the real device of its inputs.
        in_backward = not given and torch._C._current_autograd_node() is not None
        runs_on_gpu = _is_cuda(kwargs.get("device")) or any(map(on_gpu, given)) or in_backward
        place = "gpu" if runs_on_gpu else None
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"], place = False, "pinned"
        if runs_on_gpu:
            self._check(function, args, kwargs, given)
            if "device" in kwargs:
                kwargs["device"] = CPU
        result = function(*args, **kwargs)
        for tensor in _tensors(result) if place else ():
            _tag(tensor, place)
        return result

    def _check(self, function, args, kwargs, given):
        op, work = function.overloadpacket, self.recorder.current
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{function} on the GPU got a CPU generator at {_caller()}")
        indices = _tensors(args[1]) if op in _INDEXING else []
        for tensor in given:
            if tensor.dim() and not on_gpu(tensor):
                if not (on_gpu(args[0]) and any(tensor is index for index in indices)):
                    raise RuntimeError(f"{function} got tensors on two devices at {_caller()}")
                self.recorder.wait("index from the host")
        has_mask = any(index.dtype is torch.bool for index in indices)
        unknown_size = op is aten.repeat_interleave and kwargs.get("output_size") is None
        if op in _WAITING or has_mask or unknown_size:
            self.recorder.wait(op.__name__)
        if op in _ATOMIC and args[0].is_floating_point() and _collides(*args[1:3]):
            work.atomics[f"{op.__name__} at {_caller()}"] += 1
        if not function.is_view and op not in _WITHOUT_KERNEL:
            work.operations[op.__name__] += 1


class _Transfer(torch.autograd.Function):
    """A copy on the other device."""

    @staticmethod
    def forward(ctx, tensor, recorder, non_blocking):
        ctx.recorder = recorder
        _record_transfer(recorder, tensor, non_blocking)
        with _unobserved():
            return _tag(tensor.detach().clone(), "host" if on_gpu(tensor) else "gpu")

    @staticmethod
    def backward(ctx, gradient):
        return _Transfer.apply(gradient, ctx.recorder, False), None, None


def _tensor_methods(recorder):
    """What a tensor does differently, for the calls that never reach the rules."""

    def to(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = args[0].device, args[0].dtype
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and _is_cuda(device) != on_gpu(tensor):
            tensor, copy = _Transfer.apply(tensor, recorder, non_blocking), False
        layout = layout or torch.preserve_format
        return Plain.to(tensor, dtype or tensor.dtype, copy=copy, memory_format=layout)

    def numpy(tensor, force=False):
        if on_gpu(tensor) and not force:
            raise TypeError(f"NumPy cannot read a tensor on the GPU, at {_caller()}")
        tensor = to(tensor, CPU)
        with _unobserved():
            return Plain.numpy(tensor, force=force)

    def tolist(tensor):
        tensor = to(tensor, CPU)
        with _unobserved():
            return Plain.tolist(tensor)

    return {
        "device": property(lambda tensor: GPU if on_gpu(tensor) else Plain.device.__get__(tensor)),
        "is_cpu": property(lambda tensor: not on_gpu(tensor)),
        "is_cuda": property(on_gpu),
        "is_pinned": lambda tensor: _place(tensor) == "pinned",
        "pin_memory": lambda tensor: _tag(tensor.clone(), "pinned"),
        "record_stream": lambda tensor, stream: None,
        "cpu": lambda tensor: to(tensor, CPU),
        "to": to,
        "numpy": numpy,
        "tolist": tolist,
    }


def _made_on_host(make):
    """``torch.tensor`` and its kin build on the host, and then copy."""

    def make_and_copy(data, dtype=None, device=None, **options):
        tensor = make(data, dtype=dtype, **options)
        return tensor if device is None else tensor.to(device)

    return make_and_copy


class _Kernels:
    """A compiled CPU module that takes only tensors of one device: the GPU, or the host."""

    def __init__(self, module, recorder, for_gpu):
        self._module, self._recorder, self._for_gpu = module, recorder, for_gpu

    def __getattr__(self, name):
        kernel = getattr(self._module, name)

        def launch(*args, **kwargs):
            tensors = _tensors((args, kwargs))
            if any(on_gpu(tensor) != self._for_gpu for tensor in tensors):
                raise RuntimeError(f"{name} got a tensor of the wrong device at {_caller()}")
            if self._for_gpu and tensors:
                self._recorder.current.operations[name] += 1
            with _unobserved():
                return kernel(*args, **kwargs)

        return launch if callable(kernel) else kernel


def _kernel_patches(recorder):
    choose, module = backends.choose, backends.module
    fastest = choose("cpu")

    def pretend_choose(device_type, gpu="cuda"):
        if device_type == "cuda" and "reference" not in (gpu, choose("cpu")):
            return "pretend"
        return choose(device_type, gpu)

    def pretend_module(name):
        return _Kernels(module(fastest if name == "pretend" else name), recorder, name == "pretend")

    return [
        (backends, "choose", pretend_choose),
        (backends, "module", pretend_module),
        (fused, "_can_skip_dispatcher", fused.in_plain_memory),  # as it does without our rules
    ]


def _runtime_patches(free_bytes):
    """Stand-ins for the calls that need CUDA's runtime. Random numbers come from the CPU."""
    generator, state = torch.Generator, torch.get_rng_state()

    class CpuGenerator(generator):
        def __new__(cls, device=None):
            return generator()

    return [
        (torch, "Generator", CpuGenerator),
        (torch.cuda, "init", lambda: None),
        (torch.cuda, "_lazy_init", lambda: None),
        (torch.cuda, "mem_get_info", lambda device: (free_bytes, free_bytes)),
        (torch.cuda, "current_stream", lambda device: mock.Mock(device=GPU)),
        (torch.cuda, "Stream", lambda device: None),
        (torch.cuda, "stream", contextlib.nullcontext),
        (torch.cuda, "get_rng_state", lambda device: state),
        (torch.cuda, "set_rng_state", lambda state, device: None),
    ]


def _step_patches(recorder):
    step, train = Adam.step, torch.nn.Module.train

    def recorded_step(*args, **kwargs):
        step(*args, **kwargs)
        recorder.end_step()

    def recorded_train(module, mode=True):  # the loop calls it on both sides of an epoch
        recorder.within_epoch = False
        return train(module, mode)

    return [(Adam, "step", recorded_step), (torch.nn.Module, "train", recorded_train)]


@contextlib.contextmanager
def pretend_gpu(free_bytes=1 << 30):
    """Makes ``device="cuda"`` work on the CPU under CUDA's rules, and yields a ``Recorder``."""
    recorder = Recorder()

    def one_hot(classes, count):  # torch's own makes its result on the real device
        return (classes[..., None] == torch.arange(count, device=classes.device)).long()

    patches = [
        *((torch.Tensor, name, method) for name, method in _tensor_methods(recorder).items()),
        (torch, "tensor", _made_on_host(torch.tensor)),
        (torch, "as_tensor", _made_on_host(torch.as_tensor)),
        (torch.nn.functional, "one_hot", one_hot),
        *_kernel_patches(recorder),
        *_runtime_patches(free_bytes),
        *_step_patches(recorder),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(_DeviceRules(recorder))
        yield recorder
