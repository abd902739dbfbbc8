"""Pictures. Each function returns a matplotlib Figure, and none touches pyplot's global state."""

import importlib
import pkgutil
from typing import Any


def _pictures() -> dict[str, Any]:
    """The functions that each module here names in its ``__all__``."""
    modules = [
        importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
    ]
    return {name: getattr(m, name) for m in modules for name in getattr(m, "__all__", ())}


# Bound after every import, so that a function wins over a module of the same name.
_PICTURES = _pictures()
globals().update(_PICTURES)
__all__ = sorted(_PICTURES)


def __getattr__(name: str) -> Any:
    raise AttributeError(f"pytsm.plot has no picture {name!r}; it has {', '.join(__all__)}")
