"""The options that "pytsm search" and "pytsm find" share, with the same meanings."""

from typing import Annotated

from typer import BadParameter, Option

from pytsm.cli.arguments import listed

K = Annotated[int, Option("-k", min=1, help="Hits for each query.")]
Collapse = Annotated[bool, Option(help="Keep only the best of hits that overlap.")]
ExcludeOwnSeries = Annotated[
    bool, Option("--exclude-own-series", help="Skip the series with the query's id.")
]
PastOnly = Annotated[
    bool, Option("--past-only", help="Skip what does not end before the query starts.")
]
Among = Annotated[
    list[str] | None, Option(metavar="ID", help="Only hits in this series. Repeatable.")
]
Since = Annotated[str | None, Option(metavar="TIME", help="Skip what starts earlier.")]
Until = Annotated[str | None, Option(metavar="TIME", help="Skip what ends later.")]
Radius = Annotated[float | None, Option(min=0, help="Skip hits at a greater distance.")]
MetricName = Annotated[
    str | None,
    Option("--metric", metavar="euclidean|shape", help="Compare the values, or only their shape."),
]
ScaleText = Annotated[
    str | None,
    Option("--scale", metavar="A=2,B=0.5", help="Divide the variables by these, or all by one."),
]
CheckSteps = Annotated[bool, Option(help="Refuse steps of unlike duration.")]


def scale_in(text: str | None) -> float | dict[str, float] | None:
    """The value of ``scale=`` that the text of ``--scale`` stands for."""
    if text is None:
        return None
    try:
        if "=" not in text:
            return float(text)
        pairs = (item.rpartition("=") for item in listed(text))
        return {name.strip(): float(number) for name, _, number in pairs}
    except ValueError:
        raise BadParameter(
            f"write a number or A=2,B=0.5, not {text!r}", param_hint="--scale"
        ) from None
