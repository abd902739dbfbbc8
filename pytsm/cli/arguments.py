"""Arguments that several commands take."""

import csv
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Data = Annotated[
    list[str], Argument(help="CSV, TSV or Parquet files, globs or folders.", show_default=False)
]
ModelFile = Annotated[Path, Argument(help='A file that "pytsm fit" wrote.', show_default=False)]
Labels = Annotated[
    Path | None, Option(metavar="FILE", help="A table of ids and labels, in any order.")
]
Series = Annotated[list[str] | None, Option(metavar="ID", help="Only this series. Repeatable.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1 and so on.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The same seed gives the same result.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help='A model option; see "pytsm options". Repeatable.'),
]


def listed(text: str | None) -> list[str]:
    """The names in "a,b", or in '"a, with a comma",b'."""
    return [name.strip() for name in next(csv.reader([text or ""])) if name.strip()]


def unlisted(names: Iterable[str]) -> str:
    """The text of which :func:`listed` gives these names."""
    return ",".join('"' + name.replace('"', '""') + '"' for name in names)


_KEYWORD = re.compile(
    r"\b(id|time|variable|value|columns|static|categorical|decimal|time_format|timezone|missing"
    r"|encoding|size|stride)=(\[\.\.\.\])?(?=$|[\s,;'])"
)


def in_flags(message: str) -> str:
    """A library's message, with the readers' keywords spelled as this command's options."""

    def flag(found: re.Match[str]) -> str:
        name = "window" if found[1] == "size" else found[1].replace("_", "-")
        return f"--{name}" + " " * message.startswith("'", found.end())

    message = message.replace("dayfirst=True", "--dayfirst").replace(
        "dayfirst=False", "--monthfirst"
    )
    return _KEYWORD.sub(flag, message)


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of a command's dataclass parameters as options of their own."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [p for p in parameters if p.name not in groups]
    flat += [field for group in fields.values() for field in group.values()]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        built = {n: group(**{f: given.pop(f) for f in fields[n]}) for n, group in groups.items()}
        command(**given, **built)

    flat = [p.replace(kind=p.KEYWORD_ONLY) for p in flat]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run
