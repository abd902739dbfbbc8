"""Turns a model's values into JSON and named tensors, and back, without pickle."""

import dataclasses
import datetime
import decimal
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

C = TypeVar("C", bound=type)

_CLASSES: dict[str, type] = {}
_TAGS: dict[type, str] = {}
# Values that are stored as the text that str() gives. Subclasses stand before their bases.
_AS_TEXT: dict[str, tuple[type, Callable[[str], Any]]] = {
    "timestamp": (datetime.datetime, pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "duration": (datetime.timedelta, pd.Timedelta),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "uuid": (uuid.UUID, uuid.UUID),
}


def storable(tag: str) -> Callable[[C], C]:
    """Lets model files hold a class, under a tag that stays when the class moves or is renamed.

    Its fields are part of the format: a change to them needs a migration.
    """

    def register(cls: C) -> C:
        _CLASSES[tag], _TAGS[cls] = cls, tag
        return cls

    return register


def tag_of(value: object) -> str:
    if type(value) not in _TAGS:
        raise TypeError(f"a model file cannot hold a {type(value).__name__}")
    return _TAGS[type(value)]


def class_of(tag: str) -> type:
    return _CLASSES[tag]


@dataclasses.dataclass
class Record:
    """A stored object before it is built: its class's tag, and its fields. Migrations edit it."""

    tag: str
    fields: dict[str, Any]


def map_records(value: Any, function: Callable[[Record], Any]) -> Any:
    """``value`` with ``function(record)`` in place of each record, innermost first."""
    if isinstance(value, Record):
        return function(Record(value.tag, map_records(value.fields, function)))
    if isinstance(value, dict):
        return {key: map_records(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_records(item, function) for item in value)
    return value


def build(value: Any) -> Any:
    """``value`` with each record made into an object of its class."""
    return map_records(value, lambda record: class_of(record.tag)(**record.fields))


def encode(value: Any, tensors: dict[str, Tensor], name: str) -> Any:
    """``value`` as JSON, in which every object is ``{kind: content}``. Arrays go to ``tensors``."""

    def each(items: Any) -> list[Any]:
        return [encode(item, tensors, f"{name}/{i}") for i, item in enumerate(items)]

    def by_key(items: dict[Any, Any]) -> list[Any]:
        values = [encode(item, tensors, f"{name}/{key}") for key, item in items.items()]
        return [each(items), values]

    def keep(tensor: Tensor) -> str:
        key = name if name not in tensors else f"{name}#{len(tensors)}"
        tensors[key] = tensor
        return key

    if isinstance(value, np.datetime64 | np.timedelta64):
        return {"scalar": encode(np.asarray(value), tensors, name)}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple | range):
        return {"tuple": each(value)}
    if isinstance(value, dict):
        return {"dict": by_key(value)}
    if isinstance(value, Tensor):
        copy = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"tensor": keep(copy)}
    if isinstance(value, pd.Index):
        return {"index": encode(value.to_numpy(), tensors, name)}
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OT":
            return {"objects": [value.shape, each(value.ravel())]}
        raw = torch.from_numpy(value.flatten().view(np.uint8))
        return {"array": [value.shape, value.dtype.str, keep(raw)]}
    if isinstance(value, pd.Interval):
        return {"interval": each([value.left, value.right, value.closed])}
    if isinstance(value, pd.Period):
        return {"period": [value.ordinal, value.freqstr]}
    for kind, (cls, _) in _AS_TEXT.items():
        if isinstance(value, cls):
            return {kind: str(value)}
    if dataclasses.is_dataclass(value) and type(value) in _TAGS:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"record": [tag_of(value), by_key(fields)]}
    raise TypeError(f"{name} is a {type(value).__name__}, which a model file cannot hold")


def decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """What :func:`encode` was given, with a :class:`Record` for each storable object."""
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    content = decode(content, tensors)
    match kind:
        case "scalar":
            return content[()]
        case "tuple":
            return tuple(content)
        case "dict":
            return dict(zip(*content, strict=True))
        case "tensor":
            return tensors[content]
        case "index":
            return pd.Index(content)
        case "objects":
            return np.fromiter(content[1], object).reshape(content[0])
        case "array":
            return np.frombuffer(tensors[content[2]].numpy(), content[1]).reshape(content[0])
        case "interval":
            return pd.Interval(*content)
        case "period":
            return pd.Period(ordinal=content[0], freq=content[1])
        case "record":
            return Record(content[0], dict(zip(*content[1], strict=True)))
    return _AS_TEXT[kind][1](content)


@storable("OwnModule")
@dataclasses.dataclass(frozen=True)
class OwnModule:
    """Stands in a file for a user's torch module. Its weights are stored, but not its code."""

    name: str
