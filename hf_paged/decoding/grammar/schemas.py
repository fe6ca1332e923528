"""Rewriting what pydantic puts in a schema and llguidance lacks, so that pydantic can parse every answer.

Anything else stays as it is, and llguidance refuses it by name if it cannot enforce it.
"""

import json
from typing import Any

Schema = dict[str, Any]

_HOLD_ONE = ("items", "additionalProperties")
_HOLD_A_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_HOLD_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("$schema", "$id", "$comment", "title", "description", "default", "examples", "deprecated")
_RULES = frozenset((
    *_HOLD_ONE, *_HOLD_A_LIST, *_HOLD_BY_NAME, "type", "enum", "const", "$ref", "required", "propertyNames", "pattern",
    "format", "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties", "not", "if", "contains",
    "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties",
))  # fmt: skip

# Any text parses as one of these.
_FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
_HEX = "[0-9a-f]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_IPV6 = f"({_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}|({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?::({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,3}})?"  # noqa: E501
_IPV4_PREFIXED, _IPV6_PREFIXED = f"{_IPV4}/(3[0-2]|[12]?[0-9])", f"({_IPV6})/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_PATTERNS = {
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "base64url": "([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?",
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_PREFIXED,
    "ipv6interface": _IPV6_PREFIXED,
    "ipvanyinterface": f"{_IPV4_PREFIXED}|{_IPV6_PREFIXED}",
}
_KEY_PATTERNS = _PATTERNS | {
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "date": "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)",
}
_DECIMAL_PATTERN_START = "^(?!^[-+.]*$)"  # Some releases of pydantic give a Decimal's text a lookahead.


def stray_key(root: Schema) -> str | None:
    """A key of an object that has no rule at all, such as a sample answer or OpenAI's wrapper around a schema."""
    strays = [key for key in root if key not in _ANNOTATIONS] if _RULES.isdisjoint(root) else []
    return "schema" if "schema" in strays else next(iter(strays), None)


def enforceable(root: Schema, is_closed: bool) -> Schema:
    """With `is_closed`, an object that lists its properties gets no others unless it asks for them."""

    def rewritten(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        schema = dict(schema)
        for key, value in schema.items():
            if key in _HOLD_ONE:
                schema[key] = rewritten(value)
            elif key in _HOLD_A_LIST and isinstance(value, list):
                schema[key] = [rewritten(part) for part in value]
            elif key in _HOLD_BY_NAME and isinstance(value, dict):
                schema[key] = {name: rewritten(part) for name, part in value.items()}
        _rewrite_set(schema)
        _rewrite_format(schema)
        _rewrite_unions(schema)
        _rewrite_keys(schema, root)
        if is_closed and "properties" in schema:
            schema.setdefault("additionalProperties", False)
        return schema

    return dict(rewritten(root))


def _rewrite_set(schema: Schema) -> None:
    """Parsing drops a set's repeats, which matters only if it needs two items or more."""
    if schema.get("uniqueItems") is False or schema.get("minItems") in (None, 0, 1):
        schema.pop("uniqueItems", None)


def _rewrite_format(schema: Schema) -> None:
    if (name := schema.get("format")) in _FREE_FORMATS:
        del schema["format"]
    elif isinstance(name, str) and name in _PATTERNS and "pattern" not in schema:
        schema["pattern"] = f"^({_PATTERNS[schema.pop('format')]})$"


def _rewrite_unions(schema: Schema) -> None:
    if "discriminator" in schema and "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")  # The tag picks the branch, so it does no harm if several fit.
    if isinstance(branches := schema.get("anyOf"), list):
        schema["anyOf"] = [branch for branch in branches if not _is_decimal_text(branch)] or branches


def _is_decimal_text(schema: Any) -> bool:
    return isinstance(schema, dict) and str(schema.get("pattern")).startswith(_DECIMAL_PATTERN_START)


def _rewrite_keys(schema: Schema, root: Schema) -> None:
    """A dict's `propertyNames` become its `properties`, or a pattern of them."""
    names = schema.get("propertyNames")
    if not isinstance(names, dict) or "properties" in schema or "patternProperties" in schema:
        return
    if isinstance(definitions := root.get("$defs"), dict) and names.keys() == {"$ref"}:
        names = definitions.get(str(names["$ref"]).removeprefix("#/$defs/"), names)
    if not isinstance(names, dict):
        return
    values, rules = schema.get("additionalProperties", True), names.keys() - {"type", "title", "description"}
    if rules in ({"enum"}, {"const"}):
        keys = names["enum"] if "enum" in names else [names["const"]]
        schema["properties"] = {key if isinstance(key, str) else json.dumps(key): values for key in keys}
    elif rules == {"format"} and names["format"] in _KEY_PATTERNS:
        schema["patternProperties"] = {f"^({_KEY_PATTERNS[names['format']]})$": values}
    elif rules == {"format"} and names["format"] in _FREE_FORMATS:
        schema["patternProperties"] = {"^.*$": values}
    elif rules <= {"minLength", "maxLength"}:
        schema["patternProperties"] = {f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$": values}
    else:
        return
    del schema["propertyNames"]
    schema["additionalProperties"] = False
