"""When did a pump behave like this before? Search a sensor history that has no labels.

Run it with ``python examples/sensor_search.py``. It writes sensor_search.png.
"""

import numpy as np
import pandas as pd

import pytsm

# Eight pumps, a reading every five minutes for two weeks, with a tenth of the readings lost.
rng = np.random.default_rng(0)
times = pd.date_range("2025-03-01", periods=14 * 288, freq="5min")
daily = np.sin(2 * np.pi * np.arange(len(times)) / 288)[:, None]
values = (
    [4.0, 60.0, 1.0] + daily * [0.2, 3.0, 0.0] + rng.normal(0, [0.1, 1, 0.1], (8, len(times), 3))
)

# Four times a bearing runs dry: for four hours pressure sags, while heat and vibration build.
faults = [(1, 500), (5, 1300), (2, 2450), (7, 3600)]
for pump, step in faults:
    values[pump, step : step + 48] += np.linspace(0, 1, 48)[:, None] * [-1.5, 15.0, 2.0]
values[rng.random(values.shape) < 0.1] = np.nan
panel = pytsm.Panel.from_array(
    values,
    times,
    variables=["pressure", "temperature", "vibration"],
    ids=[f"pump {i}" for i in range(8)],
)

# The codes give a shortlist of windows, and the signal puts it in order by true distance.
windows = panel.windows("4h", "20min")
retriever = pytsm.Retriever(max_epochs=4, random_state=0).fit(windows).add(windows)

pump, step = faults[-1]
query = windows[(windows.ids == f"pump {pump}") & (windows.starts == times[step])]
hits = retriever.search(query, k=4, refine=panel, past_only=True)
print(hits.to_string(index=False))
print("The earlier faults:", *(f"\n  pump {pump} at {times[step]}" for pump, step in faults[:-1]))
pytsm.plot.hits(query, hits, panel).savefig("sensor_search.png")

# Exact search needs no model, so it also takes a query of another length or of fewer variables.
onset = query.until("2h").select(["vibration"])
print("By the first two hours of vibration alone:")
print(pytsm.find(onset, panel, k=3, past_only=True).to_string(index=False))
