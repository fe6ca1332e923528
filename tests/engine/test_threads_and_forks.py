"""Real signals and real forks, while other threads generate."""

import os
import random
import signal
import threading
import traceback
from contextlib import contextmanager, suppress

import pytest

from hf_paged import Request
from tests.tiny import left_padded, model_pair, random_prompts, stock_rows, token_ids

PROMPTS = random_prompts(9, 14, 6)
SETTINGS = {"max_new_tokens": 3, "min_new_tokens": 3}
PATIENCE = 60


@contextmanager
def generating(paged, expected):
    """Three threads call the engine until the block ends. Gives a function that waits until each has been answered."""
    is_over, wrong = threading.Event(), []
    answered = [threading.Event() for _ in PROMPTS]

    def work(index):
        request = Request(PROMPTS[index], **SETTINGS)
        ask = [
            lambda: token_ids(paged.engine.generate([request]))[0],
            lambda: [token.token_id for token in paged.engine.stream(request)],
            lambda: token_ids(
                [result for _, result in paged.engine.as_completed([request]) if hasattr(result, "outputs")]
            ),
        ][index]
        while not is_over.is_set():
            try:
                if (answer := ask()) not in (expected[index], [expected[index]], []):
                    wrong.append(answer)
            except RuntimeError as error:
                if "interrupted" not in str(error):
                    wrong.append(error)
            answered[index].set()

    def all_get_answers():
        for event in answered:
            event.clear()
        return all(event.wait(PATIENCE) for event in answered)

    threads = [threading.Thread(target=work, args=(index,), daemon=True) for index in range(len(PROMPTS))]
    for thread in threads:
        thread.start()
    try:
        yield all_get_answers
    finally:
        is_over.set()
    for thread in threads:
        thread.join(PATIENCE)
    assert (wrong, [thread.is_alive() for thread in threads]) == ([], [False] * 3)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("count", [100, pytest.param(5000, marks=pytest.mark.slow)])
def test_ctrl_c_in_the_main_thread_holds_up_no_other(count):
    stock, paged = model_pair()
    expected, rng = [stock_rows(stock, prompt, **SETTINGS)[0] for prompt in PROMPTS], random.Random(0)
    inputs = left_padded(PROMPTS) | {"max_new_tokens": 8}
    paged.generate(**inputs)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with generating(paged, expected) as all_get_answers:
            for number in range(count):
                with suppress(KeyboardInterrupt):
                    # It repeats, since Python drops an interrupt that lands in a finalizer.
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 0.03), 5)
                    while True:
                        paged.generate(**inputs)
                signal.setitimer(signal.ITIMER_REAL, 0)
                assert all_get_answers(), f"the threads hang after interrupt {number}"
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert token_ids(paged.engine.generate([Request(prompt, **SETTINGS) for prompt in PROMPTS])) == expected
    assert paged.engine.stats().blocks_used == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_answers_and_its_inherited_streams_raise():
    stock, paged = model_pair()
    expected = [stock_rows(stock, prompt, **SETTINGS)[0] for prompt in PROMPTS]

    def in_child(stream):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        with pytest.raises(RuntimeError, match="fork"):
            list(stream)
        return token_ids(paged.engine.generate([Request(prompt, **SETTINGS) for prompt in PROMPTS])) == expected

    with generating(paged, expected) as all_get_answers:
        for _ in range(8):
            assert all_get_answers()
            stream = paged.engine.stream(Request(PROMPTS[0], max_new_tokens=100_000, eos_token_id=None))
            next(stream)
            if not (child := os.fork()):
                try:
                    os._exit(0 if in_child(stream) else 1)
                finally:
                    traceback.print_exc()
                    os._exit(2)
            stream.close()
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
