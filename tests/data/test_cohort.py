import numpy as np

from pytsm.datasets import simulate_visits


def test_the_outcome_follows_the_triggers_age_and_a_seed_repeats():
    visits, relapsed = simulate_visits(500, seed=3)
    table = visits.to_frame()
    triggers = table[table["code"] == "trigger"].set_index("id")["time"]
    days = (table.groupby("id")["time"].max() - triggers).dt.days
    assert triggers.index.is_unique
    assert relapsed[days < 80].mean() > 0.9
    assert relapsed[~(days < 200)].mean() < 0.1
    again = simulate_visits(500, seed=3)
    assert again[0].to_frame().equals(table)
    np.testing.assert_array_equal(again[1], relapsed)
