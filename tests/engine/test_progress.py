import io
import sys
import threading
from functools import partialmethod

import pytest
import transformers

from hf_paged import Request
from hf_paged.engine import progress
from tests.tiny import model_pair, random_prompts


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def engine():
    return model_pair(speculation="off")[1].engine


@pytest.fixture
def shown(engine, monkeypatch):
    """What a call of `generate` and one of `score` write to this stream."""
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.enable_progress_bar()
    monkeypatch.setattr(progress._Bar, "__init__", partialmethod(progress._Bar.__init__, mininterval=0))

    def run(stream, delay=0):
        monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
        monkeypatch.setattr(sys, "stderr", stream)
        engine.generate([Request(x, max_new_tokens=3, min_new_tokens=3) for x in random_prompts(4, 5)])
        engine.score([([3], [4])] * 3)
        return stream.getvalue()

    yield run
    (transformers.logging.enable_progress_bar if was_enabled else transformers.logging.disable_progress_bar)()


def test_a_terminal_sees_tokens_before_any_request_ends_and_is_left_clean(shown, engine):
    threads = set(threading.enumerate())
    frames = shown(Terminal()).split("\r")
    for count, tokens in (("0/2", 9), ("0/2", 11), ("2/2", 13), ("3/3", 1)):
        assert any(count in frame and f" {tokens} tokens" in frame for frame in frames)
    assert not "".join(frames[-2:]).strip()
    assert (engine.client.redraws, set(threading.enumerate()) - threads) == ([], set())


def test_a_file_a_short_call_and_transformers_switch_show_nothing(shown):
    assert shown(io.StringIO()) == ""
    assert shown(Terminal(), delay=1000) == ""
    transformers.logging.disable_progress_bar()
    assert shown(Terminal()) == ""
