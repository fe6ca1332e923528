import json
import re
from pathlib import Path

import pytest

from hf_paged.rows.reading import json_rows
from hf_paged.rows.row import JobError
from tests.rows.reading import prompts_of, rows_of

PROMPTS = ["Grüße 😀", "one\u2028line\x85still", "[a] {b}"]
FORMS = {"plain": PROMPTS, "json": [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS]}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n", "\n \n\n"])
def test_every_way_of_saving_reads_alike(form, line_end):
    text = line_end.join(FORMS[form])
    unmarked = [text.encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be")]
    marked = [f"\ufeff{text}{line_end}".encode(f"utf-{name}") for name in ("8", "16-le", "16-be", "32-le", "32-be")]
    for data in unmarked + marked:
        assert rows_of(data, "input") == [{"prompt": prompt} for prompt in PROMPTS]


def test_joined_files_keep_no_marks():
    assert prompts_of(2 * "a\n".encode("utf-8-sig"), "input") == ["a", "a"]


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
    with pytest.raises(JobError, match=f"input, line 3: .*{re.escape(reason)}"):
        rows_of(b'{"prompt": "fine"}\r\n\r\n' + line + b'\r\n{"prompt": "fine"}', "input")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("input", b'A title\n{"prompt": "a"}'),
        ("input", b"{'prompt': 'a'}"),
        ("input", b'{\n  "prompt": "a"\n}'),
        ("input.jsonl", b"a"),
    ],
)
def test_broken_json_is_never_taken_for_plain_prompts(name, data):
    with pytest.raises(JobError, match="line 1"):
        rows_of(data, name)


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("a.xlsx", b"PK\x03\x04\x14\0", "save the sheet as CSV"),
        ("a.gz", b"\x1f\x8b\x08\0", "gzip -dc"),
        ("a.parquet", b"a,b", "as Parquet"),
        ("a", b"\n ", "no prompts"),
    ],
)
def test_files_that_hold_no_rows(name, data, reason):
    with pytest.raises(JobError, match=reason):
        rows_of(data, name)


def test_the_bundled_prompts_are_readable():
    data = (Path(__file__).parents[2] / "examples" / "prompts.jsonl").read_bytes()
    assert len(rows_of(data, "prompts.jsonl")) == data.count(b"\n")


READ = {
    'id,prompt\n1,"Hello, you"\n2,Why?': ["Hello, you", "Why?"],
    "id, prompt\n1, Hello": ["Hello"],
    "Prompt;Topic\nHello;none": ["Hello"],
    "prompt\tid\nHello, you\t1": ["Hello, you"],
    "prompt\nHello, you\nWhy?": ["Hello, you", "Why?"],
    '"prompt"\n"Hello"': ["Hello"],
    "sep=;\na,b;prompt\n1;Hello": ["Hello"],
    "My export\n\nid,prompt\n1,Hello": ["Hello"],
    'prompt,id\n"Two\nlines",1': ["Two\nlines"],
    '["Hello", "Why?"]': ["Hello", "Why?"],
    '["Hello",\n "Why?"]': ["Hello", "Why?"],
    '[\n  {"prompt": "Hello"},\n  "Why?"\n]': ["Hello", "Why?"],
}
TABLES_BY_SHAPE = ["frage,thema\nWarum?,nichts", '1,"Hello, you"\n2,Why?', '"Hello you","a"\n"Why?","b"']
TABLES_WITH_NO_PROMPT = [",question\n0,Why?", "sep=;\na;b", *TABLES_BY_SHAPE]
BAD_ARRAYS = [
    '["Hello",\n "Why?",',
    "['Hello', 'Why?']",
    '["Hello"]\n["Why?"]',
    '[[{"role": "user", "content": "Hello"}]]',
    '```json\n["Hello"]\n```',
    '[\n"Hello"\n"Why?"]',
    '[\n"Hello",\n]',
]


@pytest.mark.parametrize("text", READ)
def test_a_table_or_an_array_is_known_without_a_telling_name(text):
    assert prompts_of(text.encode(), "input") == READ[text]
    assert prompts_of(text.encode(), "input", is_plain_text=True) == [line for line in text.split("\n") if line]


@pytest.mark.parametrize("text", TABLES_WITH_NO_PROMPT + BAD_ARRAYS)
def test_one_that_cannot_be_read_is_never_answered_as_lines(text):
    with pytest.raises(JobError, match=("JSON array" if text in BAD_ARRAYS else "CSV") + ".*--plain-text"):
        rows_of(text.encode(), "input")


def test_an_array_is_read_across_every_cut_of_the_text(monkeypatch):
    items = [{"prompt": 'a"\\\u00e9😀' * size, "n": [1.5e10, None, True, -12345]} for size in range(1, 9)]
    for size in range(1, 40):
        monkeypatch.setattr(json_rows, "_READ_SIZE", size)
        assert rows_of(json.dumps(items, indent=size % 2 or None).encode(), "a.json") == items


def test_what_only_the_end_of_a_long_file_shows():
    prompts = [f"Prompt {number}" for number in range(9000)]
    assert prompts_of(json.dumps(prompts).encode(), "input") == prompts
    lines = "\n".join(prompts).encode()
    with pytest.raises(JobError, match="line 9001: this is JSON"):
        rows_of(lines + b'\n{"prompt": "a"}', "input")
    with pytest.raises(JobError, match="line 9002: byte 0xe9"):
        rows_of(lines + b"\nfine\ncaf\xe9\n", "input")


@pytest.mark.parametrize("text", TABLES_BY_SHAPE)
def test_a_file_that_is_named_as_text_needs_a_header_to_count_as_a_table(text):
    assert len(rows_of(text.encode(), "a.txt")) == 2
    assert prompts_of(b"id,prompt\n1,Hello", "a.txt") == ["Hello"]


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
    assert prompts_of(text.encode(), "standard input") == text.split("\n")
