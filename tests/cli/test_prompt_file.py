import json
import re
from pathlib import Path

import pytest

from hf_paged.cli.parsing import UserError
from hf_paged.cli.rows.prompt_file import rows_of_file

PROMPTS = ["Grüße 😀", "one\u2028line\x85still", "[a] {b}"]
FORMS = {"plain": PROMPTS, "json": [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS]}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n", "\n \n\n"])
def test_every_way_of_saving_reads_alike(form, line_end):
    text = line_end.join(FORMS[form])
    unmarked = [text.encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be")]
    marked = [f"\ufeff{text}{line_end}".encode(f"utf-{name}") for name in ("8", "16-le", "16-be", "32-le", "32-be")]
    for data in unmarked + marked:
        assert [row.fields for row in rows_of_file(data, "input")] == [{"prompt": prompt} for prompt in PROMPTS]


def test_joined_files_keep_no_marks():
    assert [row.fields["prompt"] for row in rows_of_file(2 * "a\n".encode("utf-8-sig"), "input")] == ["a", "a"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b"plain text", "not valid JSON"),
        (b'"a string"', "not a JSON object"),
        (b'[{"prompt": "a"}]', "JSON array"),
        (b'{"text": "a", "prompt": null}', 'has values for ["text"]'),
        (b'{"prompt": 7}', "must be a string, not 7"),
        (b'{"prompt": " "}', "the prompt is empty"),
        (b'{"prompt": "a", "prompt": "b"}', "occurs twice"),
        (b'{"prompt": "a", "messages": []}', "not both"),
        (b'{"messages": []}', '"messages" must be a list'),
        (b'{"messages": [{"from": "human", "value": "a"}]}', '"messages" must be a list'),
        (b'{"prompt": "\\ud83d"}', "half a character"),
        (b'{"prompt": "caf\xe9"}', "0xe9 is not valid utf-8"),
        (b'{"prompt": "a\0"}', "NUL"),
    ],
)
def test_a_bad_line_is_named(line, reason):
    with pytest.raises(UserError, match=f"^input, line 3: .*{re.escape(reason)}"):
        rows_of_file(b'{"prompt": "fine"}\r\n\r\n' + line + b'\r\n{"prompt": "fine"}', "input")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("input", b'A title\n{"prompt": "a"}'),
        ("input", b"{'prompt': 'a'}"),
        ("input", b'{\n  "prompt": "a"\n}'),
        ("input", b'[\n  "a"\n]'),
        ("input.jsonl", b"a"),
    ],
)
def test_broken_json_is_never_taken_for_plain_prompts(name, data):
    with pytest.raises(UserError, match="line 1"):
        rows_of_file(data, name)


@pytest.mark.parametrize(("name", "data", "reason"), [("a.CSV", b"prompt\nhi", "convert"), ("a", b"\n ", "no prompts")])
def test_files_that_hold_no_rows(name, data, reason):
    with pytest.raises(UserError, match=reason):
        rows_of_file(data, name)


def test_the_bundled_prompts_are_readable():
    data = (Path(__file__).parents[2] / "examples" / "prompts.jsonl").read_bytes()
    assert len(rows_of_file(data, "prompts.jsonl")) == data.count(b"\n")
