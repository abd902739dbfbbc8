"""The five models by their names on the command line, and their options as text."""

import difflib
import enum
import json
import typing
from pathlib import Path
from typing import Any

from typer import BadParameter

import pytsm

CLASSES = {
    "grud": "GRUDClassifier",
    "hitanet": "HiTANetClassifier",
    "camelot": "CAMELOTClassifier",
    "gain": "GAINImputer",
    "retriever": "Retriever",
}
CLASSIFIERS = ("grud", "hitanet", "camelot")
OWN_FLAGS = {"random_state": "--seed", "device": "--device", "verbose": "--quiet"}


class Kind(enum.StrEnum):
    grud = "grud"
    hitanet = "hitanet"
    camelot = "camelot"
    gain = "gain"
    retriever = "retriever"


def kind_of(model: Any) -> str:
    return next(kind for kind, name in CLASSES.items() if name == type(model).__name__)


def loaded(path: Path, device: str, quiet: bool, *kinds: str) -> Any:
    """The model in a file, which must be of one of these kinds."""
    model = pytsm.load(path, device)
    if kinds and kind_of(model) not in kinds:
        raise ValueError(
            f"{path} holds a {kind_of(model)} model; this command needs one from "
            f"pytsm fit --model {' or '.join(kinds)}"
        )
    return model.set_params(verbose=not quiet)


def rules(kind: str) -> dict[str, Any]:
    """What each option of a model must be."""
    from pytsm.estimators.options import rule_for

    model = getattr(pytsm, CLASSES[kind])
    hints = typing.get_type_hints(model, include_extras=True)
    return {name: rule_for(hints[name]) for name in model().get_params() if name not in OWN_FLAGS}


def _parsed(text: str, default: Any, rule: Any) -> Any:
    if isinstance(default, tuple):
        return tuple(part.strip() for part in text.split(",") if part.strip())
    try:
        value = None if text.lower() == "none" else json.loads(text.lower())
    except ValueError:
        return text
    return text if rule.holds(text) and not rule.holds(value) else value


def made(kind: str, settings: list[str] | None, seed: int, device: str, quiet: bool) -> Any:
    """An unfitted model with the options of ``--set``."""
    model = getattr(pytsm, CLASSES[kind])(random_state=seed, device=device, verbose=not quiet)
    known = rules(kind)
    for setting in settings or ():
        name, equals, text = (part.strip() for part in setting.partition("="))
        name = name.replace("-", "_")
        if not equals:
            raise BadParameter(f"write NAME=VALUE, not {setting!r}", param_hint="--set")
        if name not in known:
            near = (
                [OWN_FLAGS[name]] if name in OWN_FLAGS else difflib.get_close_matches(name, known)
            )
            hint = f"try {near[0]}" if near else f'see "pytsm options {kind}"'
            raise BadParameter(f"{kind} has no option {name!r}; {hint}", param_hint="--set")
        value = _parsed(text, getattr(model, name), known[name])
        if not known[name].holds(value):
            raise BadParameter(f"{name} must be {known[name].text}, not {text}", param_hint="--set")
        model.set_params(**{name: value})
    return model
