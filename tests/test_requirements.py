"""`make test-oldest` proves the lower bounds only if it installs exactly those."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

tomllib = pytest.importorskip("tomllib", reason="needs Python 3.11")
ROOT = Path(__file__).parent.parent


def versions(lines, operator):
    return {
        each.name: next((Version(bound.version) for bound in each.specifier if bound.operator == operator), None)
        for each in map(Requirement, lines)
    }


def test_the_oldest_requirements_are_the_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    bounds = versions([*project["dependencies"], *extras["server"], *extras["bench"]], ">=")
    lines = (ROOT / "requirements/oldest.txt").read_text().splitlines()
    pins = versions([line for line in lines if line and not line.startswith("#")], "==")
    del bounds["torch"]
    assert None not in bounds.values()
    assert {name: pins.get(name) for name in bounds} == bounds
