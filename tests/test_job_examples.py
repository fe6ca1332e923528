"""The examples for structured answers and for TRL, run as scripts on a tiny model."""

import runpy
import sys
from pathlib import Path

import pytest

import hf_paged
from tests.server.byte_model import save_byte_model


def run_example(name, checkpoint, monkeypatch):
    path = str(Path(__file__).parents[1] / "examples" / f"{name}.py")
    monkeypatch.setattr(sys, "argv", [path, checkpoint])
    return runpy.run_path(path, run_name="__main__")


def test_structured_answers_fit(tmp_path, monkeypatch, capsys):
    variables = run_example("structured", save_byte_model(tmp_path), monkeypatch)
    assert capsys.readouterr().out.startswith("City(name=")
    assert len(variables["year"].text) == 4
    assert variables["mood"].text in ("positive", "negative")


@pytest.mark.slow
def test_grpo_samples_on_the_engine(checkpoint, monkeypatch):
    try:
        stats = run_example("grpo", checkpoint, monkeypatch)["trainer"].model.engine.stats()
    finally:
        hf_paged.disable()
    assert stats.steps > 0
    assert stats.fallbacks == stats.blocks_used == 0
