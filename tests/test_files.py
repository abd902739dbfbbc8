"""Replacing a file, when saves are killed or run at once."""

import concurrent.futures
import os
import signal

from pytsm.files import replacing


def test_the_next_save_clears_what_a_killed_one_left(tmp_path):
    if not (child := os.fork()):
        with replacing(tmp_path / "first.pytsm") as temporary:
            temporary.write_text("half")
            temporary.with_name(".tmp-of-the-writer").write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert len(list(tmp_path.iterdir())) == 1
    with replacing(tmp_path / "second.pytsm") as temporary:
        temporary.write_text("whole")
    assert [path.name for path in tmp_path.iterdir()] == ["second.pytsm"]


def test_saves_that_are_running_do_not_clear_each_other(tmp_path):
    def save(number):
        with replacing(tmp_path / str(number)) as temporary:
            temporary.write_text(str(number))

    with replacing(tmp_path / "slow") as temporary:
        temporary.write_text("slow")
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(save, range(100)))
    names = [path.name for path in tmp_path.iterdir()]
    assert len(names) == 101
    assert all((tmp_path / name).read_text() == name for name in names)
