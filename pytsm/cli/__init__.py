"""The ``pytsm`` command. Its modules import torch and pandas only inside a command, so that
``--help`` is quick."""

import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperOption

import pytsm
from pytsm.cli import (
    bench,
    demo,
    evaluating,
    explaining,
    finding,
    fitting,
    imputing,
    info,
    predicting,
    searching,
    summarizing,
)
from pytsm.cli.arguments import StrictCommand, expanded
from pytsm.cli.messages import Flag, in_flags

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

_COMMANDS: list[Callable[..., None]] = [
    demo.demo,
    fitting.fit,
    fitting.options,
    predicting.predict,
    evaluating.evaluate,
    predicting.embed,
    summarizing.summarize,
    imputing.impute,
    explaining.cluster,
    explaining.explain,
    finding.find,
    searching.index,
    searching.search,
    searching.remove,
    searching.verify,
    bench.bench,
    info.info,
]
for _command in _COMMANDS:
    app.command(cls=StrictCommand)(expanded(_command))


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Learn from irregular, incomplete time series, and search their history.

    Start with "pytsm demo". Tables go to stdout or to --output; progress goes to stderr.
    """
    if version or context.invoked_subcommand is None:
        typer.echo(f"pytsm {pytsm.__version__}" if version else context.get_help())
        raise typer.Exit


def _flags(arguments: Sequence[str]) -> dict[str, Flag]:
    """The flags of each option of the command that these arguments run."""
    commands = typer.main.get_group(app).commands
    parameters = commands[arguments[0]].params if arguments and arguments[0] in commands else []
    return {
        str(option.name): Flag(option.opts[0], not option.is_flag, *option.secondary_opts[:1])
        for option in parameters
        if isinstance(option, TyperOption)
    }


def execute(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns 0, or 1 for a failure, 2 for bad usage and 130 for Ctrl-C."""
    words = sys.argv[1:] if arguments is None else list(arguments)

    def tell(kind: str, message: object, reworded: bool = True) -> None:
        line = " ".join(str(message).split())
        typer.echo(f"{kind}: {in_flags(line, _flags(words)) if reworded else line}", err=True)

    def show_warning(message: Warning | str, *place: Any, **more: Any) -> None:
        tell("warning", message)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            return app(words, "pytsm", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error of Typer's, or of Click's beneath it
            tell("error", error.format_message(), reworded=False)
            return 2
        if os.environ.get("PYTSM_TRACEBACK"):
            raise
        if isinstance(error, OSError) and error.filename:
            tell("error", f"{error.filename}: {error.strerror}", reworded=False)
        elif isinstance(error, ValueError | TypeError | OSError | FloatingPointError):
            tell("error", error)
        else:
            tell("error", f"{error!r}; set PYTSM_TRACEBACK=1 to see where")
        return 1


def main() -> None:
    # Importing torch, pandas and scikit-learn makes a million objects that live to the end. By
    # default the collector would go through them again and again, and once more on exit.
    gc.set_threshold(5000, 10, 1000)
    code = execute()
    if "triton" not in sys.modules:  # which reports objects that outlive it as leaks
        gc.freeze()
    sys.exit(code)
