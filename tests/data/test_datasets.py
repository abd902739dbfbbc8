import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import roc_auc_score

import pytsm
from pytsm.datasets import read_physionet2012, simulate_icu

STAYS = {
    20: "00:00,HR,70\n00:00,RecordID,20\n00:00,Age,61\n00:00,Height,-1\n00:00,ICUType,3\n"
    "00:00,Weight,80\n01:30,HR,90\n01:30,HR,100\n48:00,Weight,82\n48:00,pH,735\n",
    3: "00:00,RecordID,3\n00:00,Age,40\n00:00,Weight,-1",
}


@pytest.fixture
def challenge(tmp_path):
    (tmp_path / "set-x").mkdir()
    for id, rows in STAYS.items():
        (tmp_path / "set-x" / f"{id}.txt").write_text("Time,Parameter,Value\n" + rows)
    (tmp_path / "Outcomes-x.txt").write_text("RecordID,SOFA,In-hospital_death\n20,9,1\n3,1,0\n")
    return tmp_path


@pytest.mark.parametrize("archive", [None, "gztar", "zip"])
def test_physionet_files(challenge, archive):
    if archive:
        shutil.make_archive(challenge / "set-x", archive, challenge, "set-x")
        shutil.rmtree(challenge / "set-x")
    panel, died = read_physionet2012(challenge, "x")
    assert panel.ids.tolist() == [3, 20] and died.to_dict() == {3: 0, 20: 1}
    assert panel.times.tolist() == [0, 0, 1.5, 48]
    seen = panel.to_frame(long=True)[["variable", "value"]].to_numpy().tolist()
    assert seen == [["HR", 70], ["Weight", 80], ["HR", 95], ["Weight", 82], ["pH", 735]]
    assert_array_equal(panel.static, [[40, *[np.nan] * 7], [61, np.nan, np.nan, 80, 0, 0, 1, 0]])


def test_damaged_physionet_files(challenge):
    with pytest.raises(FileNotFoundError, match="set-b"):
        read_physionet2012(challenge, "b")
    (challenge / "set-x" / "4.txt").write_text("Time,Parameter,Value\n00:00,Age,1\n")
    with pytest.raises(ValueError, match="nothing for the id 4"):
        read_physionet2012(challenge, "x")
    shutil.rmtree(challenge / "set-x")
    (challenge / "set-x.tar.gz").write_bytes(b"not an archive")
    with pytest.raises(ValueError, match=r"set-x\.tar\.gz is not a set"):
        read_physionet2012(challenge, "x")


def test_the_published_sets(public_data):
    panel, died = read_physionet2012(public_data / "physionet2012", "a")
    assert (len(panel), len(panel.variables), died.sum()) == (4000, 37, 554)
    visits = pytsm.read_visits(public_data / "synpuf_visits.csv.gz", "patient", "date", "code")
    assert len(visits) == 23_232 and "0389" in visits.codes
    eeg = pytsm.read_panel(public_data / "eeg_eye_state.csv.gz", id=None, time=None)
    assert len(eeg.windows(5, 2)) == 7488


def test_the_simulated_cohort_is_seeded_and_its_gaps_are_informative():
    panel, died = simulate_icu(600, seed=1)
    assert_array_equal(panel.values, simulate_icu(600, seed=1)[0].values)
    assert not np.array_equal(died, simulate_icu(600, seed=2)[1])
    assert 0.1 < died.mean() < 0.3 and panel.ends.max() <= 48 and len(set(panel.lengths)) > 10
    lactate = panel.counts()[:, panel.variables.index("lactate")] / panel.lengths
    assert roc_auc_score(died, lactate) > 0.65


def test_the_missingness_picture_shows_each_classes_rates():
    x = np.ones((3, 4, 2))
    x[0, :3, 0] = x[1, :1, 0] = np.nan
    panel = pytsm.Panel.from_array(x, variables=["cost in $_$", "full"])
    figure = pytsm.plot.missingness(panel, ["a", "b", "b"])
    timeline, rates = figure.axes[:2]
    assert [line.get_xdata().tolist() for line in rates.lines] == [[0, 0.75], [0, 0.125]]
    assert_array_equal(timeline.images[0].get_array()[1], [1 / 3, 2 / 3, 2 / 3, 1])
    assert figure._repr_png_().startswith(b"\x89PNG")
