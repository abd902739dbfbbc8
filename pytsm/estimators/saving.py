"""The model file: one safetensors file with a JSON manifest, a format version and a checksum."""

import dataclasses
import datetime
import decimal
import hashlib
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import safetensors
import safetensors.torch
import torch
from torch import Tensor

import pytsm
from pytsm.files import replacing

FORMAT = "pytsm-model"
VERSION = 1

C = TypeVar("C", bound=type)

_CLASSES: dict[str, type] = {}
# Values that are stored as the text that str() gives. Subclasses stand before their bases.
_AS_TEXT: dict[str, tuple[type, Callable[[str], Any]]] = {
    "timestamp": (datetime.datetime, pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "duration": (datetime.timedelta, pd.Timedelta),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "uuid": (uuid.UUID, uuid.UUID),
}


def storable(cls: C) -> C:
    """Lets model files hold a dataclass. Its name and fields become part of the format."""
    if cls.__module__.startswith("pytsm.") or cls.__name__ not in pytsm.__all__:
        _CLASSES[cls.__name__] = cls
    return cls


def _encode(value: Any, tensors: dict[str, Tensor], name: str) -> Any:
    """``value`` as JSON, in which every object is ``{kind: content}``. Arrays go to ``tensors``."""

    def each(items: Any) -> list[Any]:
        return [_encode(item, tensors, f"{name}/{i}") for i, item in enumerate(items)]

    def by_key(items: dict[Any, Any]) -> list[Any]:
        values = [_encode(item, tensors, f"{name}/{key}") for key, item in items.items()]
        return [each(items), values]

    def keep(tensor: Tensor) -> str:
        key = name if name not in tensors else f"{name}#{len(tensors)}"
        tensors[key] = tensor
        return key

    if isinstance(value, np.datetime64 | np.timedelta64):
        return {"scalar": _encode(np.asarray(value), tensors, name)}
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
        return {"index": _encode(value.to_numpy(), tensors, name)}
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
    if dataclasses.is_dataclass(value) and _CLASSES.get(type(value).__name__) is type(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"record": [type(value).__name__, by_key(fields)]}
    raise TypeError(f"{name} is a {type(value).__name__}, which a model file cannot hold")


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    content = _decode(content, tensors)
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
            return _CLASSES[content[0]](**dict(zip(*content[1], strict=True)))
    return _AS_TEXT[kind][1](content)


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _pack(value: Any, name: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    manifest = json.dumps(_encode(value, tensors, name)).encode()
    # A tensor, because safetensors limits the size of its header.
    return tensors | {"manifest": torch.frombuffer(bytearray(manifest), dtype=torch.uint8)}


def fingerprint(value: Any) -> str:
    """A hash of anything that a model file can hold, such as a network's state."""
    return _checksum(_pack(value, "value"))


def save(model: Any, path: str | os.PathLike[str]) -> None:
    tensors = _pack({"class": type(model).__name__, "state": model._state()}, "model")
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "written_by": f"pytsm {pytsm.__version__}",
        "sha256": _checksum(tensors),
    }
    with replacing(path) as temporary:
        try:
            safetensors.torch.save_file(tensors, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None


def _read(path: Path) -> dict[str, Tensor]:
    path.open("rb").close()  # the usual errors for a missing file or a folder
    damaged = f"{path} is damaged or is not a pytsm model; restore it from a copy or fit again"
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT or not metadata.get("version", "").isdecimal():
                raise ValueError(damaged)
            if int(metadata["version"]) > VERSION:
                raise ValueError(
                    f"{path} has format version {metadata['version']}, and this pytsm reads up "
                    f"to {VERSION}; upgrade pytsm"
                )
            # Copies, so that the model does not depend on a mapping of the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise ValueError(damaged) from error
    if metadata.get("sha256") != _checksum(tensors):
        raise ValueError(damaged)
    return tensors


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Any:
    """The model that ``model.save(path)`` wrote, on ``device``. No code in the file is run."""
    tensors = _read(Path(path).expanduser())
    try:
        manifest = json.loads(tensors.pop("manifest").numpy().tobytes())
        name = manifest["dict"][1][0]
        if name in pytsm.__all__:
            getattr(pytsm, name)  # imports the class, and the records that it stores
        model = _CLASSES[name]()
        model._restore(_decode(manifest, tensors)["state"])
    except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise ValueError(
            f"{path} holds a model that this pytsm cannot rebuild ({error!r}); upgrade pytsm, or "
            "import the model's class first if it is your own"
        ) from error
    return model.to(device)
