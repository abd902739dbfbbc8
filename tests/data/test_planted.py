import numpy as np
import pytest

from pytsm.datasets.planted import simulate_groups


def test_the_episodes_table_says_what_was_planted():
    panel, outcome, group, episodes = simulate_groups(900)
    table = panel.to_frame()
    for number, (variable, start, end, shift, risk) in episodes.iterrows():
        inside = table["id"].map(group).eq(number) & table["time"].between(start, end)
        assert table[variable][inside].mean() == pytest.approx(shift, abs=0.2)
        assert table[variable][~inside].agg(["mean", "std"]).tolist() == pytest.approx(
            [0, 1], abs=0.1
        )
        assert outcome[group == number].mean() == pytest.approx(risk, abs=0.08)
    np.testing.assert_array_equal(simulate_groups(900).panel.values, panel.values)


def test_each_group_needs_a_variable():
    with pytest.raises(ValueError, match="risks must be 1 to n_variables=2"):
        simulate_groups(n_variables=2)
