"""CAMELOT's time-by-variable importance maps, as tables."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pytsm.estimators.camelot.rows import GridRows
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.nn.camelot import CAMELOT
from pytsm.nn.least_squares import real_steps

Method = Literal["gradients", "attention"]

WAIT = "(wait)"  # the time from a row's last step to its prediction time
_CELLS_AT_ONCE = 1 << 22  # of members' maps, before they are added up


@dataclass(frozen=True)
class Maps:
    network: CAMELOT
    scaling: Scaling
    inputs: GridRows
    clusters: np.ndarray  # of each row
    method: Method
    rates: Tensor | None  # [clusters]: each one's probability of the class to explain, if any

    def __post_init__(self) -> None:
        if self.method not in ("gradients", "attention"):
            raise ValueError(f"method must be 'gradients' or 'attention', not {self.method!r}")
        if self.method == "attention" and self.rates is not None:
            raise ValueError("the attention map is the same for every class; leave target out")

    def of_rows(self) -> pd.DataFrame:
        rows = np.arange(len(self.inputs))
        keys = {"row": rows, "id": self.inputs.data.ids, "cluster": self.clusters}
        cells = self._cells(rows)
        return self._table(keys, cells, ~cells[:, 1, :, 0].isnan().numpy())

    def of_clusters(self) -> pd.DataFrame:
        present = np.unique(self.clusters)
        steps, variables = self.inputs.grid.length, len(self.network.attention.weight)
        means = torch.empty(len(present), 2, steps, variables, dtype=torch.float64)
        for place, cluster in enumerate(present):
            members = np.flatnonzero(self.clusters == cluster)
            sums, counts = torch.zeros_like(means[0]), torch.zeros_like(means[0])
            parts = min(len(members), 1 + len(members) * steps * variables // _CELLS_AT_ONCE)
            for rows in np.array_split(members, parts):
                cells = self._cells(rows)
                sums += cells.nansum(0)
                counts += (~cells.isnan()).sum(0)
            counts[1] = len(members)  # a member that has ended has an importance of 0
            means[place] = sums / counts
        return self._table({"cluster": present}, means, np.ones((len(present), steps), bool))

    def _cells(self, rows: np.ndarray) -> Tensor:
        """[rows, 2, steps, variables]: scaled values and their importance; NaN past a row."""
        network, padded = self.network, self.inputs.padded

        def both(batch: Batch) -> Tensor:
            if self.method == "attention":
                importance = network.attention_map(batch.x, batch.lengths, batch=batch)
            else:
                importance = network.attribution(
                    batch.x, batch.lengths, rates=self.rates, batch=batch
                )
            importance = importance.where(real_steps(batch.x, batch.lengths), torch.nan)
            return torch.stack([padded(batch.x), padded(importance)], 1).cpu()

        return self.inputs.map(both, rows, 8 * network.clusters.shape[1])

    def _table(self, keys: dict[str, np.ndarray], cells: Tensor, real: np.ndarray) -> pd.DataFrame:
        """A line for each variable at each ``real`` [maps, steps] step."""
        scaling, (maps, steps) = self.scaling, np.nonzero(real)
        # A static feature may share its name with a variable, as a first weight does with weight.
        features = [
            f"{name} (static)" if name in scaling.variables else name
            for name in scaling.static_names
        ]
        names = [*scaling.variables, *features] + [WAIT] * scaling.wait_size
        scaled, importance = cells.numpy()[maps, :, steps].swapaxes(0, 1)
        varying, static, waits = np.split(
            scaled, np.cumsum([len(scaling.variables), len(features)]), axis=1
        )
        values = np.hstack(
            [
                scaling.values.inverse(varying),
                scaling.static.inverse(static),
                np.expm1(waits) * scaling.wait,
            ]
        )
        columns = np.tile(np.arange(len(names)), len(maps))
        return pd.DataFrame(
            {name: key[maps].repeat(len(names)) for name, key in keys.items()}
            | {
                "time": self.inputs.grid.times(steps).repeat(len(names)),
                "variable": pd.Categorical.from_codes(columns, names),
                "value": values.ravel(),
                "importance": importance.ravel(),
            }
        )
