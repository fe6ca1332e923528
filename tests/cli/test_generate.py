import io
import json
import sys

import pytest

from hf_paged.cli.commands import generate as command
from hf_paged.engine.core import EngineCore
from hf_paged.rows import question
from tests.cli.tiny_checkpoint import tiny_tokenizer
from tests.tiny import EOS, stock_model, stock_rows

TOKENIZER = tiny_tokenizer()


def stock_answers(text, shape="llama-gqa", **settings):
    """`text` is the whole prompt, special tokens included."""
    prompt = TOKENIZER(text, add_special_tokens=False).input_ids
    return [
        {
            "generated_text": TOKENIZER.decode(row, skip_special_tokens=True),
            "finish_reason": "eos_token" if row[-1] == EOS else "length",
            "generated_tokens": len(row),
            "prompt_tokens": len(prompt),
        }
        for row in stock_rows(stock_model(shape), prompt, **{"max_new_tokens": 8} | settings)
    ]


def texts(answers):
    return [answer["generated_text"] for answer in answers]


def test_rows_keep_their_order_and_fields_and_get_stocks_answers(generate):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}]
    rows = [
        {"id": 7, "prompt": "Hello", "notes": {"odd": "é\u2028\ud83d"}, "max_new_tokens": 20.0},
        {"messages": chat, "prompt": None, "max_new_tokens": 2},
        {"messages": [*chat[1:], {"role": "assistant", "content": "Since"}], "repetition_penalty": 3},
    ]
    answers, err = generate(rows=rows)
    assert answers == [
        rows[0] | stock_answers("<s>[user]Hello</s>[assistant]", max_new_tokens=20)[0],
        rows[1] | stock_answers("<s>[system]Be brief</s>[user]Why?</s>[assistant]", max_new_tokens=2)[0],
        rows[2] | stock_answers("<s>[user]Why?</s>[assistant]Since", repetition_penalty=3.0)[0],
    ]
    assert "3/3" in err
    assert f"{sum(answer['generated_tokens'] for answer in answers)} new tokens" in err.splitlines()[-1]


def test_raw_prompts_from_arguments_and_standard_input(generate, base_model, monkeypatch):
    assert generate("Hello", "--raw")[0] == [{"prompt": "Hello"} | stock_answers("<s>Hello")[0]]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Hello\r\n".encode("utf-16"))))
    assert generate(model=base_model)[0] == [{"prompt": "Hello"} | stock_answers("<s>Hello", "opt")[0]]


def test_beams_match_stock(generate):
    (answer,), _ = generate(
        "Hello", "--raw", "--num-beams", "3", "--num-return-sequences", "2", "--length-penalty", "2"
    )
    beams = answer["generated_sequences"]
    assert texts(beams) == texts(stock_answers("<s>Hello", num_beams=3, num_return_sequences=2, length_penalty=2.0))
    assert beams[0].items() <= answer.items()
    assert beams[0]["beam_score"] > beams[1]["beam_score"]


def test_a_stop_string_ends_the_answer(generate):
    whole = stock_answers("<s>Hello")[0]["generated_text"]
    (answer,), _ = generate("Hello", "--raw", "--stop-strings", whole[2:4], "--stop-strings", "never")
    assert (answer["generated_text"], answer["finish_reason"]) == (
        whole[: whole.index(whole[2:4]) + 2],
        "stop_sequence",
    )


def test_rows_override_the_sampling_flags(generate):
    greedy = stock_answers("<s>Hello")[0]["generated_text"]
    off = [{"temperature": 0}, {"do_sample": False}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
    rows = [{"prompt": "Hello"} | own for own in [{}, {}, {"seed": 5}, {"seed": 5}, *off]]
    first, again, other = (texts(generate("--raw", "--temperature", "2", "--seed", s, rows=rows)[0]) for s in "112")
    assert first == again
    assert len({greedy, *first[:3], *other[:2]}) == 6
    assert first[2] == first[3] == other[2]
    assert first[4:] == [greedy] * len(off)


def test_a_misspelt_setting_is_pointed_out(generate):
    _, err = generate(rows=[{"prompt": "a", "id": 1, "topic": "b"}, {"prompt": "a", "max_tokens": 1}])
    assert err.count("warning") == 1
    assert 'line 2: "max_tokens"' in err


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "a", "temperature": "hot"}, '"temperature" must be a number'),
        ({"prompt": "a", "max_new_tokens": True}, "must be an integer"),
        ({"prompt": "a", "top_p": 0.5, "do_sample": False}, "needs sampling"),
        ({"prompt": "a", "num_return_sequences": 2}, "num_return_sequences"),
        ({"prompt": "a", "generated_text": "mine"}, "rename that field"),
        ({"prompt": "a" * 200}, "but the cache has 8"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "unknown role"),
    ],
)
def test_a_bad_row_is_named_before_the_output_is_touched(refusal, tmp_path, row, reason):
    (tmp_path / "out").write_text("precious")
    err = refusal("--output", "out", "--overwrite", "--cache-memory", "32KiB", rows=[{"prompt": "a"}, row])
    assert "in.jsonl, line 2: " in err
    assert reason in err
    assert (tmp_path / "out").read_text() == "precious"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["a", "--top-p", "2"], "--top-p must be a number from 0 to 1"),
        (["a", "--temperature", "nan"], "--temperature must be"),
        (["a", "--cache-memory", "lots"], "--cache-memory must be"),
        (["a", "--resume"], "--resume needs"),
        (["a", "--prompts", "b"], "not both"),
        (["a", ""], "prompt 2: the prompt is empty"),
        (["a", "--output", "."], "is a folder"),
        (["a", "--output", "missing/out"], "no folder missing"),
        (["a", "--model", "."], "cannot load the model"),
        (["--prompts", "missing"], "cannot read missing"),
    ],
)
def test_bad_flags(refusal, flags, reason):
    assert reason in refusal(*flags)


def test_what_the_model_cannot_take(refusal, base_model):
    chat = [{"messages": [{"role": "user", "content": "a"}]}]
    assert "this model has none" in refusal(rows=chat, model=base_model)
    assert "--raw turns it off" in refusal("--raw", rows=chat)
    assert "256 positions" in refusal("a" * 255, model=base_model)
    assert "--prompts in.jsonl" in refusal("in.jsonl")


def test_the_input_is_never_the_output(refusal, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("Hello\n")
    (tmp_path / "link").hardlink_to(tmp_path / "in.txt")
    assert "same file" in refusal("--prompts", "in.txt", "--output", "link", "--overwrite")
    with open("in.txt") as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        assert "same file" in refusal("--output", "in.txt", "--overwrite")
    assert (tmp_path / "in.txt").read_text() == "Hello\n"


def test_an_output_is_replaced_only_on_request(generate, refusal, tmp_path):
    (tmp_path / "out").write_text("precious" * 100)
    assert "--overwrite" in refusal("a", "--output", "out")
    assert "cannot resume" in refusal("a", "--output", "out", "--resume")
    assert (tmp_path / "out").read_text() == "precious" * 100
    generate("a", "--output", "out", "--overwrite")
    assert json.loads((tmp_path / "out").read_text())["prompt"] == "a"


def test_an_output_that_appears_during_the_load_is_kept(refusal, tmp_path, monkeypatch):
    def load_tokenizer(name):
        (tmp_path / "out").write_text("precious")
        return TOKENIZER

    monkeypatch.setattr(command, "load_tokenizer", load_tokenizer)
    assert "another job" in refusal("a", "--output", "out")
    assert (tmp_path / "out").read_text() == "precious"


SAMPLED = ("--output", "out", "--resume", "--temperature", "2", "--seed", "3")
ROWS = [{"prompt": "Grüße", "weight": float("nan")}] * 4


@pytest.mark.parametrize("torn_bytes", [0, 15, -10, -1])
def test_resuming_gives_the_file_of_an_unbroken_run(generate, tmp_path, torn_bytes):
    out = tmp_path / "out"
    generate(*SAMPLED, rows=ROWS)
    lines = out.read_bytes().splitlines(keepends=True)
    assert len(set(lines)) == 4
    out.write_bytes(b"".join(lines[:2]) + lines[2][:torn_bytes])
    assert "2 prompts" in generate(*SAMPLED, rows=ROWS)[1]
    assert "already holds" in generate(*SAMPLED, rows=ROWS)[1]
    assert out.read_bytes() == b"".join(lines)


def test_resuming_refuses_other_prompts(generate, refusal):
    generate("a", "b", "--output", "out")
    assert "out, line 2 is not the answer to prompt 2" in refusal("a", "c", "d", "--output", "out", "--resume")
    assert "out, line 2 is not the answer to any row" in refusal("a", "--output", "out", "--resume")


def test_rows_are_on_disk_when_the_interrupt_comes(generate, tmp_path, monkeypatch):
    read_result, seen = question.read_result, []

    def interrupt_the_third(job, request):
        seen.append((tmp_path / "out").read_bytes().count(b"\n"))
        if len(seen) == 3:
            raise KeyboardInterrupt
        return read_result(job, request)

    monkeypatch.setattr(question, "read_result", interrupt_the_third)
    generate(*SAMPLED, rows=ROWS, status=130)
    assert seen == [0, 1, 2]


def test_a_row_that_fails_while_it_runs_is_named(generate, monkeypatch):
    advance = EngineCore._advance

    def fail_the_second(self, request, picks):
        if TOKENIZER.convert_tokens_to_ids("b") in request.strategy.prompts[0].token_ids:
            request.finish(RuntimeError("no luck"))
            return []
        return advance(self, request, picks)

    monkeypatch.setattr(EngineCore, "_advance", fail_the_second)
    answers, err = generate("a", "b", "c", status=2)
    assert [answer["prompt"] for answer in answers] == ["a"]
    assert "prompt 2: generation failed (RuntimeError: no luck)" in err


def test_a_following_shard_loads_and_touches_no_file(generate, tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr(command, "run_sharded", lambda _, load, lead: configs.append(load(1).engine.config) or 0)
    generate("--num-shard", "2", "--prompts", "missing", "--output", "out", "--max-sequences", "3")
    assert [(config.frozen_weights, config.max_sequences) for config in configs] == [(True, 3)]
    assert not list(tmp_path.iterdir())


def test_speculation_can_be_turned_off_and_changes_no_answer(generate, monkeypatch):
    configs, load = [], command.load_model
    monkeypatch.setattr(command, "load_model", lambda *given: configs.append(given[2]) or load(*given))
    rows = [{"prompt": "ab" * 20, "max_new_tokens": 40}]
    assert generate(rows=rows)[0] == generate("--speculation", "off", rows=rows)[0]
    assert [config.speculation for config in configs] == ["auto", "off"]
