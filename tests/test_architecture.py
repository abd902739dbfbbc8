"""The claims of docs/architecture.md that can be read off the source."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

from tools import api_page

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/architecture.md").read_text()
# The page's table lists the folders from the top down.
LAYERS = [
    "__main__",
    *re.findall(r"`pytsm/(\w+)", PAGE[PAGE.index("| folder") :].split("\n\n")[0]),
]
NOT_OURS = ("super()", "torch")
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in (ROOT / "pytsm").rglob("*.py")
}


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def imports(tree):
    """The full names of what a module imports when it runs, in functions too."""
    for_types = [test for test in nodes(tree, ast.If) if ast.unparse(test.test) == "TYPE_CHECKING"]
    skipped = {node for block in for_types for node in ast.walk(block)}
    for node in set(nodes(tree, ast.Import | ast.ImportFrom)) - skipped:
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from (prefix + alias.name for alias in node.names)


def test_the_page_lists_every_folder():
    folders = {path.parent.name for path in (ROOT / "pytsm").glob("*/__init__.py")}
    assert folders - {"kernels"} <= set(LAYERS)


def test_imports_point_down():
    upward = []
    for module, tree in SOURCES.items():
        layer = [*module.split("."), ""][1]
        above = LAYERS[: LAYERS.index(layer)] if layer in LAYERS else LAYERS
        prefixes = tuple(f"pytsm.{name}." for name in above)
        upward += [(module, name) for name in imports(tree) if f"{name}.".startswith(prefixes)]
    assert upward == []


def test_no_modules_import_each_other():
    graph = {
        module: {name if name in SOURCES else name.rpartition(".")[0] for name in imports(tree)}
        for module, tree in SOURCES.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises on a circle
    assert set(SOURCES) <= set(order)


def test_private_names_stay_in_their_module():
    """A subclass may use its base's. Private names of other libraries are not ours to judge."""

    def own_names(tree):
        on_self = [a.attr for a in nodes(tree, ast.Attribute) if ast.unparse(a.value) == "self"]
        defined = [node.name for node in nodes(tree, ast.FunctionDef | ast.ClassDef)]
        return {*on_self, *defined, *(name.id for name in nodes(tree, ast.Name))}

    own = {module: own_names(tree) for module, tree in SOURCES.items()}
    private = {name for names in own.values() for name in names if re.match(r"_[^_]", name)}
    private -= {"_fields", "_replace"}  # a named tuple's public methods
    used = []
    for module, tree in SOURCES.items():
        attributes = [a for a in nodes(tree, ast.Attribute) if ast.unparse(a.value) not in NOT_OURS]
        used += [(module, a.attr) for a in attributes if a.attr in private - own[module]]
        used += [(module, name) for name in imports(tree) if re.match(r"pytsm\..*\._[^_]", name)]
    assert sorted(set(used)) == []


def test_a_class_name_has_one_meaning():
    names = Counter(
        node.name
        for tree in SOURCES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    # Users' programs import pytsm.index.Batch, which is older than the encoders' Batch.
    assert {name for name, count in names.items() if count > 1} <= {"Batch"}


def test_public_docstrings_are_complete():
    assert api_page.incomplete_docstrings() == {}


def test_the_api_page_is_up_to_date():
    assert api_page.PAGE.read_text() == api_page.page(), "run python -m tools.api_page"
