"""Whether the extension is built, and for which cards. Small scripts stand in for nvcc and nvidia-smi."""

import sys

import pytest

from hf_paged.ops.cuda import CudaOps
from tests.cuda.building import cuda_build

DEFAULT_TARGETS = ["sm_75", "sm_80", "sm_90", "compute_90"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a program that prints some lines on an otherwise empty PATH."""
    for name in ("HF_PAGED_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDA_HOME", "CUDA_PATH", "CUDAHOSTCXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, *lines, status=0):
        program = tmp_path / name
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text("\n".join(["#!/bin/sh", *(f"echo '{line}'" for line in lines), f"exit {status}\n"]))
        program.chmod(0o755)
        return program

    install("nvcc", "compute_70", "compute_75", "compute_86", "compute_90", "compute_120")
    return install


def targets():
    (extension,) = cuda_build.extensions()
    return [word.rpartition("=")[2] for word in extension.units[0].command if word.startswith("-gencode")]


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        (["8.6", "8.6"], ["sm_86", "compute_86"]),
        (["12.0", "7.5"], ["sm_75", "sm_120", "compute_120"]),
        (["13.0"], DEFAULT_TARGETS),
        (["7.0"], DEFAULT_TARGETS),
        (["[N/A]"], DEFAULT_TARGETS),
    ],
)
def test_the_installed_cards_choose(install, cards, expected):
    install("nvidia-smi", *cards)
    assert targets() == expected


def test_with_no_driver_all_cards_are_served(install):
    assert targets() == DEFAULT_TARGETS
    install("nvidia-smi", "8.6", status=9)
    assert targets() == DEFAULT_TARGETS


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("8.0 9.0a", ["sm_80", "sm_90a"]),
        ("6.1;7.0+PTX;7.5;12.0+PTX;", ["sm_75", "sm_120", "compute_120"]),
        ("8.0;Ampere", ["sm_80", "sm_86", "compute_86"]),
    ],
)
def test_the_list_overrides_the_cards(install, monkeypatch, listed, expected):
    install("nvidia-smi", "9.0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert targets() == expected


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("TORCH_CUDA_ARCH_LIST", "sm_80", "has 'sm_80'"),
        ("TORCH_CUDA_ARCH_LIST", "7.0", "7.5 or more"),
        ("HF_PAGED_CUDA", "off", "must be 0 or 1"),
    ],
)
def test_a_bad_setting_stops_the_install(install, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=message):
        cuda_build.extensions()


def test_cuda_home_comes_before_the_path(install, monkeypatch):
    nvcc = install("toolkit/bin/nvcc")
    monkeypatch.setenv("CUDA_HOME", str(nvcc.parents[1]))
    assert cuda_build.find_nvcc() == str(nvcc)


def test_opting_out(install, monkeypatch):
    monkeypatch.setenv("HF_PAGED_CUDA", "0")
    assert cuda_build.extensions() == []


def test_a_missing_nvcc_is_an_error_only_on_request(install, monkeypatch):
    monkeypatch.setattr(cuda_build, "find_nvcc", lambda: None)
    assert cuda_build.extensions() == []
    monkeypatch.setenv("HF_PAGED_CUDA", "1")
    with pytest.raises(SystemExit, match="there is no nvcc"):
        cuda_build.extensions()


def test_the_backend_needs_its_extension(monkeypatch):
    monkeypatch.setitem(sys.modules, "hf_paged._cuda", None)
    with pytest.raises(ImportError):
        CudaOps()
