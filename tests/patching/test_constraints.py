"""`json_schema`, `regex` and `choices`. The right answer is stock's, held to the same texts by a plain trie."""

import copy
import gc
import itertools
import json
import re
import subprocess
import sys
import weakref

import pytest
import torch
from pydantic import BaseModel, Field
from tokenizers import Tokenizer, models
from transformers import LogitsProcessorList, PreTrainedTokenizerFast

import hf_paged
from hf_paged import PagedConfig, Request
from tests.server.byte_model import TOKENIZER, byte_model, byte_tokenizer
from tests.tiny import EOS, left_padded, served, stock_rows, token_ids, until_eos

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
PROMPTS = [TOKENIZER(text).input_ids for text in ("one", "a longer one", "three", "4")]
DIGITS = ["".join(run) for size in (3, 4) for run in itertools.product("0123", repeat=size)]
CHOICES = ["x", "xyzzy", "zz", "yxy", "zyx9"]
# For each prompt: its constraint, and all the texts that fit. None of them can be cut into tokens in two ways.
CASES = [
    ({"regex": "[0-3]{3,4}"}, DIGITS),
    ({"choices": CHOICES}, CHOICES),
    ({}, None),
    ({"json_schema": {"type": "integer", "minimum": 95, "maximum": 130}}, [str(n) for n in range(95, 131)]),
]
PER_PROMPT = {name: [case.get(name) for case, _ in CASES] for name in ("json_schema", "regex", "choices")}
WORD_PIECES = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2})))
SETTINGS = {
    "greedy": {},
    "penalty": {"repetition_penalty": 1.5},
    "processor": {"sequence_bias": [[TOKENIZER("2").input_ids[1:], 3.0]]},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "wide beams": {"num_beams": 20},
}


class Person(BaseModel):
    name: str = Field(max_length=6)
    age: int = Field(ge=0, le=120)
    is_here: bool


@pytest.fixture(scope="module")
def stock():
    return byte_model()


@pytest.fixture(scope="module")
def paged(stock):
    return patched(stock)


def patched(stock, **config):
    return hf_paged.patch(copy.deepcopy(stock), PagedConfig(**config))


def ask(prompt=PROMPTS[0], **fields):
    return Request(prompt, tokenizer=TOKENIZER, **{"max_new_tokens": 80} | fields)


def only(texts, prompt):
    """Stock's arguments that allow just these texts."""
    rows = [[*TOKENIZER(text, add_special_tokens=False).input_ids, EOS] for text in texts or ()]

    def allowed(_, tokens):
        new = tokens[len(prompt) :].tolist()
        return [row[len(new)] for row in rows if row[: len(new)] == new and len(row) > len(new)] or [EOS]

    return {"prefix_allowed_tokens_fn": allowed} if texts else {}


def expected_rows(stock, **settings):
    pairs = zip(PROMPTS, CASES, strict=True)
    return [row for prompt, (_, texts) in pairs for row in stock_rows(stock, prompt, **settings, **only(texts, prompt))]


def new_rows(sequences):
    return [until_eos(row) for row in sequences[:, max(map(len, PROMPTS)) :].tolist()]


@pytest.mark.parametrize("kind", SETTINGS)
def test_each_row_follows_its_own_constraint(stock, paged, kind):
    settings = SETTINGS[kind] | {"max_new_tokens": 8}
    expected = expected_rows(stock, **settings)
    requests = [ask(prompt, **case, **settings) for prompt, (case, _) in zip(PROMPTS, CASES, strict=True)]
    assert token_ids(paged.engine.generate(requests)) == expected
    arguments = left_padded(PROMPTS) | PER_PROMPT | settings | {"tokenizer": TOKENIZER}
    assert new_rows(served(paged, **arguments)) == expected
    if kind != "penalty":
        in_lockstep = LogitsProcessorList([lambda _, scores: scores])
        assert new_rows(served(paged, **arguments, logits_processor=in_lockstep)) == expected


@pytest.mark.parametrize("kind", ["greedy", "beams"])
def test_a_fallback_honours_the_constraints(stock, kind):
    paged, settings = patched(stock), SETTINGS[kind] | {"max_new_tokens": 8}
    with pytest.warns(UserWarning, match="falls back"):
        outputs = paged.generate(
            **left_padded(PROMPTS), **PER_PROMPT, **settings, tokenizer=TOKENIZER, output_attentions=True
        )
    assert new_rows(outputs) == expected_rows(stock, **settings)
    assert paged.engine.stats().steps == 0


@pytest.mark.filterwarnings("ignore:hf_paged falls back")
@pytest.mark.parametrize("drafts", [{"prompt_lookup_num_tokens": 3}, {"assistant_model": byte_model(seed=1)}])
@pytest.mark.parametrize("output_attentions", [False, True])
def test_drafts_change_nothing(stock, paged, drafts, output_attentions):
    prompt = TOKENIZER("0123 0123 3210 01").input_ids
    outputs = paged.generate(
        **left_padded([prompt]), regex="[0-3]{3,4}", tokenizer=TOKENIZER, output_attentions=output_attentions, **drafts
    )
    assert outputs[:, len(prompt) :].tolist() == stock_rows(stock, prompt, **only(DIGITS, prompt))


def test_a_loop_that_cannot_be_constrained_raises(stock):
    class OwnLoop(type(stock)):
        def generate(self, input_ids, **_):
            return input_ids

    arguments = left_padded(PROMPTS[:1]) | {"choices": ["a"], "tokenizer": TOKENIZER}
    with pytest.raises(ValueError, match=r"`choices` cannot be honoured.*own generate"):
        hf_paged.patch(OwnLoop(stock.config).eval()).generate(**arguments)
    with pytest.raises(ValueError, match=r"`choices` cannot be honoured.*custom_generate"):
        patched(stock).generate(**arguments, custom_generate=lambda *_, **__: None)


@pytest.mark.parametrize("sampling", [{"top_k": 2}, {"top_k": 0, "top_p": 0.9}, {"typical_p": 0.5}, {"num_beams": 4}])
def test_samples_fit_a_pydantic_class(paged, sampling):
    request = ask(json_schema=Person, do_sample=True, seed=0, num_return_sequences=4, max_new_tokens=120, **sampling)
    (result,) = paged.engine.generate([request])
    assert {output.finish_reason for output in result.outputs} == {"eos_token"}
    assert len({output.text for output in result.outputs}) > 1
    for output in result.outputs:
        Person.model_validate_json(output.text)
        assert list(json.loads(output.text)) == ["name", "age", "is_here"]


def test_sampling_is_renormalized_over_what_is_allowed(stock, paged):
    (result,) = paged.engine.generate([ask(regex="[0-3]", do_sample=True, num_return_sequences=8, logprobs=True)])
    logits = stock(torch.tensor(PROMPTS[:1])).logits[0, -1, TOKENIZER.convert_tokens_to_ids(list("0123"))]
    for output in result.outputs:
        assert output.logprobs == pytest.approx([logits.log_softmax(0)[int(output.text)].item(), 0], abs=1e-5)


@pytest.mark.parametrize("config", [{"num_blocks": 30, "block_size": 4, "swap_blocks": n} for n in (0, 64)])
def test_preemption_changes_nothing(stock, paged, config):
    requests = [ask(regex="[a-f]{30}", do_sample=True, seed=seed, max_new_tokens=31) for seed in range(5)]
    requests.append(ask(regex="[a-f]{20}", num_beams=3, max_new_tokens=21))
    small = patched(stock, **config)
    assert small.engine.generate(requests)[:5] == paged.engine.generate(requests)[:5]
    assert token_ids(small.engine.generate(requests)) == token_ids(paged.engine.generate(requests))
    assert small.engine.stats().preemptions > 0


def test_forced_text_is_guessed_ahead(stock):
    guessing, plain = patched(stock), patched(stock, speculation="off")
    request = ask(json_schema=Person, do_sample=True, seed=3)
    assert token_ids(guessing.engine.generate([request])) == token_ids(plain.engine.generate([request]))
    assert guessing.engine.stats().steps <= plain.engine.stats().steps - 10


@pytest.mark.parametrize("early_stopping", [False, True])
def test_beams_outnumber_the_choices(paged, early_stopping):
    request = ask(choices=["x", "z" * 9], num_beams=4, num_return_sequences=3, early_stopping=early_stopping)
    steps = paged.engine.stats().steps
    (result,) = paged.engine.generate([request])
    best, other, repeat = result.outputs
    assert {best.text, other.text} == {"x", "z" * 9}
    assert (repeat, other.finish_reason) == (other, "eos_token")
    assert paged.engine.stats().steps - steps == 10


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"max_new_tokens": 4}, "length"),
        ({"max_new_tokens": 4, "forced_eos_token_id": EOS}, "length"),
        ({"stop_strings": ["34"]}, "stop_sequence"),
        ({"eos_token_id": [EOS, TOKENIZER.convert_tokens_to_ids("4")]}, "stop_sequence"),
        ({}, "eos_token"),
    ],
)
def test_an_answer_that_is_cut_short_says_so(paged, settings, reason, beams):
    (result,) = paged.engine.generate([ask(regex="123456", num_beams=beams, **settings)])
    assert result.outputs[0].finish_reason == reason
    assert (result.outputs[0].text == "123456") == (reason == "eos_token")


@pytest.mark.filterwarnings("ignore:hf_paged falls back")
@pytest.mark.parametrize("output_attentions", [False, True])
def test_generate_warns_of_a_cut_and_raises_at_a_dead_end(paged, output_attentions):
    arguments = left_padded(PROMPTS[:1]) | {"tokenizer": TOKENIZER, "output_attentions": output_attentions}
    with pytest.warns(UserWarning, match="cut short"):
        paged.generate(**arguments, regex="123456", max_new_tokens=3)
    with pytest.raises(ValueError, match="no token that the constraint allows"):
        paged.generate(**arguments, regex="1111", no_repeat_ngram_size=2, max_new_tokens=9)


@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"num_beams": 2}])
def test_a_dead_end_fails_alone(paged, settings):
    with pytest.raises(ValueError, match="no token that the constraint allows") as caught:
        paged.engine.generate([ask(choices=["x"], min_new_tokens=5, **settings), ask(choices=["y"])])
    assert caught.value.results[1].outputs[0].text == "y"
    assert paged.engine.stats().blocks_used == 0


def test_a_front_end_may_pass_lark(paged):
    assert paged.engine.generate([ask(grammar='start: "a" rest\nrest: "bc"')])[0].outputs[0].text == "abc"


def test_choices_are_literal(paged):
    choices = ["", "a.*", '"\\\n\x7f', "é😀", " Hello world"]
    results = paged.engine.generate([ask(choices=[choice]) for choice in choices])
    assert [result.outputs[0].text for result in results] == choices
    many = [f"label {n}" for n in range(5000)]
    assert paged.engine.generate([ask(choices=many)])[0].outputs[0].text in many


@pytest.mark.parametrize(
    ("fields", "mention"),
    [
        ({"regex": "("}, "`regex` is not valid"),
        ({"regex": "\ud800"}, "`regex` is not valid"),
        ({"regex": 3}, "must be a string"),
        ({"choices": []}, "one or more strings"),
        ({"choices": "ab"}, "one or more strings"),
        ({"choices": ["a"], "regex": "a"}, "cannot be combined"),
        ({"json_schema": "{"}, "not a JSON schema"),
        ({"json_schema": int}, "not a JSON schema"),
        ({"json_schema": {"not": {"type": "string"}}}, '"not"'),
        ({"regex": "a", "tokenizer": None}, "tokenizer=tokenizer"),
        ({"regex": "a", "tokenizer": WORD_PIECES}, "byte-level"),
        ({"regex": "a", "eos_token_id": None}, "EOS"),
    ],
)
def test_a_bad_constraint_is_refused_before_any_work(paged, fields, mention):
    steps = paged.engine.stats().steps
    with pytest.raises(ValueError, match=f"(?s)request 1: .*{mention}"):
        paged.engine.generate([ask(), Request(PROMPTS[0], **{"tokenizer": TOKENIZER} | fields)])
    with pytest.raises(ValueError, match=mention):
        paged.generate(**left_padded(PROMPTS[:1]), **{"tokenizer": TOKENIZER} | fields)
    assert paged.engine.stats().steps == steps


def test_a_list_must_have_one_entry_for_each_prompt(paged):
    with pytest.raises(ValueError, match="2 entries for 4 prompt"):
        paged.generate(**left_padded(PROMPTS), regex=["a", "b"], tokenizer=TOKENIZER)


@pytest.mark.parametrize("options", [{}, {"logits_processor": [lambda _, scores: scores], "batch_size": 2}])
def test_the_pipeline(stock, options):
    tokenizer = byte_tokenizer()
    tokenizer.padding_side = "left"
    pipe = hf_paged.pipeline("text-generation", copy.deepcopy(stock), tokenizer=tokenizer, return_full_text=False)
    texts, patterns = ["a", "bb", "c"], ["[0-9]{3} \\.", "x+?y", "Hello"]
    assert pipe("a", choices=["just so"])[0]["generated_text"] == "just so"
    assert [row[0]["generated_text"] for row in pipe(texts, choices=["same"], **options)] == ["same"] * 3
    for inputs in (texts, (text for text in texts)):
        answers = pipe(inputs, regex=patterns, sequence_bias=[[tokenizer("y").input_ids[1:], 9.0]], **options)
        assert all(
            re.fullmatch(*pair) for pair in zip(patterns, [a[0]["generated_text"] for a in answers], strict=True)
        )
    with pytest.raises(ValueError, match="2 entries for 3 prompt"):
        pipe(texts, regex=patterns[:2], **options)
    assert pipe.model.engine.stats().fallbacks == 0


def test_a_tokenizer_that_has_truncated_still_serves_and_is_not_kept(paged):
    tokenizer = byte_tokenizer()
    tokenizer(["some text"], truncation=True, max_length=2, padding="max_length")
    (result,) = paged.engine.generate([Request(PROMPTS[0], tokenizer=tokenizer, choices=["12 the end"])])
    assert result.outputs[0].text == "12 the end"
    kept = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert kept() is None


@pytest.mark.slow
def test_llguidance_is_imported_only_when_needed():
    program = "import sys, hf_paged; hf_paged.pipeline; sys.exit('llguidance' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("text", ["<think>a", "a</s>b"])
def test_text_that_is_also_a_marker_is_spelled(text):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>"])
    engine = patched(byte_model(vocab_size=len(tokenizer))).engine
    forms = [{"regex": text}, {"choices": [text]}, {"json_schema": {"const": text}}]
    results = engine.generate([Request(PROMPTS[0], tokenizer=tokenizer, max_new_tokens=20, **form) for form in forms])
    answers = [(result.outputs[0].text, result.outputs[0].finish_reason) for result in results]
    assert answers == [(each, "eos_token") for each in (text, text, json.dumps(text))]


@pytest.mark.parametrize(
    ("schema", "advice"),
    [({"name": "n", "schema": {"type": "null"}}, "under it"), ('{"title": "t", "age": "int"}', "'age'.*properties")],
)
def test_an_object_that_would_allow_any_json_is_refused(paged, schema, advice):
    with pytest.raises(ValueError, match=f"any JSON.*{advice}"):
        paged.engine.generate([ask(json_schema=schema)])


def test_a_constraint_in_a_generation_config_is_pointed_out(paged):
    config = hf_paged.GenerationConfig(regex="a", max_new_tokens=1)
    with pytest.warns(UserWarning, match="`regex` has no effect in a GenerationConfig"):
        paged.generate(torch.tensor(PROMPTS[:1]), generation_config=config, tokenizer=TOKENIZER)


def test_a_generator_with_more_prompts_than_constraints(paged):
    pipe = hf_paged.pipeline("text-generation", paged, tokenizer=byte_tokenizer())
    with pytest.raises(ValueError, match="1 entries for 2 prompt"):
        list(pipe((text for text in "ab"), choices=[["x"]], max_new_tokens=3))
