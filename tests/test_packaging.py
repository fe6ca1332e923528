"""Installing from each kind of source, and running outside the checkout."""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.cli.tiny_checkpoint import save_tiny_checkpoint
from tests.server.live import launched
from tests.tiny import stock_model, stock_rows

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow


def run(*command, cwd, **variables):
    environment = os.environ | {"HF_PAGED_CUDA": "0"} | variables
    done = subprocess.run(
        [sys.executable, *map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return folder


def test_the_wheel_holds_the_package_alone(distributions):
    names = zipfile.ZipFile(next(distributions.glob("*.whl"))).namelist()
    assert all(name.startswith(("hf_paged/", "hf_paged-")) for name in names)
    assert any(name.startswith("hf_paged/_cpu.") for name in names)


@pytest.mark.parametrize("kind", ["*.whl", "*.tar.gz", "git"])
def test_an_install_generates_and_serves_on_its_own_kernels(kind, distributions, tmp_path, monkeypatch):
    source = f"git+{ROOT.as_uri()}" if kind == "git" else next(distributions.glob(kind))
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-deps", "--target", site, source, cwd=tmp_path)
    place = run("-c", "import hf_paged._cpu as m; print(m.__file__)", cwd=tmp_path, PYTHONPATH=str(site)).stdout
    assert place.startswith(str(site))
    arguments = "generate", "--model", save_tiny_checkpoint(tmp_path / "model"), "--max-new-tokens", 3, "Hello"
    done = run(site / "bin/hf-paged", *arguments, cwd=tmp_path, PYTHONPATH=str(site), CUDA_VISIBLE_DEVICES="")
    assert json.loads(done.stdout)["generated_tokens"] > 0
    assert "cpu-" in done.stderr
    monkeypatch.chdir(tmp_path)
    flags = "--model-id", tmp_path / "model", "--hostname", "127.0.0.1"
    with launched(tmp_path / "log", *flags, environment=os.environ | {"PYTHONPATH": str(site)}) as server:
        assert server.generate(max_new_tokens=3, details=True)["details"]["generated_tokens"] > 0


GENERATE = """
import json, shutil, sys
from pathlib import Path
import hf_paged

model = hf_paged.AutoModelForCausalLM.from_pretrained(sys.argv[1])
(result,) = model.engine.generate([hf_paged.Request([1, 5, 9], max_new_tokens=6)])
mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
print(json.dumps({
    "tokens": result.outputs[0].token_ids,
    "backend": model.engine.stats().backend,
    "kernels": sys.modules["hf_paged._cpu"].__file__,
    "compilers": [name for name in ("cc", "c++", "gcc", "g++", "clang", "ninja") if shutil.which(name)],
    "openmp": [path for path in mapped if "libgomp" in path],
}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="wheels are made for Linux only")
def test_a_repaired_wheel_needs_no_compiler_nor_its_openmp_library(distributions, tmp_path):
    (command,) = re.findall(r'repair-wheel-command = "(.+)"', (ROOT / "pyproject.toml").read_text())
    words = [word.format(dest_dir=tmp_path, wheel=next(distributions.glob("*.whl"))) for word in shlex.split(command)]
    run("-m", *words, cwd=tmp_path, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    (wheel,), site = tmp_path.glob("*manylinux*.whl"), tmp_path / "site"

    bare = {"PATH": str(tmp_path / "nothing"), "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel, cwd=tmp_path, **bare)
    found = json.loads(run("-c", GENERATE, save_tiny_checkpoint(tmp_path / "model"), cwd=tmp_path, **bare).stdout)
    assert found["compilers"] == []
    assert found["kernels"].startswith(str(site))
    assert found["backend"].startswith("cpu-")
    assert [found["tokens"]] == stock_rows(stock_model("llama-gqa"), [1, 5, 9], max_new_tokens=6)
    # The system's copy comes with its compiler, so the only one in use must be torch's.
    assert [Path(path).parent for path in found["openmp"]] == [Path(torch.__file__).resolve().parent / "lib"]
