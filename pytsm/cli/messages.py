"""Rewords the library's messages so that they name the command line's options."""

import ast
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from pytsm.cli.arguments import unlisted

# Python's keywords whose option has another name.
_RENAMED = {
    "size": "window",
    "windows": "spans",
    "sample_weight": "weights",
    "eval_set": "validation",
    "n_bootstrap": "bootstrap",
    "random_state": "seed",
    "overwrite": "replace",
}
_PHRASES = {
    r"\. To match by position, pass .*": "",
    r"^y has several columns, (.*)": r"there are several label columns, \1. Choose with --label, "
    "name a column of prediction times with --label-time, or pass --model regressor",
    r"^y\b": "the label",
    r"^times holds": "the prediction times hold",
    r"(^|\bin )X\b": r"\1the data",
    r"use a Regressor": "pass --model regressor",
    r"Leave it out when you read the data": "Leave it out with --ignore",
    r"as in pytsm\.load\(path, encoder=.*": "as in --set encoder=FILE.py:NAME",
    r"\bpytsm\.find\b(?!\()": '"pytsm find"',
    r"\bset (?=--)": "pass ",
}

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST = rf"\[(?:{_QUOTED}|[^\]'\"])*\]"
_VALUE = rf"{_QUOTED}|{_LIST}|True|False|None|-?\d+(?:\.\d+)?|\.\.\."
# Quoted text is matched too, so that a user's own names are passed over.
_KEYWORD = re.compile(
    rf"(?<!\w)(?:{_QUOTED})"
    rf"|(?<![\w/.=-])(?P<name>[a-z][a-z_]*)=(?P<value>{_VALUE})?(?=$|[\s,;:)]|\.(?:\s|$))"
    r"|^(?P<subject>[a-z_]+)(?= must )"
)


class Flag(NamedTuple):
    """How an option is written."""

    name: str
    takes_value: bool
    opposite: str | None = None  # of a switch that has one


def in_flags(message: str, flags: Mapping[str, Flag]) -> str:
    """``message`` for a command whose parameters have these ``flags``."""

    def reworded(found: re.Match[str]) -> str:
        name, text = found["name"] or found["subject"], found["value"]
        if name is None:
            return found[0]
        own = flags.get(name) or flags.get(_RENAMED.get(name, ""))
        value = _value(text)
        if own and value is False and not own.takes_value:
            return own.opposite or f"no {own.name}"
        if own and (value is ... or not own.takes_value):
            return own.name
        if own:
            return f"{own.name} {shlex.quote(_spelled(value))}"
        if "settings" in flags and value is not ...:
            return f"--set {shlex.quote(f'{name}={_spelled(value)}')}"
        return found[0]

    message = _KEYWORD.sub(reworded, message)
    for pattern, replacement in _PHRASES.items():
        message = re.sub(pattern, replacement, message)
    return message


def _value(text: str | None) -> object:
    """The value of a Python literal, or ``...`` if the message leaves it open."""
    try:
        value = ast.literal_eval(text or "...")
    except (ValueError, SyntaxError):
        return ...
    return ... if isinstance(value, list) and ... in value else value


def _spelled(value: object) -> str:
    if isinstance(value, list):
        return unlisted(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
