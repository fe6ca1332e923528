"""The examples, run as scripts on a tiny model."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.tiny import stock_model


@pytest.fixture
def example(checkpoint, monkeypatch, capsys):
    """Returns the script's variables and what it printed, having checked that it ran on the engine."""

    def run(name):
        path = str(Path(__file__).parents[1] / "examples" / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [path, checkpoint])
        variables = runpy.run_path(path, run_name="__main__")
        stats = (variables.get("model") or variables["generator"].model).engine.stats()
        assert stats.steps > 0
        assert stats.fallbacks == stats.blocks_used == 0
        return variables, capsys.readouterr().out

    return run


def test_drop_in_gives_stocks_tokens(example):
    variables, _ = example("drop_in")
    stock = stock_model().to(variables["model"].device)
    assert torch.equal(variables["outputs"], stock.generate(**variables["inputs"], max_new_tokens=24))


def test_beams_share_blocks(example):
    _, out = example("beams")
    peak, unshared = map(int, re.findall(r"\d+", out.splitlines()[-1]))
    assert peak < unshared / 2


def test_the_prefix_is_shared_within_a_call_and_across_calls(example):
    variables, out = example("shared_prefix")
    within, across = map(int, re.findall(r"(\d+) of \d+ prompt tokens", out))
    assert min(within, across) > len(variables["NOTICE"]) - 16  # A token is a character here, and a block holds 16.


def test_the_pipeline_gives_stocks_text_from_one_batch(example, checkpoint):
    variables, out = example("text_pipeline")
    stock = transformers.pipeline("text-generation", checkpoint)
    (answer,) = stock("One fact about owls is that", max_new_tokens=20, do_sample=False)
    assert out.splitlines()[0] == repr(answer["generated_text"])
    assert variables["generator"].model.engine.stats().steps < 30


def test_rollouts_train_the_model(example):
    variables, out = example("rollouts")
    assert out.count("mean reward") == 3
    assert not torch.equal(variables["model"].lm_head.weight.cpu(), stock_model().lm_head.weight)
