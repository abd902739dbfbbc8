"""Fast models and exact search for irregular, incomplete multivariate time series."""

import importlib
from typing import Any

__version__ = "0.2.0"

# Names load on first use: the layers must not pull in pandas or scikit-learn, nor `--help` torch.
_NAMES = {
    "backend": "ops.backends",
    "HammingIndex": "index",
    "ShardedIndex": "index.sharded",
    "Panel": "data",
    "Visits": "data",
    "read_panel": "data",
    "read_visits": "data",
    "read_labels": "data",
    "read_table": "data",
    "read_meds": "data",
    "read_meds_labels": "data",
    "read_meds_splits": "data",
    "write_meds_predictions": "data",
    "stream_panels": "data",
    "collate": "data.loading",
    "Classifier": "estimators.supervised",
    "Regressor": "estimators.supervised",
    "Supervised": "estimators.supervised",
    "Summarizer": "estimators.summarizer",
    "GRUDClassifier": "estimators.grud",
    "HiTANetClassifier": "estimators.hitanet",
    "CAMELOTClassifier": "estimators.camelot",
    "GAINImputer": "estimators.gain",
    "Retriever": "estimators.retriever",
    "find": "search",
    "evaluate": "estimators.evaluation",
    "load": "modelfile",
}
_MODULES = {
    "nn": "nn",
    "ops": "ops",
    "datasets": "datasets",
    "encoders": "encoders",
    "tasks": "tasks",
    "metrics": "metrics",
    "missingness": "missingness",
    "plot": "plot",
    "search": "search",
}

__all__ = [*_NAMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        value = importlib.import_module(f"pytsm.{_MODULES[name]}")
    elif name in _NAMES:
        value = getattr(importlib.import_module(f"pytsm.{_NAMES[name]}"), name)
    else:
        raise AttributeError(f"module 'pytsm' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
