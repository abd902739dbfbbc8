"""Wide records for GRU-D's benchmarks, and its peers on rows of unequal length."""

from itertools import combinations, pairwise

import numpy as np
import pandas as pd
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from pytsm.timing import stepper


def wide_records(series, steps, variables, per_step=6):
    """A long table in which the k-th variable is measured 1/k as often as the first."""
    rng, count = np.random.default_rng(0), series * steps * per_step
    shares = 1 / np.arange(1, variables + 1)
    table = pd.DataFrame(
        {
            "id": np.arange(series).repeat(steps * per_step),
            "time": rng.random((series, steps)).cumsum(1).repeat(per_step),
            "variable": rng.choice(variables, count, p=shares / shares.sum()),
            "value": rng.normal(size=count),
        }
    )
    return table.drop_duplicates(["id", "time", "variable"])


def wide_batch(batch, steps, variables):
    """Such records as padded values [B,T,D] and times [B,T]."""
    table = wide_records(batch, steps, variables)
    x = np.full((batch * steps, variables), np.nan, np.float32)
    step = table.groupby(["id", "time"]).ngroup()
    x[step, table["variable"]] = table["value"]
    times = torch.tensor(table["time"].groupby(step).first().to_numpy())
    return torch.from_numpy(x).view(batch, steps, variables), times.view(batch, steps)


def _buckets(lengths, count):
    """The rows in up to ``count`` groups of like length, cut so as to need the least padding."""
    lengths, order = lengths.sort()
    sizes = lengths.tolist()
    changes = [row for row in range(1, len(sizes)) if sizes[row] != sizes[row - 1]]

    def padded_steps(cuts):
        return sum(
            (end - start) * sizes[end - 1] for start, end in pairwise((0, *cuts, len(sizes)))
        )

    cuts = min(combinations(changes, min(count - 1, len(changes))), key=padded_steps)
    return order.tensor_split(cuts)


def ragged_peers(x, lengths, size, train=True):
    """``nn.GRU`` and ``nn.LSTM`` on a packed batch and on buckets, all cut outside the timing."""
    both = torch.cat([x.nan_to_num(), (~x.isnan()).float()], 2)
    packed = pack_padded_sequence(both, lengths, batch_first=True, enforce_sorted=False)
    calls = {}
    for kind in (torch.nn.GRU, torch.nn.LSTM):
        peer, name = kind(both.shape[2], size, batch_first=True), f"nn.{kind.__name__}"
        runs = {f"packed {name}": lambda peer=peer: peer(packed)[0].data}
        for count in (2, 4):
            parts = [both[rows, : lengths[rows].max()] for rows in _buckets(lengths, count)]
            runs[f"{name} in {len(parts)} buckets"] = lambda peer=peer, parts=parts: torch.cat(
                [peer(part)[0].flatten(0, 1) for part in parts]
            )
        calls |= {way: stepper(run, peer.parameters(), train) for way, run in runs.items()}
    return calls
