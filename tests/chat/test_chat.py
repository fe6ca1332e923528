"""Prompts, grammars and replies, with no model: a script stands for what it writes."""

import json
import random
from functools import cache
from importlib.resources import files

import pytest
from llguidance import LLMatcher, LLTokenizer

from hf_paged.chat import Chat, ChatError, ChatTemplate
from hf_paged.chat.call_format import HERMES, CallFormat
from tests.chat.templates import PLACE, TOOLS, tool_tokenizer

QUESTION = [{"role": "user", "content": "Hello"}]
ARGUMENTS = '{"city": "Zürich \\"}\\\\", "days": 2}'
CALLS = [("weather", json.loads(ARGUMENTS)), ("clock", {})]
WEATHER, CLOCK = f'{{"name": "weather", "arguments": {ARGUMENTS}}}', '{"name": "clock", "arguments": {}}'
SCRIPTS = {
    "hermes": f"<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{CLOCK}\n</tool_call>",
    "llama": f"{WEATHER}; {CLOCK}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{WEATHER}, {CLOCK}]",
    "named": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}",
}
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
ANSWER = {"type": "json_schema", "json_schema": {"schema": PLACE}}


@cache
def template_of(family, has_markers=True):
    return ChatTemplate(tool_tokenizer(family, has_markers))


def chat_of(family, has_markers=True, **body):
    return Chat.of(template_of(family, has_markers), {"messages": QUESTION, "tools": TOOLS} | body)


def token_ids(chat, script):
    return chat._template.tokenizer.encode(f"{script}</s>", add_special_tokens=False)


def reply_to(chat, script, **settings):
    return chat.read(token_ids(chat, script), "eos_token", **settings)


def calls_of(reply):
    functions = [call["function"] for call in reply.message.get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def allows(chat, script):
    tokenizer = chat._template.tokenizer
    matcher = LLMatcher(LLTokenizer(tokenizer.backend_tokenizer.to_str(), None, 2), chat.grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    ids = token_ids(chat, script)[:-1]
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("family", SCRIPTS)
@pytest.mark.parametrize("body", [{}, {"tool_choice": "required"}, {"tools": STRICT}, {"response_format": ANSWER}])
def test_several_calls_in_the_templates_own_way(family, has_markers, body):
    chat, script = chat_of(family, has_markers, **body), SCRIPTS[family]
    stock = chat._template.tokenizer.apply_chat_template
    assert chat.prompt == stock(QUESTION, tools=body.get("tools", TOOLS), add_generation_prompt=True, tokenize=False)
    reply = reply_to(chat, script)
    assert (calls_of(reply), reply.message["content"], reply.finish_reason) == (CALLS, None, "tool_calls")
    assert len({call["id"] for call in reply.message["tool_calls"]}) == 2
    assert bool(chat.grammar) == bool(body)
    if body:
        assert allows(chat, script)
        assert not allows(chat, script.replace("2", '"2"'))
        assert not allows(chat, script.replace("clock", "radio"))
        assert allows(chat, "Sunny <think>or</think> not") == ("tools" in body)
        assert allows(chat, ARGUMENTS) or "response_format" not in body


@pytest.mark.parametrize("family", SCRIPTS)
def test_an_answer_in_a_format_stays_content(family):
    reply = reply_to(chat_of(family, response_format=ANSWER), ARGUMENTS)
    assert (reply.message, reply.finish_reason) == ({"role": "assistant", "content": ARGUMENTS}, "stop")
    chat = chat_of(family, response_format={"type": "regex", "value": "a+"})
    assert (allows(chat, "aa"), allows(chat, SCRIPTS[family]), allows(chat, "b")) == (True, True, False)


@pytest.mark.parametrize("family", SCRIPTS)
def test_one_call_at_most(family):
    assert calls_of(reply_to(chat_of(family, parallel_tool_calls=False), SCRIPTS[family])) == CALLS[:1]
    assert not allows(chat_of(family, parallel_tool_calls=False, tool_choice="required"), SCRIPTS[family])


@pytest.mark.parametrize(
    ("script", "content", "calls"),
    [
        (f"Let me see.\n\n<tool_call>{CLOCK}</tool_call>\n", "Let me see.", CALLS[1:]),
        (f"<tool_call>{CLOCK}</tool_call>\n[Done]", "[Done]", CALLS[1:]),
        (f"<tool_call>{CLOCK}", None, CALLS[1:]),
        (f"<|python_tag|>{CLOCK}", None, CALLS[1:]),
        ('{\n "arguments": "{}",\n "name": "clock"\n}', None, CALLS[1:]),
        ('[TOOL_CALLS][{"name": "clock", "arguments": {}, "id": "a"}]', None, CALLS[1:]),
        ('{"type": "function", "function": {"name": "clock"}}', None, CALLS[1:]),
        (f"<tool_call>{CLOCK}</tool_call><tool_call>oops", "<tool_call>oops", CALLS[1:]),
    ],
)
def test_loosely_written_calls(script, content, calls):
    reply = reply_to(chat_of("hermes", has_markers=False), script)
    assert (reply.message["content"], calls_of(reply)) == (content, calls)


@pytest.mark.parametrize(
    "script",
    [
        " It is 7 < 8 <tool \n",
        '[{"name": "Ada"}, {"name": "clock", "age": 3}]',
        '<tool_call>{"name": "radio", "arguments": {}}</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": {"city": }}\n</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"city": "Par',
        '{"name": ' + "[" * 2000 + "]" * 2000 + "}",
        " " * 600 + "[TOOL_CALLS]clock" + "k" * 600,
        "",
    ],
    ids=range(9),
)
def test_what_is_no_call_stays_content(script):
    reply = reply_to(chat_of("hermes", has_markers=False), script)
    assert (reply.message, reply.finish_reason) == ({"role": "assistant", "content": script}, "stop")


def test_the_message_does_not_depend_on_where_tokens_end():
    rng, chat = random.Random(0), chat_of("hermes", has_markers=False)
    parts = [*SCRIPTS.values(), CLOCK, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", *'{}[]"\\ \n<a,']

    def message(pieces):
        reader = chat.reader(seed=0)
        for piece in pieces:
            reader.push(5, piece, None)
        reader.push(2, "", "eos_token")
        return reader.message()

    for _ in range(300):
        text = "".join(rng.choices(parts, k=rng.randrange(1, 6)))
        assert message([text]) == message(text), text


def test_transformers_parser_reads_what_is_not_json():
    script = (
        "<think>Hm</think>Yes. <function=weather><parameter=city>7</parameter><parameter=days>2</parameter></function>"
    )
    reply = reply_to(chat_of("xml"), f"{script}<function=clock></function>")
    assert calls_of(reply) == [("weather", {"city": "7", "days": 2}), ("clock", {})]
    assert (reply.message["content"], reply.message["reasoning_content"]) == ("Yes.", "Hm")
    unknown = "A <function=radio></function>"
    assert reply_to(chat_of("xml"), unknown).message["content"] == unknown
    assert allows(chat_of("xml", tool_choice="required"), CLOCK)  # No grammar is known for its own way.


def test_a_template_without_tools_is_told_of_them():
    chat = chat_of(None, response_format=ANSWER)
    assert "Hello\n\nFunctions: [" in chat.prompt
    assert [allows(chat, text) for text in (WEATHER, '{"name": "no_tool"}', f"{WEATHER}\n{CLOCK}")] == [1, 1, 0]
    assert reply_to(chat, '{"name": "no_tool"}').has_declined
    assert "Functions" not in chat.without_tools().prompt
    assert allows(chat.without_tools(), ARGUMENTS)
    several = chat_of(None, parallel_tool_calls=True)
    assert allows(several, f"{WEATHER}\n{CLOCK}")
    assert calls_of(reply_to(several, f"{WEATHER}\n{CLOCK}")) == CALLS


@pytest.mark.parametrize("ending", ['{"days": 1}', '{"days": 1}}'])
def test_a_call_cut_off_by_its_length_has_no_stray_brace(ending):
    chat = chat_of(None)
    reply = chat.read(token_ids(chat, '{"name": "weather", "arguments": ' + ending)[:-1], "length")
    assert (calls_of(reply), reply.finish_reason) == ([("weather", {"days": 1})], "length")


def test_a_stop_string_is_cut_off():
    assert reply_to(chat_of("hermes"), "Hello world", stop=["o w"])[:2] == (
        {"role": "assistant", "content": "Hell"},
        "stop",
    )


@pytest.mark.parametrize("family", [*SCRIPTS, None])
def test_another_models_calls_can_be_sent_back(family):
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps(each)}} for name, each in CALLS]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"<{call['id']}>"} for call in calls]
    prompt = chat_of(family, messages=[*QUESTION, {"role": "assistant", "tool_calls": calls}, *results]).prompt
    places = [prompt.index(text) for text in (ARGUMENTS, "<call_weather>", "<call_clock>")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    "guard",
    [
        "{% if (message.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}"
        "{% else %}",
        "{% if message.role != 'tool' %}",
    ],
    ids=["refuses", "skips"],
)
@pytest.mark.parametrize("after", [[], [{"role": "user", "content": "So?"}]])
def test_results_reach_a_model_whose_template_has_no_role_for_them(guard, after):
    tokenizer = tool_tokenizer(None)
    tokenizer.chat_template = "{% for message in messages %}" + guard + "[{{ message.role }}]{{ message.content }}"
    tokenizer.chat_template += "{% endif %}{% endfor %}"
    asked = {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}] * 2}
    messages = [*QUESTION, asked, {"role": "tool", "content": "7"}, {"role": "tool", "content": "8"}, *after]
    chat = Chat.of(ChatTemplate(tokenizer), {"messages": messages, "tools": TOOLS})
    turns = f"[user]Hello[assistant]{CLOCK}\n{CLOCK}[user]The function returned: 7\n\nThe function returned: 8"
    turns += "\n\nSo?" * len(after)
    assert chat.without_tools().prompt == turns
    assert chat.prompt.startswith(f"{turns}\n\nFunctions: ")


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_whole():
    chat = chat_of("hermes", tools=STRICT)
    assert reply_to(chat, SCRIPTS["hermes"], stop=["days"]).finish_reason == "stop"
    assert reply_to(chat, SCRIPTS["hermes"], stop=["</tool_call>"]).finish_reason == "tool_calls"


def test_no_reasoning_effort_turns_thinking_off():
    tokenizer = tool_tokenizer(None)
    tokenizer.chat_template = "{% if enable_thinking is false %}<think></think>{% endif %}"
    bodies = [{"messages": QUESTION, "reasoning_effort": effort} for effort in ("none", "medium")]
    assert [Chat.of(ChatTemplate(tokenizer), body).prompt for body in bodies] == ["<think></think>", ""]


def test_the_older_functions():
    functions = [tool["function"] for tool in TOOLS]
    history = [
        {"role": "assistant", "function_call": {"name": "clock", "arguments": "{}"}},
        {"role": "function", "name": "clock", "content": "7"},
    ]
    chat = chat_of("mistral", tools=None, functions=functions, messages=QUESTION + history)
    assert f"[TOOL_CALLS] [{CLOCK}]</s>[tool]7" in chat.prompt
    reply = reply_to(chat, SCRIPTS["mistral"])
    assert reply.message["function_call"] == {"name": "weather", "arguments": ARGUMENTS}
    assert reply.finish_reason == "function_call"


@pytest.mark.parametrize(
    ("body", "mention"),
    [
        ({"messages": "Hello"}, "`messages`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "`messages.0.content.0`"),
        ({"tools": [{"type": "custom"}]}, "`tools.0.type`"),
        ({"tools": [{"function": {"name": 1}}]}, "`tools.0.function.name`"),
        ({"functions": [{"name": "a"}]}, "`functions`"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "x"}}}, "allowed_tools.mode`"),
        ({"response_format": {"type": "yaml"}}, "`response_format.type`"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "`chat_template_kwargs`"),
        ({"response_format": {"type": "json_schema", "json_schema": PLACE}}, "wrapped"),
        ({"reasoning_effort": "high"}, "`reasoning_effort`"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "`continue_final_message`"),
    ],
)
def test_a_bad_field_is_named(body, mention):
    with pytest.raises(ChatError, match=mention):
        chat_of("hermes", **body)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5", HERMES),
        ("qwen3", HERMES),
        ("llama3_1", CallFormat(key="parameters")),
        ("llama3_2", CallFormat(key="parameters")),
        ("mistral_medium_3_5", CallFormat("[TOOL_CALLS]", key=None)),
        ("qwen3_coder", None),
        ("smollm2", None),
    ],
)
def test_real_templates(name, expected):
    tokenizer = tool_tokenizer(None)
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    template = ChatTemplate(tokenizer)
    assert template.call_format == expected
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps(each)}} for name, each in CALLS]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"<{call['id']}>"} for call in calls]
    messages = [*QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    assert "<call_clock>" in Chat.of(template, {"messages": messages, "tools": TOOLS}).prompt
