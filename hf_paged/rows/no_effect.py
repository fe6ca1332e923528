"""Warnings about flags and fields that will have no effect.

They are not errors, because a row may hold any field and one command line often serves many models.
"""

import json
import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

from hf_paged.rows.settings import SAMPLING, SETTINGS
from hf_paged.rows.task import Instructions, Task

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
    "logit_bias", "logprobs", "min_tokens", "parameters", "presence_penalty", "sampling_params",
    "system", "system_prompt", "tool_choice", "top_logprobs", "truncate",
}  # fmt: skip
_OTHER_FORMS = {"tools": "a list of JSON objects", "response_format": 'an object such as {"type": "json_object"}'}


class NoEffect:
    """Is shown each task. A field is reported once, at its first use, and a flag only if it is idle in every row."""

    def __init__(self, instructions: Instructions, generation_config: Any) -> None:
        self._instructions, self._defaults = instructions, generation_config
        self._idle_flags: dict[str, str] | None = None
        self._reports: dict[tuple[str, str], str | None] = {}  # By the kind and name of what was looked at.

    def see(self, task: Task, shows_tools: Callable[[], bool] | None) -> None:
        idle, earlier = _idle_settings(task.settings, self._defaults), self._idle_flags
        self._idle_flags = {name: why for name, why in idle.items() if earlier is None or name in earlier}
        for name, why in idle.items():
            if _is_set(task.own, name):
                self._reports.setdefault(
                    ("setting", name), f"{task.place}: {json.dumps(name)} has no effect, since {why}"
                )
        for name in task.unread:
            if ("field", name) not in self._reports:
                self._reports["field", name] = self._about_field(task, name)
        if task.tools and shows_tools and ("tools", "") not in self._reports and not shows_tools():
            self._reports["tools", ""] = f"{_copied(task, 'tools')}, since no chat template writes them into the prompt"
        for role in (str(message.get("role")) for message in task.messages or ()):
            if ("role", role) not in self._reports:
                self._reports["role", role] = _about_role(task, role)

    def warnings(self) -> list[str]:
        flags, spell = self._instructions.settings, self._instructions.spell
        idle = self._idle_flags or {}
        about_flags = [
            f"{spell(name)} has no effect, since {why}" for name, why in idle.items() if _is_set(flags, name)
        ]
        return about_flags + list(filter(None, self._reports.values()))

    def _about_field(self, task: Task, name: str) -> str | None:
        if task.body:
            return f"{task.place}: the body's {json.dumps(name)} has no effect"
        start, plain = _copied(task, name), re.sub(r"[\s-]+", "_", name.strip().lower())
        if name in _OTHER_FORMS:
            return f"{start}, since it is not {_OTHER_FORMS[name]}"
        if plain in _OTHER_FORMS:
            return f'{start}; the field is "{plain}"'
        if plain in _OTHER_SPELLINGS:
            return f'{start}; the setting is "{_OTHER_SPELLINGS[plain]}"'
        if plain in _REQUEST_FIELDS or name in vars(self._defaults):
            return f"{start}; `hf-paged generate --help` lists the settings"
        if plain in ("json_schema", "regex"):
            return f'{start}; a row\'s constraint is its "response_format"'
        alike = get_close_matches(plain, SETTINGS, n=1, cutoff=0.8)
        return f'{start}; the setting is "{alike[0]}"' if alike else None


def _copied(task: Task, name: str) -> str:
    return f'{task.place}: "{name}" is copied to the output and has no effect'


def _about_role(task: Task, role: str) -> str | None:
    """Templates compare roles exactly, and many drop a message from "User" without a word."""
    plain = normalize("NFKC", role).strip().lower()
    meant = _OTHER_ROLES.get(plain) or next(iter(get_close_matches(plain, _ROLES, n=1, cutoff=0.8)), role)
    if meant == role:
        return None
    return f'{task.place}: the chat template may not know the role {json.dumps(role)}; it is usually "{meant}"'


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
