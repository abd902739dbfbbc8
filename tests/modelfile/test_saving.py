import datetime
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import pytsm
from pytsm.files import replacing
from tests.estimator_contract import small_cohort

PANEL, Y = small_cohort()


def fit(**options):
    options = {"hidden_size": 2, "summary_size": 2, "n_members": 1, "max_epochs": 1} | options
    return pytsm.GRUDClassifier(**options).fit(PANEL, np.array(["no", "yes"])[Y])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("saved") / "model.pytsm", fit()
    model.save(path)
    return path, model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_new_process_loads_from_the_path_alone(tmp_path, monkeypatch, device):
    model = fit(device=device)
    model.save(tmp_path / "model")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = (
        "import sys, pytsm; model = pytsm.load(sys.argv[1]);"
        "from tests.estimator_contract import small_cohort;"
        "print(model.predict_proba(small_cohort()[0]).tolist())"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "model"], cwd=Path(__file__).parents[2]
    )
    np.testing.assert_allclose(json.loads(printed), model.predict_proba(PANEL), atol=1e-5)


def test_a_file_of_the_first_release_predicts_as_it_did():
    model = pytsm.load(Path(__file__).with_name("grud-0.1.0.pytsm"))
    x = np.sin(np.arange(24.0)).reshape(2, 4, 3)
    x[:, 1:3, 0] = np.nan
    panel = pytsm.Panel.from_array(x, [0, 1, 3, 7], [4, 3], ["a", "b", "c"], [[0, 1], [-1, 2]])
    assert list(model.classes_) == ["no", "yes"]
    np.testing.assert_allclose(model.predict_proba(panel)[:, 1], [0.312369, 0.28249], atol=1e-5)


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7), st.booleans())
def test_damage_is_refused(saved, tmp_path, place, bit, cut):
    content = bytearray(saved[0].read_bytes())
    place = int(place * len(content))
    content[place] ^= 1 << bit
    (tmp_path / "damaged").write_bytes(content[:place] if cut else content)
    try:
        model = pytsm.load(tmp_path / "damaged")
    except ValueError as error:
        assert "damaged" in str(error)
    else:  # the flip fell on the note of which release wrote the file
        np.testing.assert_array_equal(model.predict_proba(PANEL), saved[1].predict_proba(PANEL))


def test_other_files_are_refused(saved, tmp_path):
    path = tmp_path / "other"
    with pytest.raises(FileNotFoundError):
        pytsm.load(path)
    for write in (torch.save, safetensors.torch.save_file):
        write({"weight": torch.ones(2)}, path)
        with pytest.raises(ValueError, match="not a pytsm model"):
            pytsm.load(path)
    with safetensors.safe_open(saved[0], "pt") as file:
        metadata = file.metadata() | {"version": "99"}
    safetensors.torch.save_file(safetensors.torch.load_file(saved[0]), path, metadata)
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        pytsm.load(path)


def test_fitted_values_come_back_as_they_were(tmp_path):
    model = fit(random_state=np.random.RandomState(0))
    model.things_ = {
        "plain": [None, True, 2**70, float("inf"), "é\0", (1, (2,)), {3: "a", "3": "b"}],
        "times": [datetime.date(2020, 1, 2), pd.Timestamp("2020-01-02", tz="UTC")],
        "durations": [datetime.timedelta(hours=30), np.timedelta64(3, "h")],
        "classes": [pd.Interval(0.5, 2, "left"), pd.Period("2020Q2"), datetime.time(8, 30)],
        "arrays": [
            np.array(["a", "bc"]),
            np.array([("a",), 1, None], object),
            np.empty((0, 3)),
            np.arange(6).reshape(2, 3).T,
            np.array(["2020-01-01"], "datetime64[ns]"),
        ],
    }
    model.save(tmp_path / "model")
    things = pytsm.load(tmp_path / "model").things_
    np.testing.assert_equal(things, model.things_)
    assert [a.dtype for a in things["arrays"]] == [a.dtype for a in model.things_["arrays"]]


def test_options_set_after_fit_do_not_spoil_the_file(tmp_path):
    model = fit().set_params(hidden_size=9)
    model.save(tmp_path / "model")
    loaded = pytsm.load(tmp_path / "model")
    assert loaded.hidden_size == 9
    np.testing.assert_array_equal(loaded.predict(PANEL), model.predict(PANEL))


def test_a_failed_save_leaves_the_old_file(saved, tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        saved[1].save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_replacing_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    with replacing(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    for path, message in ((tmp_path, "is a folder"), (tmp_path / "no/file", "does not exist")):
        with pytest.raises(OSError, match=message), replacing(path):
            pass
