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
    """Builds the encoder that an ``encoder`` option names.

    Args:
        name: ``"auto"`` is GRU-D for a Panel and attention for Visits.
        scaling: That of the training data.
        vocabulary: The codes of Visits, or None for a Panel.
        width: About how wide its vectors are.
        dropout: On what enters GRU-D's gates.
        stepwise: Makes attention causal.
        merge: How many steps GRU-D reads as one.

    Returns:
        The encoder, or None for ``"summary"``, which reads no steps.

    Example:
        >>> encoder = named_encoder("grud", model.scaling_, None, width=32)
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
