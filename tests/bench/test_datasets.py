import json

import pytest

from hf_paged.bench.serving.datasets import read_conversations, with_conversations
from hf_paged.bench.serving.errors import SetupError
from hf_paged.bench.serving.workloads import WORKLOADS

TURNS = [("system", "be brief"), ("human", "a b"), ("gpt", "c d é"), (" Human ", "f"), ("gpt", "g h"), ("human", "i")]
RECORDS = [
    {"conversations": [{"from": who, "value": text} for who, text in TURNS]},
    {"messages": [{"role": "user", "content": "j\u2028k"}, {"role": "assistant", "content": "l"}]},
    {"instruction": "m", "input": "n", "output": "o p q r s t"},
    {"instruction": "unanswered", "output": ""},
]
ROUNDS = [[("a b", "c d é"), ("f", "g h")], [("j\u2028k", "l")], [("m\n\nn", "o p q r s t")]]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def count_words(texts, **_):
    return {"input_ids": [[ord(word[0]) for word in text.encode().decode().split()] for text in texts]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [json.dumps(RECORDS, indent=1), "\n".join(LINES), "\r\n\r\n".join(["", *LINES, ""])])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (path := tmp_path / "data").write_bytes(text.encode(encoding))
    assert read_conversations(path) == ROUNDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "no prompt with an answer"),
        (b'{"instruction": "a", "output": "b"}\n{"instruction": ', "not JSON at line 2"),
        (b'[{"instruction": "a", "output": "b"}, {"text": "c"}]', "record 2"),
        (b'[{"instruction": "a", "output": 3}]', "record 1"),
        (b'{"conversations": [{"from": "me", "value": "a"}]}', "record 1 .* a turn from 'me'"),
        (b"[3]", "record 1"),
        (b'{"instruction": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "data").write_bytes(content)
    with pytest.raises(SetupError, match=message):
        read_conversations(tmp_path / "data")


@pytest.mark.parametrize(
    ("name", "expected", "num_dropped"),
    [("sharegpt", [("ab", 3), ("f", 2), ("jk", 1)], 1), ("chatbot", [("ab", 3), ("jk", 1)], 2)],
)
def test_each_round_that_fits_becomes_a_request(name, expected, num_dropped):
    workload, dropped = with_conversations(WORKLOADS[name], ROUNDS, count_words, 7, seed=0)
    arrivals = workload.arrivals(len(expected), 1, 7, seed=0)
    assert sorted(("".join(map(chr, each.prompt)), each.output_len) for each in arrivals) == expected
    assert dropped == num_dropped


def test_half_a_surrogate_pair_does_not_reach_the_tokenizer():
    workload, _ = with_conversations(WORKLOADS["alpaca"], [[("a \ud83d", "b")]], count_words, 9, seed=0)
    assert workload.mean_prompt == 2


def test_a_dataset_with_nothing_short_enough_is_refused():
    with pytest.raises(SetupError, match="raise --max-length"):
        with_conversations(WORKLOADS["alpaca"], ROUNDS, count_words, 2, seed=0)
