"""Small chat templates that show tools and write calls as the best-known families do, and tokenizers for them."""

from tokenizers import AddedToken

from tests.server.byte_model import byte_tokenizer

_TOOLS = "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
_ASK = "{% if add_generation_prompt %}[assistant]{% endif %}"
_JSON = '{"name": "{{ call.function.name }}", "KEY": {{ call.function.arguments | tojson }} }'.replace(" }} }", " }}}")


def _template(calls, check=""):
    return (
        f"{{{{ bos_token }}}}{_TOOLS}{{% for message in messages %}}{check}[{{{{ message.role }}}}]"
        f"{{{{ message.content }}}}{{% if message.tool_calls %}}{calls}{{% endif %}}{{{{ eos_token }}}}"
        f"{{% endfor %}}{_ASK}"
    )


def _each(call, between=""):
    return f"{{% for call in message.tool_calls %}}{call}{{{{ '' if loop.last else '{between}' }}}}{{% endfor %}}"


_SHORT_IDS = (
    "{% for id in (message.tool_calls or []) | map(attribute='id') | list + ([message.tool_call_id] "
    "if message.role == 'tool' else []) %}{% if id | length != 9 or not id.isalnum() %}"
    "{{ raise_exception('ids must be 9 letters or digits') }}{% endif %}{% endfor %}"
)
_ONE_CALL = "{% if message.tool_calls and message.tool_calls[1:] %}{{ raise_exception('one call at once') }}{% endif %}"
_ARGUMENTS = _JSON.replace("KEY", "arguments")
_XML = (
    "<function={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function>"
)
TEMPLATES = {
    "hermes": _template(_each(f"<tool_call>\n{_ARGUMENTS}\n</tool_call>", "\\n")),
    "llama": _template(_each(_JSON.replace("KEY", "parameters")), _ONE_CALL),
    "mistral": _template(f"[TOOL_CALLS] [{_each(_ARGUMENTS, ', ')}]", _SHORT_IDS),
    "named": _template(_each("[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}")),
    "xml": _template(_each(_XML)),
}
RESPONSE_TEMPLATE = {
    "start_anchor": "[assistant]",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "content": {"close": "</s>"},
        "tool_calls": {
            "open_pattern": r"<function=(?P<name>\w+)>",
            "close": "</function>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>(?P<value>.*?)</parameter>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": PLACE}},
    {"type": "function", "function": {"name": "clock"}},
]


def tool_tokenizer(family, has_markers=True):
    """As in the real ones, Qwen's tags are added tokens, and Mistral's and Llama's markers are special tokens."""
    tokenizer = byte_tokenizer()
    if has_markers:
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
        specials = [AddedToken(text, special=True) for text in ("[TOOL_CALLS]", "[ARGS]", "<|python_tag|>")]
        tokenizer.add_tokens(specials, special_tokens=True)
    if family:
        tokenizer.chat_template = TEMPLATES[family]
    if family == "xml":
        tokenizer.response_template = RESPONSE_TEMPLATE
    return tokenizer
