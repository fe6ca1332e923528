"""Generation settings. Each is a flag, and a field with which a row overrides that flag."""

import re
from collections.abc import Callable
from decimal import Decimal
from math import inf
from random import Random
from typing import Any, NamedTuple

from hf_paged.rows.row import JobError, as_json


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
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
# One thousand in some countries, and one in others.
_AMBIGUOUS = {int: re.compile(r"[1-9]\d{0,2}[.,]\d{3}"), float: re.compile(r"[1-9]\d{0,2},\d{3}")}


def job_settings(values: dict[str, Any], spell: Callable[[str], str]) -> dict[str, Any]:
    return {"max_new_tokens": _DEFAULT_NEW_TOKENS} | given_settings(values, spell)


def row_settings(own: dict[str, Any], place: int | str, flags: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the `Request` for a row that sets `own`. `place` tells the row from all others of its job."""
    settings = dict(flags)
    if "seed" in flags:
        # The seed depends only on the row's place, so equal prompts get different draws and a resumed job the same.
        settings["seed"] = Random(f"{flags['seed']}/{place}").getrandbits(62)
    if own.get("do_sample") and settings.get("temperature") == 0:
        del settings["temperature"]  # The flag only said "do not sample", and the row overrides that.
    settings |= own
    if settings.get("temperature") == 0 or settings.get("do_sample") is False:
        return {name: value for name, value in settings.items() if name not in SAMPLING} | {"do_sample": False}
    return settings


def given_settings(values: dict[str, Any], spell: Callable[[str], str]) -> dict[str, Any]:
    """The settings among `values`, checked. `spell` gives the name by which the user knows one."""
    given = {}
    for name, setting in SETTINGS.items():
        if values.get(name) is not None:
            given[name] = value = _as_kind(values[name], setting.kind)
            if type(value) is not setting.kind or not setting.allows(value):
                is_unclear = isinstance(value, str) and _NUMBER.fullmatch(value.strip())
                rule = f"{setting.rule} with no thousands separator" if is_unclear else setting.rule
                raise JobError(f"{spell(name)} must be {rule}, not {as_json(values[name])[:40]}")
    if sampling := [name for name in SAMPLING if name in given]:
        given.setdefault("do_sample", given.get("temperature") != 0)
        if not given["do_sample"] and given.get("temperature") != 0:
            raise JobError(f"{spell(sampling[0])} needs sampling, but {spell('do_sample')} is turned off")
    return given


def _as_kind(value: Any, kind: type) -> Any:
    if kind is list:
        return [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value
    if isinstance(value, str | Decimal):
        value = _parsed(str(value), kind)
    if kind is float and type(value) is int and abs(value) < 2**53:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():  # pandas writes 8.0 in a column with gaps.
        return int(value)
    return value


def _parsed(text: str, kind: type) -> Any:
    """A value as a spreadsheet shows it. What does not parse stays text."""
    word = text.strip()
    if kind is bool:
        return _TRUTHS.get(word.lower(), text)
    if not _NUMBER.fullmatch(word) or _AMBIGUOUS[kind].fullmatch(word) or len(word) > 100:
        return text
    return int(word) if word.lstrip("+-").isdecimal() else float(word.replace(",", "."))


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"
