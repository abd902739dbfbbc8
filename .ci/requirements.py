"""Prints requirements from pyproject.toml, one a line, so that no stage repeats a version."""

import argparse
import tomllib
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["build", "run"], help="build tools, or what pytsm imports")
parser.add_argument("--minimum", action="store_true", help="pin each to its declared minimum")
options = parser.parse_args()

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
project = settings["project"]
requirements = {
    "build": settings["build-system"]["requires"],
    "run": project["dependencies"] + project["optional-dependencies"]["dask"],
}
for requirement in requirements[options.kind]:
    print(requirement.replace(">=", "==") if options.minimum else requirement)
