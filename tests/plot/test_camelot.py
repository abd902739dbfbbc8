import io

import numpy as np
import pytest

import pytsm
from tests.estimator_contract import small_cohort


@pytest.mark.filterwarnings("ignore:.*clusters ended empty")
def test_the_pictures_show_the_tables():
    panel, y = small_cohort()
    panel = panel.with_values(panel.values, ["$a^$", "b", "c"])
    model = pytsm.CAMELOTClassifier(n_clusters=2, hidden_size=6, max_epochs=8, random_state=0)
    model.fit(panel, y)
    pictures = [
        (pytsm.plot.series_map(model, panel, 3), model.explain(panel[[3]])),
        (pytsm.plot.cluster_maps(model, panel), model.cluster_maps(panel)),
    ]
    for figure, table in pictures:
        table = table[table["cluster"] == table["cluster"].min()]
        cells = table.pivot(index="variable", columns="time", values="importance")
        names = [label.get_text().replace("\\", "") for label in figure.axes[0].get_yticklabels()]
        want, drawn = cells.loc[names].to_numpy(), figure.axes[0].images[0].get_array()
        np.testing.assert_allclose(drawn / abs(drawn).max(), want / abs(want).max(), atol=1e-5)
        figure.savefig(io.BytesIO(), dpi=30)
