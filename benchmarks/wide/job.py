"""What a row of the wide table is made of."""

import os

import torch

import pytsm

SIZES = ("tiny", "usual", "tenfold")
OWN_REFERENCE = "own reference"  # pytsm on its plain-torch ops, which is no peer


class Job:
    """One thing that users call. An instance holds the inputs of one shape.

    Each public method is a row of the table, and returns ``{name: call}``: pytsm's call, then its
    peers'. The three sizes and the ``awkward`` shapes are arguments of ``prepare``.
    """

    title: str
    axes: str  # what the numbers of a shape mean
    tiny: tuple
    usual: tuple
    tenfold: tuple
    awkward = ()
    unsized = ()  # methods that read no input, and so run at the usual size alone

    def __init__(self, shape, folder):
        self.folder = folder
        self.prepare(*shape)

    def prepare(self, *shape):
        raise NotImplementedError

    @classmethod
    def methods(cls):
        names = dict.fromkeys(name for base in reversed(cls.__mro__) for name in vars(base))
        own = (name for name in names if name[0] != "_" and not hasattr(Job, name))
        return [name for name in own if callable(getattr(cls, name))]

    @classmethod
    def name_of(cls, method):
        return f"{cls.title} {method}"

    @classmethod
    def shapes(cls):
        named = [(size, getattr(cls, size)) for size in SIZES]
        return named + [("awkward", shape) for shape in cls.awkward]


def beside_plain_torch(call):
    """The baseline where no other library has the model: pytsm on its reference ops."""
    return {"pytsm": call, OWN_REFERENCE: pytsm.backend("reference")(call)}


def agrees_with_plain_torch(forward):
    with torch.no_grad():
        ours, plain = (call() for call in beside_plain_torch(forward).values())
    torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-3)
    return forward


def flushed(write, path):
    """A peer's save, made to reach the disk as pytsm's does."""

    def call():
        write(str(path))
        with path.open() as file:
            os.fsync(file)

    return call
