"""GRU-D as an encoder."""

from typing import Any

from torch import Tensor, nn

from pytsm.encoders.base import Encoder
from pytsm.features.batch import Batch
from pytsm.nn.grud import GRUD
from pytsm.ops import backends


class GRUDEncoder(Encoder):
    """GRU-D's state. ``options`` go to ``pytsm.nn.GRUD``.

    ``duration`` is that of a typical row, in the unit of a batch's times.
    """

    def __init__(
        self, variables: int, hidden_size: int = 64, duration: float = 1.0, **options: Any
    ) -> None:
        super().__init__()
        self.layer = GRUD(variables, hidden_size, **options)
        self.width, self.causal = self.layer.output_size, not self.layer.bidirectional
        # Gates that read the gaps themselves need them near 1, as the values are.
        self.time_unit = duration if hasattr(self.layer, "weight_dh") else None

    @property
    def takes_sparse(self) -> bool:  # type: ignore[override]
        """Whether the sparse kernel applies. Otherwise batches must be sized as padded ones."""
        has_kernel = self.layer.mean.is_cpu and backends.cpu_kernels() is not None
        return has_kernel and not hasattr(self.layer, "weight_dh")

    def start_for_prediction(self) -> "GRUDEncoder":
        """Sets the starting weights from which a supervised model learns best.

        Values reach the gates' curved range at once, last values are trusted for long, and the
        pattern of gaps, which is easy to overfit, starts without a say.
        """
        for name, parameter in self.layer.named_parameters():
            match name.removesuffix("_reverse"):
                case "weight_ih":
                    nn.init.normal_(parameter, std=min(1.0, 1.75 / self.layer.input_size**0.5))
                case "weight_mh" | "weight_dh":
                    nn.init.zeros_(parameter)
                case "decay_x_weight":
                    nn.init.uniform_(parameter, 0.001, 0.01)
        return self

    def _times(self, batch: Batch) -> Tensor:
        return batch.times / self.time_unit if self.time_unit else batch.times

    def forward(self, batch: Batch) -> Tensor:
        return self.layer.final(batch.values, self._times(batch), batch.lengths).hidden

    def steps(self, batch: Batch) -> Tensor:
        return self.layer(batch.values, self._times(batch), batch.lengths)[0]
