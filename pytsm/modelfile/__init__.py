"""The model file: its codec, the tags of stored classes, and migrations from older formats."""

from pytsm.modelfile.codec import storable
from pytsm.modelfile.file import fingerprint, load, save

__all__ = ["fingerprint", "load", "save", "storable"]
