"""No flag and no field of a row is ignored or overridden in silence."""

import io
import sys

import pytest

from tests.cli.tiny_checkpoint import save_tiny_checkpoint, tiny_tokenizer

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    "{% for each in messages %}[{{ each.role }}]{{ each.content or each.tool_calls[0].function.name }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def warnings_of(err):
    return [line.partition("warning: ")[2] for line in err.splitlines() if "hf-paged: warning: " in line]


@pytest.mark.parametrize("own", [{"do_sample": True}, {"top_k": 30}, {"top_p": 0.99}, {"min_p": 0.001}])
@pytest.mark.parametrize("off", [("--temperature", "0"), ("--no-do-sample",)])
def test_a_row_that_asks_for_sampling_gets_it(generate, own, off):
    rows = [{"prompt": "Hello", "seed": 1} | own, {"prompt": "Hello"}]
    (sampled, greedy), err = generate(*off, rows=rows)
    assert [sampled, greedy] == generate(rows=rows)[0]
    assert sampled["generated_text"] != greedy["generated_text"]
    assert warnings_of(err) == []


@pytest.mark.parametrize(
    ("flags", "own", "warning"),
    [
        (("--temperature", "0", "--top-p", "0.9"), {}, "--top-p has no effect, since sampling is off"),
        (("--temperature", "0", "--do-sample"), {}, "--do-sample has no effect"),
        (("--seed", "1"), {}, "--seed has no effect"),
        (("--length-penalty", "2"), {}, "--length-penalty has no effect, since it only ranks beams"),
        ((), {"temperature": 0, "do_sample": True}, 'line 2: "do_sample" has no effect'),
        ((), {"temperature": 0, "top_k": 5}, 'line 2: "top_k" has no effect'),
        ((), {"seed": 0}, 'line 2: "seed" has no effect'),
        ((), {"length_penalty": 2}, 'line 2: "length_penalty" has no effect'),
        ((), {"no_repeat_ngram_size": 2}, 'line 2: "no_repeat_ngram_size" is copied to the output and has no effect'),
        ((), {"min_new_tokens": 2}, "--help` lists the settings"),
        ((), {"response_format": "a haiku"}, '"response_format" is copied'),
        ((), {"Max new tokens": 2}, 'the setting is "max_new_tokens"'),
        ((), {"system": "Be brief"}, '"system" is copied'),
        ((), {"max_new_tokens": 1, "max_completion_tokens": 2}, 'the setting is "max_new_tokens"'),
        ((), {"tools": TOOLS}, "no chat template writes them"),
        (("--raw",), {"tools": TOOLS}, "no chat template writes them"),
        ((), {"tools": "a hammer"}, "not a list of JSON objects"),
    ],
)
def test_what_has_no_effect_gets_one_warning(generate, flags, own, warning):
    (found,) = warnings_of(generate(*flags, rows=[{"prompt": "a"}, {"prompt": "a"} | own, {"prompt": "a"} | own])[1])
    assert warning in found


def test_a_flag_that_one_row_uses_gets_no_warning(generate):
    rows = [{"prompt": "a", "tools": None, "system": None}, {"prompt": "a", "num_beams": 2, "top_k": 9}]
    assert warnings_of(generate("--seed", "1", "--length-penalty", "2", rows=rows)[1]) == []


def test_tools_are_rendered(generate, tmp_path):
    model = save_tiny_checkpoint(tmp_path / "model", chat_template=TOOL_TEMPLATE)
    asked = [{"role": "user", "content": "1+1?"}]
    called = [*asked, {"role": "assistant", "content": None, "tool_calls": TOOLS}, {"role": "tool", "content": "2"}]
    rows = [{"messages": asked}, {"prompt": "1+1?"}, {"messages": called}]
    answers, err = generate(rows=[row | {"tools": TOOLS} for row in rows], model=model)
    render = tiny_tokenizer(TOOL_TEMPLATE).apply_chat_template
    expected = [render(chat, tools=TOOLS, add_generation_prompt=True)["input_ids"] for chat in (asked, asked, called)]
    assert [answer["prompt_tokens"] for answer in answers] == list(map(len, expected))
    assert len(expected[0]) == len("(add)[user]1+1?[assistant]")
    assert warnings_of(err) == []


@pytest.mark.parametrize("role", ["User", " user ", "user.", "human"])
def test_a_role_that_the_template_may_drop_is_pointed_out(generate, tmp_path, role):
    model = save_tiny_checkpoint(tmp_path / "model", chat_template=TOOL_TEMPLATE)
    (found,) = warnings_of(generate(rows=[{"messages": [{"role": role, "content": "a"}]}], model=model)[1])
    assert found.endswith('it is usually "user"')


@pytest.mark.parametrize("text", ["id,prompt\n1,Hello\n2,Why?\n", '["Hello", "Why?"]\n'])
def test_a_table_or_an_array_on_standard_input_is_read_as_lines_only_on_request(generate, monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert [answer["prompt"] for answer in generate()[0]] == ["Hello", "Why?"]
    sys.stdin.seek(0)
    assert [answer["prompt"] for answer in generate("--plain-text")[0]] == text.splitlines()
