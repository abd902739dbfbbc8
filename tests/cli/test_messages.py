"""The library's messages name the running command's own options."""

import pytest

from pytsm.cli.messages import Flag, in_flags

FLAGS = {
    "time": Flag("--time", True),
    "header": Flag("--header", True),
    "bounds": Flag("--bounds", False),
    "dayfirst": Flag("--dayfirst", False, "--monthfirst"),
    "weights": Flag("--weights", True),
    "settings": Flag("--set", True),
}


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("pass time=['Date', 'Time'], or time=.", "pass --time Date,Time, or --time."),
        ("pass bounds=True or header=True", "pass --bounds or --header true"),
        ("dayfirst=True or dayfirst=False", "--dayfirst or --monthfirst"),
        ("sample_weight must be finite", "--weights must be finite"),
        ("set allow_absent=['a b', 'c,d']", """pass --set 'allow_absent=a b,"c,d"'"""),
        ("set allow_absent=['$(ls)'] now", "pass --set 'allow_absent=$(ls)' now"),
        ("the data's column 'a time=3 b' is odd", "the data's column 'a time=3 b' is odd"),
        ("time=1/part.csv and data/time=2 are empty", "time=1/part.csv and data/time=2 are empty"),
    ],
)
def test_keywords_become_options_and_a_users_text_stays(message, reworded):
    assert in_flags(message, FLAGS) == reworded
