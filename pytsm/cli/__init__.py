"""The ``pytsm`` command. Its modules import torch and pandas only inside a command, so that
``--help`` is quick."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import pytsm
from pytsm.cli import bench, demo, explaining, fitting, imputing, info, predicting, searching
from pytsm.cli.arguments import expanded, in_flags

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

_COMMANDS: list[Callable[..., None]] = [
    demo.demo,
    fitting.fit,
    fitting.options,
    predicting.predict,
    predicting.evaluate,
    imputing.impute,
    explaining.cluster,
    explaining.explain,
    searching.index,
    searching.search,
    searching.remove,
    searching.verify,
    bench.bench,
    info.info,
]
for _command in _COMMANDS:
    app.command()(expanded(_command))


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


def _tell(kind: str, message: object) -> None:
    typer.echo(f"{kind}: {in_flags(' '.join(str(message).split()))}", err=True)


def execute(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns 0, or 1 for a failure, 2 for bad usage and 130 for Ctrl-C."""

    def show_warning(message: Warning | str, *place: Any, **more: Any) -> None:
        _tell("warning", message)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            return app(arguments, "pytsm", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error of Typer's, or of Click's beneath it
            _tell("error", error.format_message())
            return 2
        if os.environ.get("PYTSM_TRACEBACK"):
            raise
        if isinstance(error, OSError) and error.filename:
            _tell("error", f"{error.filename}: {error.strerror}")
        elif isinstance(error, ValueError | TypeError | OSError | FloatingPointError):
            _tell("error", error)
        else:
            _tell("error", f"{error!r}; set PYTSM_TRACEBACK=1 to see where")
        return 1


def main() -> None:
    sys.exit(execute())
