"""From a row to its task, with every check that needs no model."""

from typing import Any

from hf_paged.rows.answer import ADDED
from hf_paged.rows.batch_file import batch_task, is_batch_row
from hf_paged.rows.row import JobError, Row, as_json, listed
from hf_paged.rows.settings import SETTINGS, given_settings, row_settings
from hf_paged.rows.task import Instructions, Task, refuse_half_characters, row_grammar, structured, with_system

_LIMIT = "max_completion_tokens"  # OpenAI's name for "max_new_tokens".


def plan(row: Row, position: int | str, instructions: Instructions) -> Task:
    """`position` tells the row from all others of its job, and decides its random numbers."""
    template = instructions.template
    if template is None and is_batch_row(row):
        return batch_task(row, position, instructions)
    if taken := [name for name in ADDED if name in row.fields]:
        raise row.error(f'the answer would replace this row\'s own "{taken[0]}"; rename that field')
    prompt, messages = (template.fill(row), None) if template else _prompt_or_messages(row, instructions)
    if prompt is not None and not prompt.strip():
        raise row.error("the prompt is empty; fill it in or remove it")
    # What the template uses is data, even a column named "temperature".
    used = template.columns if template else ()
    values = {name: value for name, value in row.fields.items() if name not in used and value not in (None, "")}
    rest = Row(row.place, values, row.is_from_table)
    own = _own_settings(rest)
    read = {*SETTINGS, "prompt", "messages"} | (set() if "max_new_tokens" in values else {_LIMIT})
    # A "tools" or "response_format" of another form is the user's own, and is only copied.
    tools = structured(rest, "tools")
    if isinstance(tools, list) and all(isinstance(each, dict) for each in tools):
        read.add("tools")
    grammar = instructions.grammar
    if isinstance(response_format := structured(rest, "response_format"), dict):
        read.add("response_format")
        grammar = row_grammar(row, response_format)
    elif isinstance(response_format, str) and response_format.lstrip().startswith("{"):
        raise row.error('"response_format" is not valid JSON; write one such as {"type": "json_object"}')
    refuse_half_characters(row, prompt, messages, tools, instructions.system)
    return Task(
        row.place,
        row.fields,
        prompt,
        messages and with_system(messages, instructions.system),
        row_settings(own, position, instructions.settings),
        grammar,
        own,
        unread=[name for name in values if name not in read],
        tools=(tools or None) if "tools" in read else None,
    )


def _prompt_or_messages(row: Row, instructions: Instructions) -> tuple[str | None, list[dict[str, Any]] | None]:
    # A null counts as absent, as in a table that was exported with both columns.
    prompt, messages = row.fields.get("prompt"), structured(row, "messages")
    if row.is_from_table:
        if "prompt" not in row.fields:  # People start the names of columns with a capital.
            prompt = next((value for name, value in row.fields.items() if name.strip().lower() == "prompt"), None)
        if messages is not None and prompt == "":
            prompt = None
    if prompt is None and messages is None:
        filled = listed(name for name, value in row.fields.items() if value is not None)
        raise row.error(
            f'a row needs a "prompt" or "messages" that is not null; this one has values for [{filled}]. '
            f"To make the prompt from other fields, give a {instructions.spell('template')}"
        )
    if prompt is not None and messages is not None:
        raise row.error('a row has "prompt" or "messages", not both; remove or rename one')
    if messages is not None and not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise row.error(
            '"messages" must be a list such as [{"role": "user", "content": "Hello"}], with text as content'
        )
    if not isinstance(prompt, str | None):
        raise row.error(f'"prompt" must be a string, not {as_json(prompt)[:40]}; a chat goes in "messages"')
    return prompt, messages


def _own_settings(row: Row) -> dict[str, Any]:
    values, spellings = dict(row.fields), {}
    if _LIMIT in values and "max_new_tokens" not in values:
        values["max_new_tokens"], spellings["max_new_tokens"] = values[_LIMIT], _LIMIT
    if row.is_from_table and isinstance(stops := structured(row, "stop_strings"), list):
        values["stop_strings"] = stops
    try:
        return given_settings(values, lambda name: as_json(spellings.get(name, name)))
    except JobError as error:
        raise row.error(f"{error}; correct it, or rename the field if it is not meant as a setting") from None


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))
