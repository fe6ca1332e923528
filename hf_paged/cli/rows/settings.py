"""Generation settings. Each is a flag, and a field with which a row overrides that flag."""

import argparse
import json
from collections.abc import Callable
from math import inf
from random import Random
from typing import Any, NamedTuple

from hf_paged.cli.parsing import UserError
from hf_paged.cli.rows.prompt_file import Row


class _Setting(NamedTuple):
    kind: type
    rule: str
    allows: Callable[[Any], bool]
    help: str


def _count(least: int, help: str) -> _Setting:
    return _Setting(int, f"an integer of at least {least}", lambda value: value >= least, help)


def _share(help: str) -> _Setting:
    return _Setting(float, "a number from 0 to 1", lambda value: 0 <= value <= 1, help)


def _are_texts(values: list[Any]) -> bool:
    return all(isinstance(value, str) and value for value in values)


_DEFAULT_NEW_TOKENS = 256
SETTINGS = {
    "max_new_tokens": _count(1, f"the most tokens in an answer (default: {_DEFAULT_NEW_TOKENS})"),
    "stop_strings": _Setting(list, "text that is not empty", _are_texts, "end an answer after this; may be repeated"),
    "do_sample": _Setting(bool, "true or false", lambda _: True, "sample; each of the next four flags implies it"),
    "temperature": _Setting(float, "a number of at least 0", lambda value: 0 <= value < inf, "0 turns sampling off"),
    "top_k": _count(0, "sample from the N likeliest tokens; 0 for all"),
    "top_p": _share("sample from the likeliest tokens that add up to this probability"),
    "min_p": _share("leave out tokens below this share of the best one's probability"),
    "seed": _Setting(int, "an integer", lambda _: True, "makes sampling repeatable, also across --resume"),
    "repetition_penalty": _Setting(float, "a number above 0", lambda value: 0 < value < inf, "above 1, repeat less"),
    "num_beams": _count(1, "search with this many beams"),
    "length_penalty": _Setting(float, "a number", lambda value: abs(value) < inf, "higher favours longer beams"),
    "num_return_sequences": _count(1, "answers for each prompt; needs sampling or beams"),
}
SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "settings", 'Defaults are the model\'s own. A row overrides a flag with a field such as "max_new_tokens": 8.'
    )
    forms: dict[type, dict[str, Any]] = {
        int: {"type": int, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
        bool: {"action": argparse.BooleanOptionalAction},
        list: {"action": "append", "metavar": "TEXT"},
    }
    for name, setting in SETTINGS.items():
        group.add_argument(flag_name(name), help=setting.help, **forms[setting.kind])


def flag_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    try:
        return {"max_new_tokens": _DEFAULT_NEW_TOKENS} | _given(vars(arguments), flag_name)
    except ValueError as error:
        raise UserError(str(error)) from None


def row_settings(row: Row, index: int, flags: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the `Request` for the row that comes `index`th in the input."""
    settings = dict(flags)
    if "seed" in flags:
        # The seed depends only on the row's place, so equal prompts get different draws and a resumed job the same.
        settings["seed"] = Random(f"{flags['seed']}/{index}").getrandbits(62)
    try:
        own = _given(row.fields, json.dumps)
    except ValueError as error:
        raise row.error(f"{error}; correct it, or rename the field if it is not meant as a setting") from None
    if own.get("do_sample") and settings.get("temperature") == 0:
        del settings["temperature"]  # The flag only said "do not sample", and the row overrides that.
    settings |= own
    if settings.get("temperature") == 0 or settings.get("do_sample") is False:
        return {name: value for name, value in settings.items() if name not in SAMPLING} | {"do_sample": False}
    return settings


def _given(values: dict[str, Any], spell: Callable[[str], str]) -> dict[str, Any]:
    given = {}
    for name, setting in SETTINGS.items():
        if values.get(name) is not None:
            given[name] = value = _as_kind(values[name], setting.kind)
            if type(value) is not setting.kind or not setting.allows(value):
                raise ValueError(f"{spell(name)} must be {setting.rule}, not {json.dumps(values[name])[:40]}")
    if sampling := [name for name in SAMPLING if name in given]:
        given.setdefault("do_sample", given.get("temperature") != 0)
        if not given["do_sample"] and given.get("temperature") != 0:
            raise ValueError(f"{spell(sampling[0])} needs sampling, but {spell('do_sample')} is turned off")
    return given


def _as_kind(value: Any, kind: type) -> Any:
    if kind is float and type(value) is int and abs(value) < 2**53:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():  # pandas writes 8.0 in a column with gaps.
        return int(value)
    return [value] if kind is list and isinstance(value, str) else value


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"
