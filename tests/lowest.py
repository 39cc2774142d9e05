"""Prints each dependency pinned at its lower bound, for `make lowest`."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
for dependency in project["dependencies"]:
    if not (bound := re.fullmatch(r"([\w.-]+)>=([\d.]+)(,.+)?", dependency)):
        sys.exit(f"pyproject.toml: write {dependency} as name>=version.")
    print(f"{bound[1]}=={bound[2]}")
