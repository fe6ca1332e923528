"""A row of one of OpenAI's batch files: a request to /v1/chat/completions or /v1/completions."""

from hashlib import sha256
from typing import Any

from hf_paged.rows.row import JobError, Row, as_json
from hf_paged.rows.settings import SETTINGS, given_settings, row_settings
from hf_paged.rows.task import Instructions, Task, refuse_half_characters, row_grammar, structured, with_system

_CHAT, _COMPLETION = "/v1/chat/completions", "/v1/completions"
# Of two names for one setting, the later wins.
_SETTING_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "n": "num_return_sequences",
    "stop": "stop_strings",
}
PENALTIES = ("frequency_penalty", "presence_penalty")
_READ = {*SETTINGS, *_SETTING_NAMES, *PENALTIES, "logit_bias", "response_format"}
_CHANGE_NO_ANSWER = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_MAX_TOP_LOGPROBS = 20


def is_batch_row(row: Row) -> bool:
    fields = row.fields
    has_own_prompt = fields.get("prompt") is not None or fields.get("messages") is not None
    return "body" in fields and ("custom_id" in fields or "method" in fields) and not has_own_prompt


def batch_task(row: Row, position: int | str, instructions: Instructions) -> Task:
    from hf_paged.chat import FIELDS

    body = _body(row)
    prompt, messages = None, None
    if row.fields.get("url") == _COMPLETION:
        prompt, read = _prompt(row, body, instructions), {"prompt"}
    else:
        messages, read = _messages(row, body, instructions), {*FIELDS, "logprobs"}
        if body.get("logprobs"):
            read.add("top_logprobs")
        _check_number(row, body, "top_logprobs", int, 0, _MAX_TOP_LOGPROBS)
    _check_penalties(row, body)
    refuse_half_characters(row, body)
    own = _own_settings(row, body)
    settings = row_settings(own, position, instructions.settings)
    if settings.get("num_return_sequences", 1) > 1 and settings.get("num_beams", 1) == 1:
        settings.setdefault("do_sample", True)
    if settings.get("do_sample"):
        settings.setdefault("top_k", 0)  # OpenAI's API has no top-k, and transformers would apply one of 50.
    grammar = row_grammar(row, body["response_format"]) if "response_format" in body else instructions.grammar
    # The id stands for the request, which the answer does not repeat, so `--resume` can tell if that has changed.
    digest = sha256(as_json(row.fields, sort_keys=True).encode(errors="backslashreplace")).hexdigest()[:24]
    kept = {"id": f"batch_req_{digest}", "custom_id": row.fields["custom_id"]}
    unread = [name for name, value in body.items() if value and name not in read | _READ | _CHANGE_NO_ANSWER]
    return Task(row.place, kept, prompt, messages, settings, grammar, own, unread, body=body)


def _body(row: Row) -> dict[str, Any]:
    if row.fields.get("custom_id") in (None, ""):
        raise row.error('a request in a batch file needs a "custom_id", by which its answer is known')
    if row.fields.get("url") not in (None, _CHAT, _COMPLETION):
        raise row.error(f'"url" must be {_CHAT} or {_COMPLETION}, not {as_json(row.fields["url"])[:40]}')
    if not isinstance(body := structured(row, "body"), dict):
        raise row.error('"body" must be a JSON object, such as {"messages": [{"role": "user", "content": "Hello"}]}')
    return {name: value for name, value in body.items() if value is not None}


def _messages(row: Row, body: dict[str, Any], instructions: Instructions) -> list[dict[str, Any]]:
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        raise row.error('the body\'s "messages" must be a list such as [{"role": "user", "content": "Hello"}]')
    return with_system(messages, instructions.system)


def _prompt(row: Row, body: dict[str, Any], instructions: Instructions) -> str | list[int]:
    if instructions.system:
        raise row.error(f"{_COMPLETION} has no system message; leave out {instructions.spell('system')}")
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        (prompt,) = prompt
    if prompt and (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(each) is int for each in prompt))):
        return prompt
    raise row.error('the body\'s "prompt" must be one text or one list of token ids; give each prompt its own row')


def _own_settings(row: Row, body: dict[str, Any]) -> dict[str, Any]:
    spellings = {ours: theirs for theirs, ours in _SETTING_NAMES.items() if theirs in body}
    values = body | {ours: body[theirs] for ours, theirs in spellings.items()}
    try:
        return given_settings(values, lambda name: as_json(spellings.get(name, name)))
    except JobError as error:
        raise row.error(error) from None


def _check_penalties(row: Row, body: dict[str, Any]) -> None:
    for name in PENALTIES:
        _check_number(row, body, name, int | float, -2, 2)
    biases = body.get("logit_bias") or {}
    if not (isinstance(biases, dict) and all(token_id.isdecimal() and len(token_id) < 10 for token_id in biases)):
        raise row.error('"logit_bias" must map token ids to numbers, as in {"50256": -100}')
    for token_id in biases:
        _check_number(row, biases, token_id, int | float, -100, 100, f'the "logit_bias" of token {token_id}')


def _check_number(
    row: Row, values: dict[str, Any], name: str, kind: Any, least: int, most: int, shown: str | None = None
) -> None:
    value = values.get(name, 0)
    if not (isinstance(value, kind) and least <= value <= most):
        what = "an integer" if kind is int else "a number"
        raise row.error(f"{shown or as_json(name)} must be {what} from {least} to {most}, not {as_json(value)[:40]}")
