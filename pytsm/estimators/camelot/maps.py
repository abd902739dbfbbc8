"""CAMELOT's time-by-variable importance maps, as tables."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pytsm.estimators.camelot.grid import Grid, GridInputs
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.nn.camelot import CAMELOT

Method = Literal["gradients", "attention"]

_CELLS_AT_ONCE = 1 << 22  # of members' maps, before they are added up


@dataclass(frozen=True)
class Maps:
    network: CAMELOT
    scaling: Scaling
    grid: Grid
    inputs: GridInputs
    clusters: np.ndarray  # of each row
    method: Method

    def __post_init__(self) -> None:
        if self.method not in ("gradients", "attention"):
            raise ValueError(f"method must be 'gradients' or 'attention', not {self.method!r}")

    def of_rows(self) -> pd.DataFrame:
        rows = np.arange(len(self.inputs))
        real = np.arange(self.grid.length) < np.maximum(self.inputs.data.lengths, 1)[:, None]
        keys = {"row": rows, "id": self.inputs.data.ids, "cluster": self.clusters}
        return self._table(keys, self._cells(rows), real)

    def of_clusters(self) -> pd.DataFrame:
        present = np.unique(self.clusters)
        shape = 2, self.grid.length, len(self.network.attention.weight)
        totals = torch.zeros(2, len(present), *shape, dtype=torch.float64)  # sums and counts
        for place, cluster in enumerate(present):
            members = np.flatnonzero(self.clusters == cluster)
            parts = min(len(members), 1 + len(members) * shape[1] * shape[2] // _CELLS_AT_ONCE)
            for rows in np.array_split(members, parts):
                cells = self._cells(rows)
                totals[:, place] += torch.stack([cells.nansum(0), (~cells.isnan()).sum(0)])
        real = np.ones((len(present), self.grid.length), bool)
        return self._table({"cluster": present}, totals[0] / totals[1], real)

    def _cells(self, rows: np.ndarray) -> Tensor:
        """[rows, 2, steps, variables]: the scaled values, and their importance."""
        network, padded = self.network, self.inputs.padded
        explain = network.attribution if self.method == "gradients" else network.attention_map

        def both(batch: Batch) -> Tensor:
            importance = explain(batch.x, batch.lengths)
            return torch.stack([padded(batch.x, torch.nan), padded(importance)], 1).cpu()

        return self.inputs.map(both, rows, 8 * network.clusters.shape[1])

    def _table(self, keys: dict[str, np.ndarray], cells: Tensor, real: np.ndarray) -> pd.DataFrame:
        """A line for each variable at each ``real`` [maps, steps] step."""
        scaling, (maps, steps) = self.scaling, np.nonzero(real)
        names = [*scaling.variables, *scaling.static_names]
        scaled, importance = cells.numpy()[maps, :, steps].swapaxes(0, 1)
        varying, static = np.split(scaled, [len(scaling.variables)], axis=1)
        values = np.hstack([scaling.values.inverse(varying), scaling.static.inverse(static)])
        # A static feature may share its name with a variable, as a first weight does with weight.
        names[len(scaling.variables) :] = [
            f"{name} (static)" if name in scaling.variables else name
            for name in scaling.static_names
        ]
        columns = np.tile(np.arange(len(names)), len(maps))
        return pd.DataFrame(
            {name: key[maps].repeat(len(names)) for name, key in keys.items()}
            | {
                "time": self.grid.times(steps).repeat(len(names)),
                "variable": pd.Categorical.from_codes(columns, names),
                "value": values.ravel(),
                "importance": importance.ravel(),
            }
        )
