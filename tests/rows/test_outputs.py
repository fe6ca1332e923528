"""Writing and resuming each form of output, with a stand-in for the model."""

import csv
import json
from collections import deque
from datetime import datetime
from random import Random

import pyarrow as pa
import pytest
from pyarrow import parquet

from hf_paged.rows import ordering
from hf_paged.rows.answer import Answer
from hf_paged.rows.job import Job
from hf_paged.rows.ordering import Findings, in_order
from hf_paged.rows.reading.source import open_source
from hf_paged.rows.row import JobError, RowFailed
from hf_paged.rows.settings import flag_name
from hf_paged.rows.task import Instructions
from hf_paged.rows.writing.parquet_file import ParquetFile

ROWS = [
    {"id": "007", "prompt": 'a, "b"\r\nü', "n": 1, "tags": ["x"]},
    {"id": 8, "prompt": "=1+1", "n": float("nan"), "odd": {}},
    {"id": "-9", "prompt": "c", "tags": []},
]
NAMES = ["out.csv", "out.tsv", "out.parquet", "out.jsonl"]


class Echo:
    """Answers a prompt with itself."""

    capacity, dtype, backend = 4, "float32", "none"

    def __init__(self, failing=None):
        self.held, self.failing, self.num_added = deque(), failing, 0

    def check(self, tasks):
        pass

    def findings(self):
        return Findings([], ["generated_text", "prompt_tokens"])

    def room(self):
        return ordering.room_in(self.capacity, len(self.held))

    def add(self, tasks):
        self.held += tasks
        self.num_added += len(tasks)

    def next_done(self):
        number, task = self.held.popleft()
        if task.prompt == self.failing:
            return number, RowFailed("no luck")
        return number, Answer({"generated_text": task.prompt, "prompt_tokens": 1}, 1, 1)


@pytest.fixture
def run(tmp_path):
    """Returns how many rows it answered."""

    def run(name, rows=ROWS, source=None, resume=False, overwrite=False, failing=None):
        if source is None:
            (source := tmp_path / "in.json").write_text(json.dumps(rows))
        with open_source(str(source)) as opened:
            job = Job(opened, Instructions.of({}, flag_name), tmp_path / name, {}, overwrite, resume)
            workers = Echo(failing)
            job.answer(workers, print) if job.num_left else job.finish()
        return workers.num_added

    return run


def cells_of(path, delimiter=","):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=delimiter))


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_a_table_has_every_rows_columns(run, tmp_path, name, delimiter):
    run(name)
    assert cells_of(tmp_path / name, delimiter) == [
        ["id", "prompt", "n", "tags", "odd", "generated_text", "prompt_tokens"],
        ["007", 'a, "b"\r\nü', "1", '["x"]', "", 'a, "b"\r\nü', "1"],
        ["8", "'=1+1", "NaN", "", "{}", "'=1+1", "1"],
        ["-9", "c", "", "[]", "", "c", "1"],
    ]


def test_no_text_becomes_a_formula(run, tmp_path):
    formulas, others = ["=A1", " =A1", "+A1", "-2+A1", "@SUM(1)", "\t=A1", "- a"], ["-1.5", "+49", "a=b", "-"]
    run("out.csv", [{"prompt": text, "=name": 1} for text in formulas + others])
    header, *rows = cells_of(tmp_path / "out.csv")
    assert header[1] == "'=name"
    assert [row[2] for row in rows] == [f"'{text}" for text in formulas] + others


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_table_has_a_byte_order_mark_if_its_input_had(run, tmp_path, encoding):
    (source := tmp_path / "in.csv").write_text("prompt\nü\n", encoding=encoding)
    run("out.csv", source=source)
    assert (tmp_path / "out.csv").read_bytes() == "prompt,generated_text,prompt_tokens\r\nü,ü,1\r\n".encode(encoding)
    assert run("out.csv", source=source, resume=True) == 0


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_file_that_is_cut_at_any_byte_is_finished(run, tmp_path, name):
    run(name)
    whole = (tmp_path / name).read_bytes()
    nums_answered = []
    for size in range(len(whole) + 1):
        (tmp_path / name).write_bytes(whole[:size])
        nums_answered.append(run(name, resume=True))
        assert (tmp_path / name).read_bytes() == whole
    assert list(dict.fromkeys(nums_answered)) == [3, 2, 1, 0]


@pytest.mark.parametrize("name", NAMES)
def test_other_prompts_and_other_files_are_refused(run, tmp_path, name):
    run(name)
    before = (tmp_path / name).read_bytes()
    for rows in (ROWS[:2], [ROWS[0], ROWS[1] | {"prompt": "other"}, ROWS[2]], [ROWS[0] | {"new": 1}, *ROWS[1:]]):
        with pytest.raises(JobError, match="cannot resume"):
            run(name, rows, resume=True)
    with pytest.raises(JobError, match="--overwrite"):
        run(name)
    assert (tmp_path / name).read_bytes() == before
    (tmp_path / name).write_text("precious")
    with pytest.raises(JobError, match=r"cannot resume|as Parquet"):
        run(name, resume=True)
    assert (tmp_path / name).read_text() == "precious"


def test_damage_in_the_middle_does_not_cost_the_rows_after_it(run, tmp_path):
    run("out.csv")
    (tmp_path / "out.csv").write_bytes(damaged := (tmp_path / "out.csv").read_bytes().replace(b'",1\r', b'"x,1\r'))
    with pytest.raises(JobError, match="line 2 is not the answer"):
        run("out.csv", resume=True)
    assert (tmp_path / "out.csv").read_bytes() == damaged


@pytest.mark.parametrize("name", NAMES)
def test_a_failed_or_a_lengthened_job_goes_on(run, tmp_path, name):
    rows = [*ROWS, {"prompt": "d"}]
    run(f"whole.{name}", rows)
    with pytest.raises(JobError, match=r"no luck.*--resume"):
        run(name, failing="c")
    assert [run(name, resume=True), run(name, rows, resume=True), run(name, rows, resume=True)] == [1, 1, 0]
    assert (tmp_path / name).read_bytes() == (tmp_path / f"whole.{name}").read_bytes()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(("failing", "num_left"), [("c", 1), (None, 0)])
def test_parquets_answers_outlive_a_kill(run, tmp_path, monkeypatch, failing, num_left):
    with monkeypatch.context() as patch:
        patch.setattr(ParquetFile, "_publish", lambda self: exit(9))
        with pytest.raises(SystemExit):
            run("out.parquet", failing=failing)
    with pytest.raises(JobError, match="has been begun"):
        run("out.parquet")
    assert run("out.parquet", resume=True) == num_left
    assert parquet.read_table(tmp_path / "out.parquet")["generated_text"].to_pylist() == [row["prompt"] for row in ROWS]


def test_parquet_gets_the_types_that_fit(run, tmp_path):
    run("out.parquet")
    table = parquet.read_table(tmp_path / "out.parquet")
    assert table.schema.field("n").type == pa.float64()
    assert table.select(["id", "prompt", "tags", "odd", "prompt_tokens"]).to_pydict() == {
        "id": ["007", "8", "-9"],
        "prompt": [row["prompt"] for row in ROWS],
        "tags": [["x"], None, []],
        "odd": [None, "{}", None],
        "prompt_tokens": [1, 1, 1],
    }


@pytest.mark.parametrize("name", NAMES)
def test_parquets_own_types_are_kept_or_spelled(run, tmp_path, name):
    columns = {"at": pa.array([datetime(2024, 1, 2, 3), None], pa.timestamp("ns")), "raw": [b"\xff", b""]}
    given = pa.table(columns | {"n": pa.array([1, 2], pa.int8()), "prompt": pa.array(["a", "b"]).dictionary_encode()})
    parquet.write_table(given, source := tmp_path / "in.parquet")
    run(name, source=source)
    assert run(name, source=source, resume=True) == 0
    if name == "out.parquet":
        assert parquet.read_table(tmp_path / name).select(given.column_names).equals(given)
    else:
        assert all(text in (tmp_path / name).read_text() for text in ("2024-01-02 03:00:00", "/w=="))


def test_rows_come_in_order_and_few_are_held():
    """The first row is the slowest, and the others end in any order."""

    class Unruly(Echo):
        def next_done(self):
            self.held.rotate(random.randrange(4))
            if self.held[0][0] == 0:
                self.held.rotate()
            return super().next_done()

    random, workers = Random(0), Unruly()
    tasks = (type("Task", (), {"prompt": number}) for number in range(1000))
    leads = [workers.num_added - count for count, _ in enumerate(in_order(tasks, workers))]
    assert max(leads) == leads[0] == 32 * workers.capacity
    tasks = (type("Task", (), {"prompt": number}) for number in range(1000))
    assert [answer.fields["generated_text"] for _, answer in in_order(tasks, Unruly())] == list(range(1000))
