"""Warnings about flags and fields that will have no effect.

They are not errors, because a row may hold any field and one command line often serves many models.
"""

import json
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

from hf_paged.cli.rows.prompt_file import Row
from hf_paged.cli.rows.settings import SAMPLING, SETTINGS, flag_name

_OTHER_SPELLINGS = {
    "stop": "stop_strings",
    "stop_sequences": "stop_strings",
    "n": "num_return_sequences",
    "max_length": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
}
_ROLES = ("system", "user", "assistant", "tool")
_OTHER_ROLES = {"human": "user", "gpt": "assistant"}
# Fields of OpenAI's, TGI's and vLLM's requests that change the answer there.
_REQUEST_FIELDS = {
    "best_of", "chat_template", "chat_template_kwargs", "frequency_penalty", "functions", "grammar", "ignore_eos",
    "logit_bias", "logprobs", "min_tokens", "parameters", "presence_penalty", "response_format", "sampling_params",
    "system", "system_prompt", "tool_choice", "top_logprobs", "truncate",
}  # fmt: skip


def setting_warnings(
    rows: list[Row], settings: list[dict[str, Any]], flags: dict[str, Any], generation_config: Any
) -> list[str]:
    """`settings` are each row's final ones. A field is reported once, and a flag only if it is idle in every row."""
    first_uses: dict[str, str] = {}
    idle_flags: dict[str, str] | None = None
    for row, own in zip(rows, settings, strict=True):
        idle = _idle_settings(own, generation_config)
        idle_flags = {name: why for name, why in idle.items() if idle_flags is None or name in idle_flags}
        for name in idle:
            if _is_set(row.fields, name):
                first_uses.setdefault(name, f"{row.place}: {json.dumps(name)} has no effect, since {idle[name]}")
    return [
        *(
            f"{flag_name(name)} has no effect, since {why}"
            for name, why in (idle_flags or {}).items()
            if _is_set(flags, name)
        ),
        *first_uses.values(),
        *_unknown_field_warnings(rows, generation_config),
    ]


def tool_warnings(rows: list[Row], shows_tools: Callable[[Row], bool]) -> Iterator[str]:
    for row in rows:
        if row.fields.get("tools") and not (row.tools and shows_tools(row)):
            cause = "no chat template writes them into the prompt" if row.tools else "it is not a list of JSON objects"
            yield f'{row.place}: "tools" is copied to the output and has no effect, since {cause}'
            return


def role_warnings(rows: list[Row]) -> Iterator[str]:
    """Templates compare roles exactly, and many drop a message from "User" without a word."""
    first_uses = {each["role"]: row for row in reversed(rows) for each in row.fields.get("messages") or ()}
    for role, row in first_uses.items():
        plain = normalize("NFKC", role).strip().lower()
        meant = _OTHER_ROLES.get(plain) or next(iter(get_close_matches(plain, _ROLES, n=1, cutoff=0.8)), role)
        if meant != role:
            yield f'{row.place}: the chat template may not know the role {json.dumps(role)}; it is usually "{meant}"'


def _idle_settings(settings: dict[str, Any], defaults: Any) -> dict[str, str]:
    """The settings that this row's way of decoding never reads, each with the reason."""
    idle: dict[str, str] = {}
    if not settings.get("do_sample", defaults.do_sample):
        why = "sampling is off; a temperature above 0 turns it on"
        idle |= dict.fromkeys(("do_sample", "seed", *SAMPLING), why)
    if (settings.get("num_beams", defaults.num_beams) or 1) == 1:
        idle["length_penalty"] = "it only ranks beams; set the number of beams above 1"
    return idle


def _is_set(values: dict[str, Any], name: str) -> bool:
    """Turning sampling off is a setting's effect, not its lack of one."""
    value = values.get(name)
    return bool(value) if name in ("do_sample", "temperature") else value is not None


def _unknown_field_warnings(rows: list[Row], generation_config: Any) -> Iterator[str]:
    first_uses = {
        name: row
        for row in reversed(rows)
        for name, value in row.fields.items()
        if name not in SETTINGS and value is not None
    }
    for name, row in first_uses.items():
        start = f'{row.place}: "{name}" is copied to the output and has no effect'
        if name in _OTHER_SPELLINGS:
            yield f'{start}; the setting is "{_OTHER_SPELLINGS[name]}"'
        elif name in _REQUEST_FIELDS or name in vars(generation_config):
            yield f"{start}; `hf-paged generate --help` lists the settings"
        elif alike := get_close_matches(name.strip().lower(), SETTINGS, n=1, cutoff=0.8):
            yield f'{start}; the setting is "{alike[0]}"'
