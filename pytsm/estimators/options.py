"""Types for constructor options, and the check that reads them."""

import functools
import math
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal

import numpy as np
from torch import nn

from pytsm.data import clock


@dataclass(frozen=True)
class Rule:
    """What an option must be, in words that follow "must be", and the test for it."""

    text: str
    holds: Callable[[Any], bool]


def whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


Count = Annotated[int, Rule("a whole number from 1", lambda v: whole(v) and v >= 1)]
Whole = Annotated[int, Rule("a whole number from 0", lambda v: whole(v) and v >= 0)]
Positive = Annotated[float, Rule("a number above 0", lambda v: number(v) and v > 0)]
NonNegative = Annotated[float, Rule("a number from 0", lambda v: number(v) and v >= 0)]
Fraction = Annotated[float, Rule("at least 0 and below 1", lambda v: number(v) and 0 <= v < 1)]
Duration = Annotated[str, Rule("a duration such as '4h'", lambda v: isinstance(v, clock.Duration))]
Module = Annotated[nn.Module, Rule("your own torch module", lambda v: isinstance(v, nn.Module))]
Names = Annotated[
    Sequence[str],
    Rule(
        "a list of names",
        lambda v: (
            isinstance(v, str)
            or (isinstance(v, list | tuple) and all(isinstance(n, str) for n in v))
        ),
    ),
]


def rule_for(kind: Any) -> Rule:
    """The rule behind an annotation. Types other than those named here accept anything."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return arguments[1]
    if origin is Literal:
        text = "one of " * (len(arguments) > 1) + ", ".join(map(repr, arguments))
        return Rule(text, lambda v: np.isscalar(v) and v in arguments)
    if origin in (typing.Union, types.UnionType):
        rules = [rule_for(argument) for argument in arguments]
        return Rule(" or ".join(r.text for r in rules), lambda v: any(r.holds(v) for r in rules))
    if kind is bool:
        return Rule("True or False", lambda v: isinstance(v, bool | np.bool_))
    if kind is type(None):
        return Rule("None", lambda v: v is None)
    return Rule("anything", lambda v: True)


@functools.cache
def rules_of(owner: type) -> dict[str, Rule]:
    """The rule of each option that a class declares."""
    hints = typing.get_type_hints(owner, include_extras=True)
    return {name: rule_for(kind) for name, kind in hints.items()}


def check_options(owner: type, options: dict[str, Any]) -> None:
    for name, value in options.items():
        rule = rules_of(owner).get(name)
        if rule and not rule.holds(value):
            raise ValueError(f"{name} must be {rule.text}, not {value!r}")
