"""pytsm info."""

import platform
from importlib import metadata

import typer

import pytsm


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def info() -> None:
    """Show which kernels, instruction set and threads are in use."""
    import torch

    from pytsm.ops import backends

    sets = backends.instruction_sets()
    chosen = backends.choose("cpu") if sets else "reference"
    gpus = [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())]
    cuda, triton = backends.problem("cuda"), backends.problem("triton")
    lines = {
        "pytsm": pytsm.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "CPU backend": "reference (plain torch)" if chosen == "reference" else chosen,
        "Instruction sets": ", ".join(sets) or f"none ({backends.problem('baseline')})",
        "Threads": torch.get_num_threads(),
        "GPUs": ", ".join(gpus) or "none",
        "CUDA kernels": f"not available ({cuda})" if cuda else "built",
        "Triton": f"not available ({triton})" if triton else backends.module("triton").__version__,
        "Dask": _version("distributed"),
    }
    for name, value in lines.items():
        typer.echo(f"{name:<18}{value}")
    if not sets:
        typer.echo(f"\nThe compiled CPU kernels are missing. {backends.remedy('baseline')}")
