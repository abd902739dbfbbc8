"""Arguments that several commands take, and the checks that no option is ignored."""

import csv
import dataclasses
import functools
import inspect
import shlex
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, BadParameter, Context, Option, Typer
from typer.core import TyperCommand

Group = TypeVar("Group")  # a dataclass whose fields are options

Data = Annotated[
    list[str],
    Argument(help="CSV, TSV, Parquet or Excel files, globs or folders.", show_default=False),
]
ModelFile = Annotated[Path, Argument(help='A file that "pytsm fit" wrote.', show_default=False)]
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
    return ",".join(
        '"' + name.replace('"', '""') + '"' if set(name) & set(',"\r\n') else name for name in names
    )


class StrictCommand(TyperCommand):
    """Refuses an option that is given twice, where the parser would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and option.name != "quiet":
                several = "; list several names as A,B" if option.metavar == "A,B" else ""
                raise BadParameter(f"it is given twice{several}", param_hint=option.opts[0])
        ctx.meta["given"] = {option.name: option.opts[0] for option in given}
        return super().parse_args(ctx, args)


def refuse_given(context: Context, reason: str, *unused: Any) -> None:
    """Raises if the user gave an ``unused`` option: a parameter's name, or a whole group."""
    for each in unused:
        names = [each] if isinstance(each, str) else [f.name for f in dataclasses.fields(each)]
        for name in names:
            if flag := context.meta["given"].get(name):
                raise BadParameter(reason, param_hint=flag)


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


def file_and_options(text: str) -> tuple[str, str]:
    """Parts a file with options of its own, as in "dx.csv --code icd", before the first."""
    file, mark, options = text.partition(" --")
    return file, mark + options


def with_options(group: Group, text: str) -> Group:
    """A copy of a group of options, changed as the command-line options in ``text`` say."""
    changes = {}

    def take(context: Context, *, options: type(group)) -> None:  # type: ignore[valid-type]
        changes.update({name: getattr(options, name) for name in context.meta["given"]})

    parser = Typer(add_completion=False)
    parser.command(cls=StrictCommand, add_help_option=False)(expanded(take))
    parser(shlex.split(text), standalone_mode=False)
    return dataclasses.replace(group, **changes)  # type: ignore[type-var]
