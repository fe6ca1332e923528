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


TABLES = [
    'id,prompt\n1,"Hello, you"\n2,Why?',
    "id,prompt\n1,Hello, you",
    "id, prompt\n1, Hello",
    "id,prompt",
    ",question\n0,Why?",
    "Prompt;Topic\nHello;none",
    "prompt\tid\nHello, you\t1",
    "prompt\nHello\nWhy?",
    '"prompt"\n"Hello"',
    "sep=;\na;b",
    "My export\n\nid,prompt\n1,Hello",
    'prompt,id\n"Two\nlines",1',
]
TABLES_BY_SHAPE = ["frage,thema\nWarum?,nichts", '1,"Hello, you"\n2,Why?', '"Hello you","a"\n"Why?","b"']
ARRAYS = [
    '["Hello", "Why?"]',
    '["Hello",\n "Why?"]',
    '["Hello",\n "Why?",',
    "['Hello', 'Why?']",
    '["Hello"]\n["Why?"]',
    '[[{"role": "user", "content": "Hello"}]]',
    '```json\n["Hello"]\n```',
    "[]",
]


@pytest.mark.parametrize("text", TABLES + TABLES_BY_SHAPE + ARRAYS)
def test_a_table_or_an_array_is_refused_without_a_telling_name(text):
    with pytest.raises(UserError, match=("JSON array" if text in ARRAYS else "CSV") + ".*--plain-text"):
        rows_of_file(text.encode(), "standard input")
    rows = rows_of_file(text.encode(), "standard input", is_plain_text=True)
    assert [row.fields["prompt"] for row in rows] == [line for line in text.split("\n") if line]


@pytest.mark.parametrize("text", TABLES_BY_SHAPE)
def test_a_file_that_is_named_as_text_needs_a_header_to_count_as_a_table(text):
    assert len(rows_of_file(text.encode(), "a.txt")) == 2
    with pytest.raises(UserError, match="CSV"):
        rows_of_file(TABLES[0].encode(), "a.txt")


@pytest.mark.parametrize(
    "text",
    [
        "Hello, world\nGoodbye, world",
        "Question, please\nAnswer, please",
        "Be kind, prompt, and brief\nWhy?",
        "red,green,blue",
        "What is 1,000 + 2?\nWhat is 2,000 + 3?",
        "1,000 people came. Why?\n2,500 left. Why?",
        "1, 2, 3, and then?\n2, 4, 6, and then?",
        "你好,世界\n再见,朋友",
        "Sort a,b,c\nSort d,e",
        "Fix x=1;y=2\nFix a=3;b=4",
        "Explain ls|wc\nExplain ps|sort",
        '"Hello," she said\n"Why?" he asked',
        'An "open quote, then\nmore, of it',
        "[INST] Hello [/INST]",
        "[1, 2, 3] has which sum?\n[4, 5] has which?",
        '["a", "b"] joined with ["c"]',
        "[1, 2]\nWhat is their sum?",
        "prompt",
    ],
)
def test_real_prompts_are_not_taken_for_a_table_or_an_array(text):
    assert [row.fields["prompt"] for row in rows_of_file(text.encode(), "standard input")] == text.split("\n")
