"""A rank that raises, dies or strays. The ranks that remain must get an error that says so, and never hang."""

import os
import signal
import time

import pytest
from torch import distributed

from hf_paged import Request
from hf_paged.distributed.heartbeat import RankFailure
from tests.distributed.ranks import DEADLINE_SECONDS, on_ranks, saved, sharded
from tests.tiny import assert_matches_stock, left_padded, random_prompts, stock_model

PROMPTS = random_prompts(5, 11)
SETTINGS = {"max_new_tokens": 10, "min_new_tokens": 10}


def break_down():
    raise ZeroDivisionError("a planted fault")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def interrupt():
    signal.raise_signal(signal.SIGINT)


def fail_at_third_step(folder, culprit, fault):
    model, steps, errors = sharded(folder), iter(range(1, 100)), []
    is_culprit = distributed.get_rank() == culprit
    model.model.layers[1].register_forward_pre_hook(lambda *_: fault() if is_culprit and next(steps) == 3 else None)
    for _ in range(2):
        with pytest.raises((Exception, KeyboardInterrupt)) as caught:
            model.generate(**left_padded(PROMPTS, model.device), **SETTINGS)
        errors.append(f"{caught.typename}: {caught.value}")
    assert isinstance(model._paged_client.fatal_error, RankFailure)
    if fault is break_down or fault is interrupt:
        distributed.barrier()  # The culprit stays alive until the others have their errors.
    return errors


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize(
    ("fault", "own", "cause"),
    [
        (break_down, "ZeroDivisionError: a planted fault", "raised ZeroDivisionError: a planted fault"),
        (interrupt, "KeyboardInterrupt: ", "raised KeyboardInterrupt"),
        (die, None, "died, or its machine stopped answering"),
    ],
    ids=["raises", "interrupted", "dies"],
)
def test_the_others_learn_which_rank_failed_and_why(tmp_path, culprit, fault, own, cause):
    saved(tmp_path)
    results = on_ranks(3, fail_at_third_step, tmp_path, culprit, fault, dying=[] if own else [culprit])
    told = f"RankFailure: rank {culprit} {cause}"
    assert results.pop(culprit) == (own and [own, told])
    assert results == [[told, told]] * 2


@pytest.mark.slow
def test_silence_from_another_machine_counts_as_death(tmp_path):
    saved(tmp_path)
    results = on_ranks(2, fail_at_third_step, tmp_path, 1, freeze, dying=[1], environment={"LOCAL_WORLD_SIZE": "1"})
    assert results[0] == ["RankFailure: rank 1 died, or its machine stopped answering"] * 2


def fatal_error_while_idle(folder):
    loop = sharded(folder)._paged_client
    assert loop.fatal_error is None
    distributed.barrier()
    if distributed.get_rank():
        die()
    assert loop.tp_group.heartbeat.has_ended.wait(DEADLINE_SECONDS)
    return str(loop.fatal_error)


def test_a_death_shows_while_the_engine_is_idle(tmp_path):
    saved(tmp_path)
    assert on_ranks(2, fatal_error_while_idle, tmp_path, dying=[1])[0].startswith("rank 1 died")


def load_error(folder):
    with pytest.raises((OSError, RankFailure)) as caught:
        sharded(folder / "absent" if distributed.get_rank() else folder)
    return str(caught.value)


def test_a_rank_that_cannot_load_tells_the_others(tmp_path):
    saved(tmp_path)
    told, own = on_ranks(2, load_error, tmp_path)
    assert told == f"rank 1 raised OSError: {own}"


def check_strays(folder):
    rank, model = distributed.get_rank(), sharded(folder)
    with pytest.raises((ValueError, RankFailure), match="different prompts or settings"):
        model.generate(**left_padded(random_prompts(5, seed=rank)), **SETTINGS)
    model = sharded(folder)
    distributed.barrier()
    if rank == 0:
        with pytest.raises(RankFailure, match=r"rank 1 has ended .* every rank must make the same calls"):
            model.generate(**left_padded(PROMPTS), **SETTINGS)


def test_ranks_that_make_different_calls_are_told(tmp_path):
    saved(tmp_path)
    on_ranks(2, check_strays, tmp_path)


def check_a_requests_own_error(folder):
    model = sharded(folder)
    requests = [Request(PROMPTS[0], **SETTINGS), Request(PROMPTS[1], logits_processor=lambda *_: break_down())]
    with pytest.raises(ZeroDivisionError, match="a planted fault") as caught:
        model.engine.generate(requests)
    assert [result is None for result in caught.value.results] == [False, True]
    assert_matches_stock(stock_model(), model, PROMPTS, **SETTINGS)


def test_a_requests_own_error_reaches_every_rank_and_harms_none(tmp_path):
    saved(tmp_path)
    on_ranks(2, check_a_requests_own_error, tmp_path)


def cpu_seconds_in_a_call(folder):
    model = sharded(folder)
    assert_matches_stock(stock_model(), model, PROMPTS, max_new_tokens=1)
    if distributed.get_rank() == 0:
        time.sleep(3)
    before = time.process_time()
    model.generate(**left_padded(PROMPTS), max_new_tokens=1)
    return time.process_time() - before


def test_a_waiting_rank_sleeps(tmp_path):
    saved(tmp_path)
    assert on_ranks(2, cpu_seconds_in_a_call, tmp_path)[1] < 0.5
