"""How a Retriever's row lies in the index.

Its series is the group and its end is the time. The payload holds its start (int64), its
embedding (float16) where those are kept, and the digest of its values (uint64). Rows that
pytsm 0.1 stored have no digest, which reads as 0.
"""

import numpy as np
import pandas as pd

from pytsm.estimators.retriever.coder import pack
from pytsm.index import Batch

SPAN = ["group", "start", "end"]  # the columns that say which steps a row holds


def as_batch(rows: pd.DataFrame, embeddings: np.ndarray, embedded: bool) -> Batch:
    """``rows``, with the columns of SPAN and a ``digest``, as the index takes them."""
    parts = [rows["start"].to_numpy()[:, None], rows["digest"].to_numpy()[:, None]]
    if embedded:
        parts.insert(1, embeddings.astype(np.float16))
    payload = np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in parts])
    times, groups = rows["end"].to_numpy(), rows["group"].to_numpy()
    return Batch(pack(embeddings), times=times, groups=groups, payload=payload)


def as_table(batch: Batch, embedded: bool) -> pd.DataFrame:
    """The table that :func:`as_batch` took, as a view."""
    if batch.payload.shape[1] < payload_bytes(8 * batch.codes.shape[1], embedded):
        digests = np.zeros(len(batch.codes), np.uint64)
    else:
        digests = batch.payload[:, -8:].view(np.uint64)[:, 0]
    columns = {"group": batch.groups, "start": starts_in(batch.payload), "end": batch.times}
    return pd.DataFrame(columns | {"digest": digests}, copy=False)


def payload_bytes(bits: int, embedded: bool) -> int:
    return 16 + 2 * bits if embedded else 16


def starts_in(payload: np.ndarray) -> np.ndarray:
    return payload[..., :8].view(np.int64)[..., 0]


def embeddings_in(payload: np.ndarray, bits: int) -> np.ndarray:
    return payload[..., 8 : 8 + 2 * bits].view(np.float16)
