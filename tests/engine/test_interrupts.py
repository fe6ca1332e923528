"""Ctrl-C can come between any two lines."""

import linecache
import random
import sys
from pathlib import Path

import pytest

import hf_paged
from hf_paged import Request
from tests.tiny import assert_matches_stock, left_padded, model_pair, random_prompts, stock_rows, token_ids

PACKAGE = str(Path(hf_paged.__file__).parent)
PROMPTS = random_prompts(9, 14, 6)
SETTINGS = {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": 2}


def run_interrupted(function, at_line, containing=""):
    """Returns how many of the package's lines ran, of those `containing` this text."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # A tracer also stops on the way out of a `with` block, where Python itself takes no interrupt.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if event == "line" and "with " not in text and containing in text:
            lines += 1
            if lines == at_line:
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize("frozen_weights", [False, True])
def test_the_next_call_works_wherever_the_last_was_interrupted(frozen_weights):
    stock, paged = model_pair(block_size=2, num_blocks=16, preemption="swap", frozen_weights=frozen_weights)
    expected = [stock_rows(stock, prompt, **SETTINGS)[0] for prompt in PROMPTS]

    def call():
        paged.generate(**left_padded(PROMPTS), **SETTINGS)

    call()
    num_lines = run_interrupted(call, at_line=None)
    for line in random.Random(0).sample(range(1, num_lines), 40):
        run_interrupted(call, line)
        assert paged.engine.stats().blocks_used == 0, line
        assert token_ids(paged.engine.generate([Request(prompt, **SETTINGS) for prompt in PROMPTS])) == expected, line


@pytest.mark.parametrize("is_probed", [False, True])
def test_an_interrupt_leaves_no_stand_in_on_the_model(is_probed):
    stock, paged = model_pair()
    if is_probed:
        paged.engine.snapshot()
    assert run_interrupted(lambda: paged.generate(**left_padded(PROMPTS), **SETTINGS), 1, "current_step.reset") == 1
    assert_matches_stock(stock, paged, PROMPTS, **SETTINGS)
