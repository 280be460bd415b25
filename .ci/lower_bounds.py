"""Prints each lower bound in pyproject.toml as a constraint for pip, so that the oldest run installs just those."""

import re
from pathlib import Path

text = (Path(__file__).parent.parent / "pyproject.toml").read_text()
project = text.partition("\n[project]\n")[2].partition("\n[dependency-groups]\n")[0]
for name, version in sorted(set(re.findall(r'"([\w-]+)(?:\[[\w,]+\])?>=([\d.]+)', project))):
    print(f"{name}=={version}")
