"""The encoders by the names that every estimator's ``encoder`` option takes."""

from typing import Literal

from pytsm.encoders.attention import AttentionEncoder
from pytsm.encoders.base import Encoder
from pytsm.encoders.grud import GRUDEncoder
from pytsm.encoders.joint import CorrelationEncoder
from pytsm.features.scaling import Scaling
from pytsm.features.vocabulary import Vocabulary

EncoderName = Literal["auto", "grud", "attention", "joint", "summary"]


def named_encoder(
    name: EncoderName,
    scaling: Scaling,
    vocabulary: Vocabulary | None,
    width: int,
    dropout: float = 0.0,
    stepwise: bool = False,
    merge: int = 1,
) -> Encoder | None:
    """A new encoder of about this width, or None for "summary", which reads no steps.

    "auto" is GRU-D for a Panel and attention for Visits, which have a ``vocabulary``. With
    ``stepwise``, attention is causal. GRU-D reads ``merge`` steps as one.
    """
    variables = len(vocabulary.codes if vocabulary else scaling.variables)
    if name == "summary":
        return None
    if name == "attention" or (name == "auto" and vocabulary):
        heads = 1 if width % 4 else 4
        return AttentionEncoder(
            scaling, width, vocabulary, stepwise=stepwise, causal=stepwise, heads=heads
        )
    if name != "joint":
        return GRUDEncoder(variables, width, merge=merge, dropout=dropout)
    if vocabulary:
        raise ValueError("encoder='joint' reads Panels; for Visits use 'attention' or 'grud'")
    return CorrelationEncoder(variables, width)
