"""The flags of `hf-paged generate` that say what is asked of each row."""

import argparse
import json
from pathlib import Path
from typing import Any

from hf_paged.cli.parsing import UserError
from hf_paged.rows.settings import SETTINGS, flag_name
from hf_paged.text_files import decode_text

_FORMS: dict[type, dict[str, Any]] = {
    int: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    bool: {"action": argparse.BooleanOptionalAction},
    list: {"action": "append", "metavar": "TEXT"},
}


def add_row_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompt")
    group.add_argument("--template", metavar="TEXT", help='makes each prompt from columns: "Summarize: {review}"')
    group.add_argument("--system", metavar="TEXT", help="the system message, for rows that have none")
    group.add_argument("--raw", action="store_true", help="do not apply the model's chat template")
    group = parser.add_argument_group(
        "form of the answers", 'Give one at most. A row\'s "response_format" overrides it.'
    )
    group.add_argument("--json-schema", metavar="FILE", help="answers are JSON that fits the schema in this file")
    group.add_argument("--regex", metavar="PATTERN", help="answers match this regular expression")
    group.add_argument("--choices", nargs="+", action="extend", metavar="TEXT", help="each answer is one of these")
    group = parser.add_argument_group(
        "settings", 'Defaults are the model\'s own. A row overrides a flag with a field such as "max_new_tokens": 8.'
    )
    for name, setting in SETTINGS.items():
        group.add_argument(flag_name(name), help=setting.help, **_FORMS[setting.kind])


def row_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Their values, with the schema in place of its file's name."""
    values = {name: getattr(arguments, name) for name in (*SETTINGS, "template", "system", "raw", "regex", "choices")}
    if arguments.choices and len(arguments.choices) == 1:  # A single choice would be no choice.
        values["choices"] = [choice.strip() for choice in arguments.choices[0].split(",") if choice.strip()]
    return values | {"json_schema": None if arguments.json_schema is None else _schema(arguments.json_schema)}


def _schema(name: str) -> Any:
    is_inline = name.lstrip().startswith("{")
    try:
        schema = json.loads(name if is_inline else decode_text(Path(name).read_bytes()))
    except OSError as error:
        raise UserError(f"cannot read --json-schema {name}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"--json-schema {name} is not valid JSON: {error}") from error
    if not isinstance(schema, dict):
        raise UserError(f'--json-schema {name} must hold an object, such as {{"type": "object"}}')
    return schema
