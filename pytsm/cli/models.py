"""The models by their names on the command line, and their options as text."""

import difflib
import enum
import json
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import BadParameter

import pytsm
from pytsm.cli.arguments import listed

if TYPE_CHECKING:
    from torch import nn

    from pytsm.estimators.options import Rule


class Kind(enum.StrEnum):
    classifier = "classifier"
    regressor = "regressor"
    grud = "grud"
    hitanet = "hitanet"
    camelot = "camelot"
    gain = "gain"
    retriever = "retriever"


CLASSES = {
    "classifier": "Classifier",
    "regressor": "Regressor",
    "grud": "GRUDClassifier",
    "hitanet": "HiTANetClassifier",
    "camelot": "CAMELOTClassifier",
    "gain": "GAINImputer",
    "retriever": "Retriever",
}
PREDICTORS = ("classifier", "regressor", "grud", "hitanet", "camelot")
OWN_FLAGS = {
    "random_state": "--seed",
    "device": "--device",
    "verbose": "--quiet",
    "warm_start": "--warm-start",
}
# What a fitted model accepts as new data. Every other option took effect when it was fitted.
_OPTIONS_OF_USE = ("allow_absent", "unknown_categories")


def kind_of(model: object) -> str:
    return next(kind for kind, name in CLASSES.items() if name == type(model).__name__)


def rules(kind: str) -> dict[str, "Rule"]:
    """What each option that ``--set`` takes must be."""
    from pytsm.estimators.options import rules_of

    model = getattr(pytsm, CLASSES[kind])
    return {name: rules_of(model)[name] for name in model().get_params() if name not in OWN_FLAGS}


def made(kind: str, settings: Sequence[str] | None, seed: int, device: str, quiet: bool) -> Any:
    """An unfitted model with the options of ``--set``."""
    model = getattr(pytsm, CLASSES[kind])(random_state=seed, device=device, verbose=not quiet)
    return model.set_params(**_options(texts_in(settings), kind))


def loaded(
    path: Path, device: str, quiet: bool, *kinds: str, settings: Sequence[str] | None = None
) -> Any:
    """The model in a file, which must be of one of these kinds, with the options of ``--set``."""
    texts = texts_in(settings)
    encoder = texts.pop("encoder", None)
    if fixed := [name for name in texts if name not in _OPTIONS_OF_USE]:
        raise BadParameter(
            f"a fitted model takes only {' and '.join(_OPTIONS_OF_USE)}, not {fixed[0]}",
            param_hint="--set",
        )
    model = pytsm.load(path, device, None if encoder is None else _own_encoder(encoder))
    kind = kind_of(model)
    if kinds and kind not in kinds:
        raise ValueError(
            f"{path} holds a {kind} model; this command needs one from "
            f"pytsm fit --model {' or '.join(kinds)}"
        )
    return model.set_params(verbose=not quiet, **_options(texts, kind))


def warm(
    path: Path, settings: Sequence[str] | None, seed: int, device: str, quiet: bool, *kinds: str
) -> Any:
    """The model in a file, ready to be fitted further with the options of ``--set``."""
    texts = texts_in(settings)
    own_encoder = [f"encoder={texts.pop('encoder')}"] if ":" in texts.get("encoder", "") else []
    model = loaded(path, device, quiet, *kinds, settings=own_encoder)
    if not hasattr(model, "warm_start"):
        raise ValueError(f"{path} holds a {kind_of(model)} model, which has no --warm-start")
    return model.set_params(warm_start=True, random_state=seed, **_options(texts, kind_of(model)))


def is_model_file(name: str) -> bool:
    """Whether a file starts as a model file does, which no table can."""
    path = Path(name).expanduser()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(32)[8:].startswith(b'{"__metadata__"')


def is_first_process() -> bool:
    """After a fit under torchrun, whether this is the process that writes the results."""
    from pytsm.training import distributed

    return distributed.rank() == 0


def texts_in(settings: Sequence[str] | None) -> dict[str, str]:
    """The text of each option's value in ``NAME=VALUE`` settings."""
    texts = {}
    for setting in settings or ():
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise BadParameter(f"write NAME=VALUE, not {setting!r}", param_hint="--set")
        texts[name.replace("-", "_")] = text
    return texts


def _options(texts: dict[str, str], kind: str) -> dict[str, Any]:
    return {name: _value(name, text, kind) for name, text in texts.items()}


def _value(name: str, text: str, kind: str) -> Any:
    """The first reading of ``text`` that the option accepts."""
    known = rules(kind)
    if name not in known:
        raise BadParameter(
            f"{kind} has no option {name!r}; {_advice(name, kind)}", param_hint="--set"
        )
    if name == "encoder" and ":" in text:
        readings: list[Any] = [_own_encoder(text)]
    else:
        readings = _readings(text, getattr(getattr(pytsm, CLASSES[kind])(), name))
    for value in readings:
        if known[name].holds(value):
            return value
    raise BadParameter(f"{name} must be {known[name].text}, not {text}", param_hint="--set")


def _advice(name: str, kind: str) -> str:
    if name in OWN_FLAGS:
        return f"try {OWN_FLAGS[name]}"
    if owners := [other for other in CLASSES if name in rules(other)]:
        return f"it belongs to --model {' or '.join(owners)}"
    near = difflib.get_close_matches(name, rules(kind))
    return f"try {near[0]}" if near else f'see "pytsm options {kind}"'


def _readings(text: str, default: object) -> list[Any]:
    """What ``text`` may stand for: one value, a list as in "a,b", or a table as in "a:1,b:5"."""
    parts = listed(text)
    if isinstance(default, tuple):
        return [tuple(parts)]
    pairs = [part.rpartition(":") for part in parts]
    table = {key.strip(): _literal(value) for key, _, value in pairs}
    return [_literal(text), text, [_literal(part) for part in parts], table]


def _literal(text: str) -> Any:
    """A number, a truth value, None or JSON; else the text itself."""
    words = {"none": None, "true": True, "false": False}
    try:
        return words[text.lower()] if text.lower() in words else json.loads(text)
    except ValueError:
        return text


def _own_encoder(text: str) -> "nn.Module":
    """The torch module that ``FILE.py:NAME`` names, or that it returns when it is called."""
    from torch import nn

    file, _, name = text.rpartition(":")
    found = runpy.run_path(str(Path(file).expanduser())).get(name) if file else None
    if callable(found) and not isinstance(found, nn.Module):
        found = found()
    if not isinstance(found, nn.Module):
        raise BadParameter(
            f"your own encoder is written FILE.py:NAME and names a torch module, unlike {text}",
            param_hint="--set",
        )
    return found
