"""Tables, templates, constraints and adapters, through the command."""

import csv
import json
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from pyarrow import parquet

from hf_paged import AutoModelForCausalLM, BatchGenerator
from hf_paged.rows.answerer import Answerer
from tests.cli.test_generate import TOKENIZER, stock_answers, texts
from tests.tiny import stock_model, stock_rows

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


def test_a_spreadsheet_gets_stocks_answers(generate):
    Path("in.csv").write_text("Title;;\r\nid;city;max_new_tokens\r\n007;Rome;3\r\n008;=Oslo;\r\n", encoding="utf-8-sig")
    flags = ("--prompts", "in.csv", "--template", "{id} {city}", "--system", "Hi")
    _, err = generate(*flags, "--output", "out.csv")
    generate(*flags, "--output", "out.parquet")
    expected = [
        {"id": number, "city": city, "max_new_tokens": cell}
        | stock_answers(f"<s>[system]Hi</s>[user]{number} {city}</s>[assistant]", max_new_tokens=int(cell or 8))[0]
        for number, city, cell in [("007", "Rome", "3"), ("008", "=Oslo", "")]
    ]
    assert parquet.read_table("out.parquet").to_pylist() == expected
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert first == {name: str(value) for name, value in expected[0].items()}
    assert second["city"] == "'=Oslo"
    assert "the header is on line 2" in err


def test_a_table_has_the_columns_that_any_row_needs(generate):
    generate("--output", "out.csv", rows=[{"prompt": "a"}, {"prompt": "b", "num_beams": 2, "num_return_sequences": 2}])
    with open("out.csv", newline="") as file:
        greedy, beams = csv.DictReader(file)
    assert greedy["beam_score"] == greedy["generated_sequences"] == ""
    assert json.loads(beams["generated_sequences"])[0]["beam_score"] == float(beams["beam_score"])


def test_a_rows_own_system_message_and_limit_win(generate):
    chat = [{"role": "system", "content": "Own"}, {"role": "user", "content": "a"}]
    answers, _ = generate(
        "--system", "Hi", rows=[{"messages": chat, "max_completion_tokens": 2}, {"messages": chat[1:]}]
    )
    assert texts(answers) == texts(
        stock_answers("<s>[system]Own</s>[user]a</s>[assistant]", max_new_tokens=2)
        + stock_answers("<s>[system]Hi</s>[user]a</s>[assistant]")
    )


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--template", "{text}", "--model", "missing"], 'the columns are "prompt"'),
        (["--system", "Hi", "--raw"], "--system needs the chat template"),
        (["--regex", "a", "--choices", "a", "b"], "--regex and --choices cannot be combined"),
        (["--regex", "(", "--model", "missing"], "`--regex` is not valid"),
        (["--json-schema", "missing"], "cannot read --json-schema missing"),
        (["--json-schema", '{"type": "thing"}'], "--json-schema"),
        (["--adapter", "."], "cannot load the adapter"),
        (["--replicas", "2", "--num-shard", "2"], "cannot be combined"),
    ],
)
def test_bad_flags(refusal, flags, reason):
    assert reason in refusal("a", *flags)


def test_a_system_message_needs_a_chat_model(refusal, base_model):
    assert "this model has none" in refusal("a", "--system", "Hi", model=base_model)


def test_each_row_may_have_its_own_constraint(generate, byte_checkpoint):
    rows = [
        {"prompt": "a", "choices": ["not", "these"]},
        {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
        {"prompt": "a", "response_format": {"type": "regex", "value": r"[0-9]{3}"}, "num_beams": 2},
        {"prompt": "a", "response_format": {"type": "json_object"}, "max_new_tokens": 1},
        {"prompt": "a", "response_format": {"type": "text"}},
    ]
    longer = ("--max-new-tokens", "20")
    answers, err = generate(*longer, "--choices", "yes", "no, never", rows=rows, model=byte_checkpoint)
    chosen, filled, digits, cut, free = texts(answers)
    assert chosen in ("yes", "no, never")
    assert answers[0]["choices"] == ["not", "these"]
    assert json.loads(filled) in ({"ok": True}, {"ok": False})
    assert re.fullmatch("[0-9]{3}", digits)
    assert cut == "{"
    assert [answer["finish_reason"] for answer in answers[:4]] == ["eos_token"] * 3 + ["length"]
    assert [free] == texts(generate("a", *longer, model=byte_checkpoint)[0])
    assert "warning" not in err


def test_the_flags_constrain_every_row(generate, byte_checkpoint):
    Path("schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    for flags, pattern in [
        (("--json-schema", "schema.json"), r'\{"ok": ?(true|false)\}'),
        (("--regex", "[a-c]{2}!"), "[a-c]{2}!"),
        (("--choices", "yes,no"), "yes|no"),
    ]:
        answers, _ = generate("a", "b", "--max-new-tokens", "20", *flags, model=byte_checkpoint)
        assert [bool(re.fullmatch(pattern, text)) for text in texts(answers)] == [True, True]


def test_a_bad_constraint_is_named_before_the_model_is_loaded(refusal):
    rows = [{"prompt": "a"}, {"prompt": "a", "response_format": {"type": "regex", "value": "("}}]
    assert "line 2: `response_format` is not valid" in refusal(rows=rows, model="missing")


def test_an_adapter_gives_pefts_answers_and_belongs_to_the_job(generate, refusal):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.5)
    (tuned := get_peft_model(stock_model(), config).eval()).save_pretrained("adapter")
    (expected,) = stock_rows(tuned, TOKENIZER("Hello").input_ids, max_new_tokens=8)
    generate("Hello", "--raw", "--adapter", "adapter", "--output", "out")
    text = json.loads(Path("out").read_text())["generated_text"]
    assert text == TOKENIZER.decode(expected, skip_special_tokens=True) != texts(stock_answers("<s>Hello"))[0]
    assert "--adapter was adapter and is now not set" in refusal("Hello", "b", "--raw", "--output", "out", "--resume")


def test_a_long_input_is_checked_to_its_end_and_answered_a_few_rows_at_a_time(generate, refusal, monkeypatch):
    add, nums_held = Answerer.add, []
    monkeypatch.setattr(Answerer, "add", lambda self, more: add(self, more) or nums_held.append(len(self._running)))
    rows = [{"prompt": "ab"[number % 2], "max_new_tokens": 1 + number % 3} for number in range(300)]
    assert "line 301: " in refusal("--cache-memory", "32KiB", rows=[*rows, {"prompt": "a" * 200}])
    assert not nums_held
    answers, _ = generate("--max-sequences", "4", "--raw", rows=rows[:60])
    assert (
        answers
        == [row | stock_answers(f"<s>{row['prompt']}", max_new_tokens=row["max_new_tokens"])[0] for row in rows[:6]]
        * 10
    )
    assert max(nums_held) == 8


def test_the_example_files(generate, byte_checkpoint):
    examples = Path(__file__).parents[2] / "examples"
    flags = ["--template", "{product}: {review}", "--json-schema", str(examples / "review_schema.json")]
    answers, _ = generate(
        "--prompts", str(examples / "reviews.csv"), *flags, "--max-new-tokens=50", model=byte_checkpoint
    )
    assert [answer["id"] for answer in answers] == ["001", "002", "003", "004"]
    assert all(1 <= json.loads(text)["stars"] <= 5 for text in texts(answers))
    (_, lamp), _ = generate(
        "--prompts", str(examples / "openai_batch.jsonl"), "--max-new-tokens=50", model=byte_checkpoint
    )
    assert lamp["response"]["body"]["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "set_lamp"


def test_an_adapter_of_another_model_is_refused(refusal):
    get_peft_model(stock_model(num_hidden_layers=1), LoraConfig(target_modules=["q_proj"])).save_pretrained("adapter")
    assert "not a plain LoRA for this model" in refusal("a", "--adapter", "adapter")


def test_quantize_gives_the_answers_of_the_quantized_model(generate, chat_model):
    model = AutoModelForCausalLM.from_pretrained(chat_model, quantize="int4")
    (expected,) = stock_rows(model, TOKENIZER("Hello").input_ids, max_new_tokens=8)
    answers = texts(generate("Hello", "--raw", "--quantize", "int4")[0])
    assert answers == [TOKENIZER.decode(expected, skip_special_tokens=True)] != texts(stock_answers("<s>Hello"))
    generator = BatchGenerator(chat_model, quantize="int4", raw=True, max_new_tokens=8)
    assert generator({"prompt": ["Hello"]})["generated_text"] == answers


@pytest.mark.parametrize("name", ["Response Format", "Tools", "System", "Max-Completion-Tokens"])
def test_a_column_named_as_people_write_is_pointed_out(generate, name):
    assert f'"{name}" is copied to the output and has no effect' in generate(rows=[{"prompt": "a", name: "1"}])[1]


def test_parquet_keeps_a_truth_apart_from_numbers(generate):
    generate("--output", "out.parquet", rows=[{"prompt": "a", "x": 1.5}, {"prompt": "a", "x": True}])
    assert parquet.read_table("out.parquet")["x"].to_pylist() == ["1.5", "true"]


def test_a_stray_comma_adds_no_empty_choice(refusal):
    assert "`--choices` must be a list of one or more" in refusal("a", "--choices", ",")
