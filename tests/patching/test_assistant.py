"""`assistant_model` on the engine."""

import copy
import gc
import weakref

import pytest
import torch
from transformers import LlamaForCausalLM

import hf_paged
from tests.recorder import Recorder
from tests.tiny import assert_matches_stock, left_padded, model_pair, random_prompts, served, stock_model, stock_rows
from tests.word_tokenizer import word_tokenizer

PROMPTS = random_prompts(3, 21, 12)
LONG = {"max_new_tokens": 40, "min_new_tokens": 40}


def assistant_for(model, noise=0.02, num_tokens=4):
    """A copy that agrees with the model most of the time."""
    assistant, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for parameter in assistant.parameters():
        parameter.data += noise * torch.randn(parameter.shape, generator=generator)
    assistant.generation_config.num_assistant_tokens = num_tokens
    assistant.generation_config.assistant_confidence_threshold = 0
    return assistant


def assert_assisted(stock, paged, assistant, prompts=PROMPTS, **settings):
    text = served(paged, **left_padded(prompts), **LONG, **settings, assistant_model=assistant)
    assert text[:, -40:].tolist() == [stock_rows(stock, prompt, **LONG, **settings)[0] for prompt in prompts]


@pytest.mark.parametrize(
    "kind", ["llama-gqa", "gpt2", "olmo2", "mistral-window", "llama-dynamic-rope", "phi3-longrope", "mixtral"]
)
def test_a_batch_gets_stocks_tokens_in_fewer_steps(kind):
    stock, paged = model_pair(kind, block_size=4, speculation="off")
    assert_assisted(stock, paged, assistant_for(stock))
    stats = paged.engine.stats()
    assert stats.steps < 36
    assert stats.computed_tokens > sum(map(len, PROMPTS)) + 3 * 39  # Some drafts failed.


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "top_p": 0.9, "temperature": 0.8}])
def test_a_perfect_assistant_is_always_right_and_a_seed_keeps_its_tokens(settings):
    stock, paged = model_pair(block_size=4, max_batch_tokens=36)
    torch.manual_seed(0)
    text = served(paged, **left_padded(PROMPTS), **LONG, **settings, assistant_model=assistant_for(stock, noise=0))
    assert paged.engine.stats().steps == 1 + 8
    torch.manual_seed(0)
    assert torch.equal(text, served(paged, **left_padded(PROMPTS), **LONG, **settings))


def test_the_assistant_runs_the_batch_together_and_reads_each_prompt_once():
    stock, paged = model_pair(max_batch_tokens=24)
    assistant, lengths = assistant_for(stock), []
    assistant.model.norm.register_forward_hook(lambda _, __, output: lengths.append(output.shape[1]))
    assert_assisted(stock, paged, assistant)
    stats = paged.engine.stats()
    assert max(lengths) <= 24
    assert len(lengths) <= 4 * stats.steps
    assert sum(lengths) <= stats.computed_tokens


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_a_small_pool(preemption):
    stock, paged = model_pair(block_size=4, num_blocks=16, max_batch_tokens=8, preemption=preemption)
    assert_assisted(stock, paged, assistant_for(stock), PROMPTS + PROMPTS[1:2], repetition_penalty=1.2)
    assert paged.engine.stats().preemptions > 0


def test_an_assistant_of_another_kind_with_few_positions_or_broken_weights():
    stock, paged = model_pair()
    other = assistant_for(stock_model("gpt2", max_position_embeddings=30))
    assert_assisted(stock, paged, other)
    other.lm_head.weight.data.fill_(torch.nan)
    assert_assisted(stock, paged, other)


def test_a_draft_ends_when_the_assistant_is_unsure():
    stock, paged = model_pair()
    assistant = assistant_for(stock, noise=0)
    served(paged, **left_padded(PROMPTS), **LONG, assistant_model=assistant, assistant_confidence_threshold=1.0)
    assert paged.engine.stats().steps == 1 + 20


def test_a_streamer_gets_rows_of_tokens():
    stock, paged = model_pair()
    streamer, assistant = Recorder(), assistant_for(stock, noise=0)
    text = served(paged, **left_padded(PROMPTS[:1]), **LONG, assistant_model=assistant, streamer=streamer)
    assert [token_id for (row,) in streamer.seen[:-1] for token_id in row] == text[0].tolist()
    assert len(streamer.seen[2][0]) == 5


def test_a_pipelines_inputs_share_the_assistants_batch():
    stock, paged = model_pair()
    pipe = hf_paged.pipeline("text-generation", model=paged, tokenizer=word_tokenizer())
    texts, settings = ["Hello world", "say maybe", "w30 w40 w50"], LONG | {"do_sample": False}
    answers = pipe(texts, **settings, assistant_model=assistant_for(stock, noise=0))
    assert (paged.engine.stats().steps, paged.engine.stats().fallbacks) == (9, 0)
    assert answers == pipe(texts, **settings)


def test_the_assistant_stays_its_owners():
    stock, paged = model_pair(frozen_weights=True)
    assistant = assistant_for(stock)
    assert_assisted(stock, paged, assistant)
    assert paged.engine.snapshot_of_assistant(assistant).runner.cache.nbytes == 0
    assert hf_paged.explain(paged, assistant_model=assistant).path == "fused"
    assert type(hf_paged.unpatch(assistant)) is LlamaForCausalLM
    assert_assisted(stock, paged, hf_paged.patch(assistant))
    assert_matches_stock(hf_paged.unpatch(copy.deepcopy(assistant)), assistant, PROMPTS, max_new_tokens=3)
    reference = weakref.ref(assistant)
    del assistant
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("cause", "make_settings"),
    [
        ("another tokenizer", lambda: {
            "assistant_model": stock_model(vocab_size=90), "tokenizer": word_tokenizer(),
            "assistant_tokenizer": word_tokenizer(),
        }),
        ("recurrent state", lambda: {"assistant_model": stock_model("lfm2")}),
        ("in the assistant_model, dropout is live", lambda: {"assistant_model": stock_model("opt").train()}),
        ("one row", lambda: {"assistant_model": stock_model(), "streamer": Recorder(), **left_padded(PROMPTS)}),
    ],
)  # fmt: skip
def test_what_is_left_to_stock(cause, make_settings):
    explanation = hf_paged.explain(model_pair()[1], **make_settings())
    assert explanation.path == "stock"
    assert cause in explanation.reasons[0]
