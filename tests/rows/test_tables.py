"""Tables as spreadsheets save them, templates, and settings in cells."""

import io
import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet

from hf_paged.rows.row import JobError
from tests.rows.reading import prompts_of, rows_of, tasks_of

LINES = ["id,prompt,note", '007,"Grüße, ""du""",1.50', '008,"Two\nlines",', "009, NA ,TRUE"]
ROWS = [
    {"id": "007", "prompt": 'Grüße, "du"', "note": "1.50"},
    {"id": "008", "prompt": "Two\nlines", "note": ""},
    {"id": "009", "prompt": " NA ", "note": "TRUE"},
]


def joined(lines, delimiter=",", end="\n"):
    return end.join(line.replace(",", delimiter).replace(f"ße{delimiter}", "ße,") for line in lines)


def parquet_bytes(columns):
    parquet.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


SAVED = {
    "plain": joined(LINES).encode(),
    "Excel's CSV UTF-8": joined([*LINES, ""], end="\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": joined(LINES, "\t", "\r\n").encode("utf-16"),
    "old Mac": joined(LINES, end="\r").encode(),
    "semicolons": joined(LINES, ";").encode(),
    "stated separator": joined(["sep=|", *LINES], "|").encode(),
    "title": joined(["Export of May,,", ",,", *LINES]).encode(),
    "blank rows": joined(["", LINES[0], ",,", *LINES[1:], " ", ",,"]).encode(),
    "padded": joined([f"{line},," for line in LINES]).encode(),
    "last empty cell left off": joined([line.removesuffix(",") for line in LINES]).encode(),
    "joined files": (joined(LINES[:2]) + "\n\ufeff" + joined([LINES[0], *LINES[2:]])).encode(),
    "spaces in the header": joined(["id ,prompt , note", *LINES[1:]]).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_reads_alike(way):
    assert rows_of(SAVED[way], "a.csv") == rows_of(SAVED[way], "no suffix") == ROWS


def test_an_older_encoding_is_named_and_not_guessed():
    data = joined(LINES).encode("cp1252")
    with pytest.raises(JobError, match=r"line 2: byte 0xfc.*--encoding cp1252"):
        rows_of(data, "a.csv")
    assert rows_of(data, "a.csv", encoding="windows-1252") == ROWS
    with pytest.raises(JobError, match="--encoding klingon is not known"):
        rows_of(data, "a.csv", encoding="klingon")


def test_tsv_may_have_no_quoting():
    prompts = ['"Hi" she said', '"open', "plain", '"whole"']
    assert prompts_of("\n".join(f"1\t{cell}" for cell in ["prompt", *prompts]).encode(), "a.tsv") == prompts
    with pytest.raises(JobError, match="line 4: a cell opens with a quote"):
        rows_of(b'id\tprompt\n1\t"Two\nlines"\n2\t"open', "a.tsv")


def test_a_column_without_a_name_keeps_its_cells():
    assert rows_of(b",prompt\n0,a", "a.csv") == [{"column 1": "0", "prompt": "a"}]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('id,prompt\n1,"a\nb"\n2,"open\n3,c', "line 4: a cell opens with a quote"),
        ('id,prompt\n1,"Hi" she said', "line 2: a cell opens with a quote"),
        ("id,prompt\n1,Hello, you", "line 2: this row has 3 cells and the header has 2"),
        ("id,prompt\n1,", "line 2: the prompt is empty"),
        ("prompt,id,id\na,1,2", 'two columns are named "id"'),
        ("Title;;\nid;text;n\n1;a, b;2", 'the columns are "id", "text", "n".*--template'),
        ("text\nHello, you\nWhy?\nHow?", 'the columns are "text". '),
        ("prompt,max_new_tokens\na,1.000", "line 2: .* no thousands separator"),
        ("prompt;temperature\na;1,500", "line 2: .* no thousands separator"),
        ("prompt,top_k\na,2.5", '"top_k" must be an integer'),
        ("prompt,do_sample\na,perhaps", "true or false"),
        ('prompt,response_format\na,"{""type"": "', "not valid JSON"),
    ],
)
def test_what_is_unclear_is_refused_by_its_line(text, reason):
    with pytest.raises(JobError, match=reason):
        rows_of(text.encode(), "a.csv")


def test_settings_may_be_text():
    text = "prompt;max_new_tokens;temperature;do_sample;seed;stop_strings\n"
    text += 'a; 08 ;0,7;TRUE;9007199254740993;.\nb;4.0;;;;"[""x"", ""y""]"'
    first, second = tasks_of(text.encode(), "a.csv")
    assert first.own == {
        "max_new_tokens": 8,
        "temperature": 0.7,
        "do_sample": True,
        "seed": 2**53 + 1,
        "stop_strings": ["."],
    }
    assert second.own == {"max_new_tokens": 4, "stop_strings": ["x", "y"]}
    assert first.kept["max_new_tokens"] == " 08 "


def test_lists_and_objects_may_be_json_text_or_arrows_own():
    chat = [{"role": "user", "content": "a"}]
    tools = [[{"function": {"name": "f", "parameters": {"properties": {key: {"type": "string"}}}}}] for key in "xy"]
    for spell in (json.dumps, lambda value: value):
        tasks = tasks_of(parquet_bytes({"messages": [spell(chat)] * 2, "tools": list(map(spell, tools))}), "a")
        assert [(task.messages, task.tools) for task in tasks] == [(chat, own) for own in tools]


def test_a_template_gets_cells_as_they_were_typed():
    text = b"Zip code,a.b: c!,temperature\n007,1.50,35\n"
    (task,) = tasks_of(text, "a.csv", template='{Zip code} {a.b: c!} {{"t": {temperature}}}')
    assert (task.prompt, task.own) == ('007 1.50 {"t": 35}', {})
    assert prompts_of(b"a,b\n{b},%s", "no suffix", template="{a}{b}") == ["{b}%s"]
    assert prompts_of(b"Hello, you\nWhy?", "a.txt", template="Say {prompt}") == ["Say Hello, you", "Say Why?"]


def test_a_template_spells_other_types_plainly():
    data = parquet_bytes({"d": [date(2024, 1, 2)], "p": [Decimal("1.50")], "l": [["é"]], "n": [None], "i": [7]})
    assert prompts_of(data, "a.parquet", template="{d}|{p}|{l}|{n}|{i}") == ['2024-01-02|1.50|["é"]||7']


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"id,review\n1,a", "a.csv"),
        (b'[{"id": 1, "review": "a"}]', "a.json"),
        (parquet_bytes({"id": [1], "review": ["a"]}), "a.parquet"),
    ],
    ids=["csv", "json", "parquet"],
)
def test_an_unknown_column_is_refused_with_those_that_there_are(data, name):
    with pytest.raises(JobError, match='names the column "reveiw", but the columns are "id", "review"'):
        rows_of(data, name, template="{id}: {reveiw}")


@pytest.mark.parametrize(
    ("template", "reason"), [("{a", "single {"), ("Hello", "names no column"), ('{a} as {"b": 1}', "write {{ and }}")]
)
def test_a_bad_template(template, reason):
    with pytest.raises(JobError, match=reason):
        rows_of(b"a\n1", "a.csv", template=template)


@pytest.mark.parametrize("title", ["review", "review,"])
def test_a_title_may_be_a_columns_name(title):
    assert prompts_of(f"{title}\nid,review\n1,good".encode(), "a.csv", template="{review}") == ["good"]
    assert prompts_of(b"review\nA short, review", "a.csv", template="{review}") == ["A short, review"]


def test_a_cell_that_holds_a_columns_name_makes_no_header():
    with pytest.raises(JobError, match='the columns are "id", "kind", "text"'):
        rows_of(b"id,kind,text\n1,review,a\n2,note,b", "a.csv", template="{review}")
    assert prompts_of(b"Exported,May\nid,review\n1,a", "a.csv", template="{review}") == ["a"]
