"""Writes docs/api.md from the public docstrings, and finds what those docstrings lack.

``python -m tools.api_page`` does both, and ``--check`` only the latter. The tests run both checks.
"""

import dataclasses
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import pytsm

PAGE = Path(__file__).parent.parent / "docs/api.md"
# Python, scikit-learn and torch give these arguments their meaning.
CONVENTIONAL = {"self", "cls", "args", "kwargs", "X", "y", "device", "dtype"}
INTRODUCTION = """# Public names

Everything on this page is public, and all other modules are internal. Each name's docstring gives
its arguments, its result and an example: try `help(pytsm.Classifier)`. The page is written from
those docstrings by `python -m tools.api_page`.
"""


def public_modules() -> list[ModuleType]:
    values = [getattr(pytsm, name) for name in pytsm.__all__]
    return [pytsm, *filter(inspect.ismodule, values)]


def public_names(module: ModuleType) -> dict[str, object]:
    values = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in values.items() if value not in public_modules()}


def summary(value: object) -> str:
    """The first sentence of a docstring, as Markdown."""
    paragraph = " ".join((inspect.getdoc(value) or "").split("\n\n")[0].split())
    sentence = re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0]
    return re.sub(r":\w+:`", "`", sentence).replace("``", "`")


def page() -> str:
    lines = [INTRODUCTION]
    for module in public_modules():
        lines += [f"## `{module.__name__}`", ""]
        lines += [f"- `{name}`: {summary(value)}" for name, value in public_names(module).items()]
        lines.append("")
    return "\n".join(lines)


def arguments_of(value: object) -> list[str]:
    """The arguments that ``value``'s docstring must explain. A base class explains its own."""
    names = [name for name in inspect.signature(value).parameters if name not in CONVENTIONAL]
    if inspect.isclass(value) and dataclasses.is_dataclass(value):
        inherited = {name for base in value.__mro__[1:] for name in inspect.get_annotations(base)}
        return [name for name in names if name not in inherited and not name.startswith("_")]
    return names


def lacks(value: object, needs_example: bool) -> Iterator[str]:
    text = inspect.getdoc(value) or ""
    if not text:
        yield "a docstring"
    for name in arguments_of(value):
        if not re.search(rf"\b{name}\b", text):
            yield f"the argument {name}"
    if needs_example:
        if inspect.isfunction(value) and "Returns:" not in text:
            yield "Returns:"
        if ">>> " not in text:
            yield "an example"


def public_methods(owner: type) -> dict[str, object]:
    """The methods that pytsm defines for a class, under the name of the class that has each."""
    methods = inspect.getmembers(owner, lambda m: inspect.isfunction(m) or inspect.ismethod(m))
    return {
        method.__qualname__: method
        for name, method in methods
        if not name.startswith("_") and method.__module__.startswith("pytsm.")
    }


def incomplete_docstrings() -> dict[str, list[str]]:
    """What each public function, class and method lacks, by its module and name."""
    found = {}
    for module in public_modules():
        for name, value in public_names(module).items():
            is_record = inspect.isclass(value) and issubclass(value, tuple)
            if is_record or not (inspect.isclass(value) or inspect.isroutine(value)):
                continue
            found[f"{value.__module__}.{name}"] = list(lacks(value, needs_example=True))
            if inspect.isclass(value) and module is pytsm:
                for title, method in public_methods(value).items():
                    found[f"{method.__module__}.{title}"] = list(lacks(method, needs_example=False))
    return {name: missing for name, missing in sorted(found.items()) if missing}


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page())
    for name, missing in incomplete_docstrings().items():
        print(f"{name} lacks {', '.join(missing)}")
