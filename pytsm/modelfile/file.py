"""The model file: one safetensors file with a JSON manifest, a format version and a checksum."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

import pytsm
from pytsm.files import replacing
from pytsm.modelfile import codec
from pytsm.modelfile.migrations import VERSION, migrate

FORMAT = "pytsm-model"


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _pack(value: Any, name: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    manifest = json.dumps(codec.encode(value, tensors, name)).encode()
    # A tensor, because safetensors limits the size of its header.
    return tensors | {"manifest": torch.frombuffer(bytearray(manifest), dtype=torch.uint8)}


def fingerprint(value: Any) -> str:
    """A hash of anything that a model file can hold, such as a network's state."""
    return _checksum(_pack(value, "value"))


def save(model: Any, path: str | os.PathLike[str]) -> None:
    tensors = _pack({"class": codec.tag_of(model), "state": model.stored_state()}, "model")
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


def _read(path: Path) -> tuple[dict[str, Tensor], int]:
    """A file's tensors and its format version."""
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
    return tensors, int(metadata["version"])


class _EncoderError(Exception):
    """The ``encoder`` given to ``load`` does not go with the file."""


def _supply_encoder(state: dict[str, Any], encoder: torch.nn.Module | None) -> None:
    stored = state["fitted"]["options_"].get("encoder")
    if isinstance(stored, codec.OwnModule) and encoder is None:
        raise _EncoderError(
            f"was fitted with your own encoder; pass one like it, as in "
            f"pytsm.load(path, encoder={stored.name}(...))"
        )
    if encoder is not None and not isinstance(stored, codec.OwnModule):
        raise _EncoderError("was not fitted with your own encoder; leave encoder out")
    for options in (state["options"], state["fitted"]["options_"]):
        if isinstance(options.get("encoder"), codec.OwnModule):
            options["encoder"] = encoder


def load(
    path: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    encoder: torch.nn.Module | None = None,
) -> Any:
    """Opens a model that ``model.save(path)`` wrote. No code in the file is run.

    Args:
        path: The file.
        device: Where the model goes, wherever it was fitted.
        encoder: For a model that was fitted with your own encoder, a module like that one. The
            file holds its weights, but not its code.

    Returns:
        The fitted estimator.

    Example:
        >>> model = pytsm.load("risk.pytsm")
    """
    tensors, version = _read(Path(path).expanduser())
    try:
        manifest = codec.decode(json.loads(tensors.pop("manifest").numpy().tobytes()), tensors)
        stored = migrate(codec.Record(manifest["class"], manifest["state"]), version)
        if stored.tag in pytsm.__all__:
            getattr(pytsm, stored.tag)  # imports the class, and the records that it stores
        model = codec.class_of(stored.tag)()
        state = codec.build(stored.fields)
        _supply_encoder(state, encoder)
        model.restore_state(state)
    except _EncoderError as error:
        raise ValueError(f"{path} {error}") from None
    except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise ValueError(
            f"{path} holds a model that this pytsm cannot rebuild ({error!r}); upgrade pytsm, or "
            "import the model's class first if it is your own"
        ) from error
    return model.to(device)
