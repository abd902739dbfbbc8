"""Data-parallel training: every process holds the same data and takes a share of the batches."""

import atexit
import importlib
import multiprocessing
import os
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def _enabled() -> bool:
    return dist.is_available() and os.environ.get("PYTSM_DISTRIBUTED") != "0"


def world_size() -> int:
    joined = dist.is_available() and dist.is_initialized()  # first: each training step asks
    return dist.get_world_size() if joined and _enabled() else 1


def _work_alone() -> None:
    """A rank's forked child sees the group, but is no member of it."""
    if world_size() > 1:
        os.environ["PYTSM_DISTRIBUTED"] = "0"


os.register_at_fork(after_in_child=_work_alone)


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def join(device: torch.device) -> torch.device:
    """Under torchrun, joins the other processes, and turns "cuda" into this process's GPU."""
    is_worker = multiprocessing.parent_process() is not None  # it inherits torchrun's variables
    if is_worker or not (_enabled() and dist.is_torchelastic_launched()):
        return device
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        # Imported later, as Dynamo and DDP do, its default arguments would keep the group's threads
        # alive after _leave, and one that then wants the GIL aborts the exiting process.
        importlib.import_module("torch.distributed.nn")
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    return device


def gathered(value: T) -> list[T]:
    """Each process's value, in order of rank."""
    values: list[Any] = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def require_same(value: object) -> None:
    """Raises on every process unless all hold the same summary of their data."""
    if any(other != value for other in gathered(value)):
        raise ValueError(
            "the processes were given different data. Pass all of it to fit on every rank, which "
            "shares out the batches, or set PYTSM_DISTRIBUTED=0 to fit a model on each process."
        )


def share(batches: Sequence[T]) -> Sequence[T]:
    """This process's batches. The first few repeat, so that all take as many steps."""
    size = world_size()
    if size == 1:
        return batches
    steps = -(-len(batches) // size)
    return [batches[(step * size + rank()) % len(batches)] for step in range(steps)]


def average_(tensor: torch.Tensor) -> None:
    if (size := world_size()) > 1:
        dist.all_reduce(tensor)
        tensor.div_(size)


def copy_from_first_(tensors: Iterable[torch.Tensor]) -> None:
    if world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor.detach(), 0)
