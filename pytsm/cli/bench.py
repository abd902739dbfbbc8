"""pytsm bench."""

import importlib.util
import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Context, Option

from pytsm.cli import models
from pytsm.cli.arguments import Device, Quiet, Seed, Settings, refuse_given
from pytsm.cli.cutting import Cutting
from pytsm.cli.evaluating import Scoring
from pytsm.cli.labelling import Labelling, Weighting
from pytsm.cli.output import Output, say
from pytsm.cli.reading import Reading
from pytsm.cli.rows import RowSource

if TYPE_CHECKING:
    import pandas as pd

KERNELS = ("grud", "search", "attention", "least-squares")
_PEERS = {"grud": "pypots", "search": "faiss"}
_CLASSIFIERS = ("classifier", "classifier encoder=summary", "grud", "hitanet")
_REGRESSORS = ("regressor", "regressor encoder=summary", "regressor trees=false")
_MOST_CLASSES = 20  # more whole numbers than this are taken for amounts, unless -m says otherwise
_SHOWN_METRICS = ("auroc", "auprc", "brier", "accuracy", "mae", "rmse", "r2", "pinball", "coverage")


@dataclass
class KernelTiming:
    batch: Annotated[int, Option(min=1, help="For kernels: series in a batch.")] = 32
    steps: Annotated[int, Option(min=1, help="For kernels: steps in a series.")] = 48
    variables: Annotated[int, Option(min=1, help="For kernels: variables at a step.")] = 37
    hidden: Annotated[int, Option(min=1, help="For kernels: the layer's width.")] = 64
    codes: Annotated[int, Option(min=1, help="For search: codes in the index.")] = 1_000_000
    queries: Annotated[int, Option(min=1, help="For search: queries.")] = 256
    bits: Annotated[int, Option(min=8, help="For search: bits in a code.")] = 64
    k: Annotated[int, Option("-k", min=1, help="For search: hits for a query.")] = 100
    seconds: Annotated[float, Option(min=0, help="How long to time each contender.")] = 0.5

    def shape(self, kernel: str) -> dict[str, int]:
        names = {
            "search": ("codes", "queries", "bits", "k"),
            "attention": ("batch", "steps", "hidden"),
        }.get(kernel, ("batch", "steps", "variables", "hidden"))
        return {name: getattr(self, name) for name in names}


def bench(
    context: Context,
    subjects: Annotated[
        list[str] | None,
        Argument(
            metavar="[DATA... | KERNEL...]",
            help=f"Labelled data, or kernels: {', '.join(KERNELS)}. By default all kernels.",
            show_default=False,
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option("--model", "-m", help='One to compare, as in "grud hidden_size=32". Repeatable.'),
    ] = None,
    settings: Settings = None,
    folds: Annotated[int, Option(min=2, help="How many times each model is fitted.")] = 3,
    seed: Seed = 0,
    threads: Annotated[int | None, Option(min=1, help="By default torch's choice.")] = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    *,
    output: Output,
    scoring: Scoring,
    labelling: Labelling,
    weighting: Weighting,
    cutting: Cutting,
    reading: Reading,
    timing: KernelTiming,
) -> None:
    """Compare the models on your labelled data, or time the kernels on this machine.

    With DATA, the models are cross-validated on the same folds, which never split a series. Each
    gets a line with its scores and the seconds that one fit took.

    Kernels are timed forward plus backward, beside installed peers. "ratio" is a contender's
    median time over pytsm's.

    \b
    pytsm bench vitals.csv --labels outcomes.csv
    pytsm bench vitals.csv --labels stays.csv -m regressor -m "regressor encoder=attention"
    pytsm bench grud --batch 64 --steps 200 --variables 12
    """
    import torch

    subjects = subjects or list(KERNELS)
    others = labelling.labels, *weighting.columns, *cutting.files, *reading.files
    output.check(*subjects, *others)
    torch.set_num_threads(threads or torch.get_num_threads())
    if set(subjects) <= set(KERNELS):
        of_data = "model", "settings", "folds", "seed", Scoring, Labelling, Weighting, Cutting
        refuse_given(context, "it needs DATA", *of_data, Reading)
        used = {"seconds", *(name for kernel in subjects for name in timing.shape(kernel))}
        unused = [name for name in vars(timing) if name not in used]
        refuse_given(context, f"{' and '.join(subjects)} has no such size", *unused)
        output.write(_time_kernels(subjects, timing, device, quiet))
        return

    refuse_given(context, "it is for timing kernels, without DATA", KernelTiming)
    if not (labelling.labels or reading.label):
        raise BadParameter(f"give --labels or --label with DATA, or name {', '.join(KERNELS)}")

    def made(texts: tuple[str, ...] | list[str]) -> dict[str, Any]:
        return {text: _contender(text, settings, seed, device) for text in texts}

    named = made(model or ())
    label_is_input = any(each.allow_label_input for each in (named or made(["grud"])).values())
    rows = RowSource.of(reading, cutting, labelling).labelled(subjects, weighting, label_is_input)
    named = named or made(_REGRESSORS if _are_amounts(rows.y) else _CLASSIFIERS)
    say(f"Read {rows.X!r}; fitting {len(named)} models {folds} times each", quiet)
    for each in named.values():
        each.set_params(verbose=False if quiet else None)
    table = scoring.table(named, rows, seed, folds)
    if models.is_first_process():
        output.write(_line_for_each_model(table))


def _contender(text: str, settings: list[str] | None, seed: int, device: str) -> Any:
    """The unfitted model that "KIND NAME=VALUE ..." describes."""
    kind, *own = shlex.split(text) or [""]
    if kind not in models.PREDICTORS:
        raise BadParameter(f"it starts with {', '.join(models.PREDICTORS)}", param_hint="--model")
    return models.made(kind, [*(settings or ()), *own], seed, device, quiet=True)


def _are_amounts(y: "pd.DataFrame") -> bool:
    """Whether the labels are numbers that do not look like classes."""
    numbers = y.select_dtypes("number").stack().dropna()
    if y.shape[1] > 1:
        return not numbers.isin([0, 1]).all()
    return bool((numbers % 1).any()) or numbers.nunique() > _MOST_CLASSES


def _line_for_each_model(table: "pd.DataFrame") -> "pd.DataFrame":
    """The main scores side by side, with the interval of the first."""
    import pandas as pd

    seconds = table[table["metric"] == "fit_seconds"].set_index("model")["value"]
    lines = []
    for (name, target), own in table.groupby(["model", "target"], sort=False):
        scores = own.set_index("metric")
        if shown := [metric for metric in _SHOWN_METRICS if metric in scores.index]:
            main = scores.loc[shown[0]]
            line = {"model": name, "target": target, shown[0]: main["value"]}
            line |= {f"{shown[0]}_{end}": main[end] for end in ("low", "high")}
            lines.append(line | dict(scores["value"][shown[1:]]))
    wide = pd.DataFrame(lines)
    return wide.assign(fit_seconds=wide["model"].map(seconds))


def _time_kernels(
    kernels: list[str], sizes: KernelTiming, device: str, quiet: bool
) -> "pd.DataFrame":
    import pandas as pd
    import torch

    from pytsm import timing
    from pytsm.estimators.base import as_device
    from pytsm.ops import backends

    place, lines = as_device(device), []
    say(f"Backend {backends.choose(place.type)}, {torch.get_num_threads()} threads", quiet)
    for kernel in kernels:
        peer, shape = _PEERS.get(kernel), sizes.shape(kernel)
        say(f"Timing {kernel}", quiet)
        if peer and not importlib.util.find_spec(peer):
            say(f"Leaving out {peer}, which is not installed", quiet)
        calls = getattr(timing, kernel.replace("-", "_"))(**shape, device=place)
        times = timing.median_seconds(calls, sizes.seconds, place)
        size = " ".join(f"{name}={value}" for name, value in shape.items())
        lines += [(kernel, size, name, 1e3 * s, s / times["pytsm"]) for name, s in times.items()]
    return pd.DataFrame(lines, columns=["kernel", "shape", "contender", "ms", "ratio"])
