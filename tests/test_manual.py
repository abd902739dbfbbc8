"""The examples and the manual's Python blocks run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE_DATA = {
    "hourly_sepsis.py": "sepsis2019.parquet",
    "meds_long_stay.py": "mimic_iv_demo_meds.parquet",
}


def name(path):
    return str(path.relative_to(ROOT))


def code(page):
    """A page's ```python blocks. Code that needs the reader's files or hardware is marked ```py."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if code(page)], ids=name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code(page), name(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=name)
def test_example_runs(example, tmp_path, monkeypatch, capsys, request):
    arguments = [str(example)]
    if example.name in EXAMPLE_DATA:
        arguments.append(str(request.getfixturevalue("public_data") / EXAMPLE_DATA[example.name]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", arguments)
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed
    if example.name == "hourly_sepsis.py":
        assert float(re.search(r"auroc +(0\.\d+)", printed)[1]) > 0.85


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
