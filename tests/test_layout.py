import ast
import re
import subprocess
import sys
from pathlib import Path

import hf_paged

PACKAGE = Path(hf_paged.__file__).parent
# A package may import from its own level and those after it.
LEVELS = [
    {"cli"},
    {"server"},
    {"integrations"},
    {"rows"},
    {"chat"},
    {"bench", "diagnostics"},
    {"patching"},
    {"distributed"},
    {"engine"},
    {"runner"},
    {"models"},
    {"quantization"},
    {"decoding"},
    {"scheduling"},
    {"ops"},
]


def test_imports_point_one_way():
    level = {name: number for number, names in enumerate(LEVELS) for name in names}
    upward = []
    for file in PACKAGE.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("hf_paged."):
                own, other = file.relative_to(PACKAGE).parts[0], node.module.split(".")[1]
                if level.get(other, len(LEVELS)) < level[own]:
                    upward.append(f"{file.relative_to(PACKAGE)} imports {node.module}")
    assert upward == []


def test_every_public_name_resolves():
    assert all(callable(getattr(hf_paged, name)) for name in hf_paged.__all__)


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hf_paged", "--help"], capture_output=True, text=True
    )
    assert "generate" in done.stdout
    assert "torch" not in done.stderr.split()


def test_the_engine_knows_nothing_of_ranks():
    assert [file.name for file in PACKAGE.glob("engine/*.py") if re.search(r"\brank|shard", file.read_text())] == []


def test_the_tests_mirror_the_package():
    packages = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
    assert packages <= {file.parent.name for file in Path(__file__).parent.glob("*/test_*.py")}
