"""Every reader of a user's text file takes the encodings that it took in 0.1.0."""

import json

import pytest

from hf_paged.bench.serving.datasets import read_conversations
from hf_paged.cli.launch_plan import LaunchPlan
from hf_paged.rows.row import JobError
from tests.rows.reading import rows_of

MARKED = [("\ufeff", f"utf-{name}") for name in ("8", "16-le", "16-be", "32-le", "32-be")]
UNMARKED = [("", f"utf-{name}") for name in ("8", "16-le", "16-be")]
# The low byte of 一 is zero, so its little-endian form looks like a big-endian N.
TEXTS = ["a", "Grüße", "“Quoted” text", "你好 means hello", "一 is one", "😀 smile", "\x1b[0m", "$$$ %% ^^"]


@pytest.mark.parametrize(("mark", "encoding"), MARKED + UNMARKED)
def test_prompts(mark, encoding):
    for text in TEXTS:
        for end in ("", "\n", "\r\n"):
            assert rows_of((mark + text + end).encode(encoding), "a") == [{"prompt": text}]


@pytest.mark.parametrize(("mark", "encoding"), [*MARKED, *UNMARKED, ("", "utf-32-le"), ("", "utf-32-be")])
def test_datasets(tmp_path, mark, encoding):
    for text in [*TEXTS, "很长" * 500]:
        record = json.dumps({"instruction": text, "output": "b"}, ensure_ascii=False)
        (tmp_path / "data").write_bytes((mark + record).encode(encoding))
        assert read_conversations(tmp_path / "data") == [[(text, "b")]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chat_templates(tmp_path, encoding):
    (path := tmp_path / "config.json").write_text('{"chat_template": "Grüße"}', encoding=encoding)
    assert LaunchPlan({"model_id": "any", "tokenizer_config_path": str(path)}).chat_template == "Grüße"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ("a\nGrüße\n".encode("cp1252"), "0xfc is not valid utf-8"),
        (b"\xef\xbb\xbfa\n\xfc", "0xfc is not valid utf-8"),
        ("a\nb".encode("utf-16")[:-1], "not valid utf-16"),
    ],
)
def test_other_bytes_are_refused_by_their_line(data, reason):
    with pytest.raises(JobError, match=f"line 2: .*{reason}"):
        rows_of(data, "a")
