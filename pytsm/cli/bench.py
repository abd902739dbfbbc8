"""pytsm bench."""

import enum
import importlib.util
from typing import Annotated

from typer import Argument, Option

from pytsm.cli.arguments import Device, Quiet
from pytsm.cli.output import Output, say


class Kernel(enum.StrEnum):
    grud = "grud"
    search = "search"
    attention = "attention"
    least_squares = "least-squares"


def bench(
    kernels: Annotated[
        list[Kernel] | None,
        Argument(
            metavar="KERNEL", help=f"{', '.join(Kernel)}; by default all.", show_default=False
        ),
    ] = None,
    batch: Annotated[int, Option(min=1, help="Series in a batch.")] = 32,
    steps: Annotated[int, Option(min=1, help="Steps in a series.")] = 48,
    variables: Annotated[int, Option(min=1, help="Variables at a step.")] = 37,
    hidden: Annotated[int, Option(min=1, help="The layer's width.")] = 64,
    codes: Annotated[int, Option(min=1, help="Codes in the index.")] = 1_000_000,
    queries: Annotated[int, Option(min=1, help="Queries in a search.")] = 256,
    bits: Annotated[int, Option(min=8, help="Bits in a code.")] = 64,
    k: Annotated[int, Option("-k", min=1, help="Hits for a query.")] = 100,
    threads: Annotated[int | None, Option(min=1, help="By default torch's choice.")] = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each contender.")] = 0.5,
    device: Device = "cpu",
    quiet: Quiet = False,
    *,
    output: Output,
) -> None:
    """Time the kernels on this machine, beside installed peers.

    Layers are timed forward plus backward. "ratio" is a contender's median time over pytsm's.

    \b
    pytsm bench grud --batch 64 --steps 200 --variables 12
    pytsm bench search --codes 10000000 --queries 1
    """
    import pandas as pd
    import torch

    from pytsm import timing
    from pytsm.estimators.base import as_device
    from pytsm.ops import backends

    output.check()
    place = as_device(device)
    torch.set_num_threads(threads or torch.get_num_threads())
    layer = {"batch": batch, "steps": steps, "variables": variables, "hidden": hidden}
    shapes = {
        Kernel.search: {"codes": codes, "queries": queries, "bits": bits, "k": k},
        Kernel.attention: {"batch": batch, "steps": steps, "hidden": hidden},
    }
    say(f"Backend {backends.choose(place.type)}, {torch.get_num_threads()} threads", quiet)
    rows = []
    for kernel in kernels or Kernel:
        shape = shapes.get(kernel, layer)
        peer = {Kernel.grud: "pypots", Kernel.search: "faiss"}.get(kernel)
        absent = f", without {peer}, which is not installed"
        say(
            f"Timing {kernel}{absent if peer and not importlib.util.find_spec(peer) else ''}", quiet
        )
        calls = getattr(timing, kernel.name)(**shape, device=place)
        times = timing.median_seconds(calls, seconds, place)
        size = " ".join(f"{name}={value}" for name, value in shape.items())
        rows += [(str(kernel), size, n, 1e3 * s, s / times["pytsm"]) for n, s in times.items()]
    output.write(pd.DataFrame(rows, columns=["kernel", "shape", "contender", "ms", "ratio"]))
