"""Each native parameter, against stock transformers where it has the same."""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast, WatermarkingConfig

import hf_paged
from tests.server.byte_model import CONTEXT, TOKENIZER, byte_model, saying, stock_ids
from tests.server.live import serving

PROMPT = "Hello world, the cache will hold two blocks of this prompt."


def ids_of(reply):
    return [token["id"] for token in reply["details"]["tokens"]]


def stock_logprobs(stock, token_ids):
    with torch.no_grad():
        return stock(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def test_details_are_stocks_on_a_cache_hit_too(server, stock):
    prompt = TOKENIZER(PROMPT).input_ids
    for _ in range(2):
        details = server.generate(PROMPT, max_new_tokens=4, decoder_input_details=True, top_n_tokens=3)["details"]
        listed = details["prefill"] + details["tokens"]
        token_ids = [token["id"] for token in listed]
        assert token_ids == prompt + stock_ids(stock, prompt, max_new_tokens=4)
        logprobs = stock_logprobs(stock, token_ids[:-1])
        expected = logprobs[range(len(logprobs)), token_ids[1:]].tolist()
        assert listed[0]["logprob"] is None
        assert [token["logprob"] for token in listed[1:]] == pytest.approx(expected, abs=1e-4)
        assert "".join(token["text"] for token in details["prefill"]) == f"<s>{PROMPT}"
        for top, row in zip(details["top_tokens"], logprobs[-4:], strict=True):
            assert [token["id"] for token in top] == row.topk(3).indices.tolist()
            assert [token["logprob"] for token in top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
        assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == ("length", 4, None)


def test_streamed_top_tokens_leave_out_the_banned(server):
    first, _ = server.generate_stream(grammar={"type": "regex", "value": "[ab]"}, top_n_tokens=5)
    assert sorted(token["text"] for token in first["top_tokens"]) == ["a", "b"]


def test_the_frequency_penalty_counts_the_prompts_share(server, stock):
    prompt = TOKENIZER("aaab").input_ids
    scores = stock_logprobs(stock, prompt)[-1]
    for token_id in prompt:
        scores[token_id] += 2 / len(prompt)
    (token,) = server.generate("aaab", frequency_penalty=-2, max_new_tokens=1, details=True)["details"]["tokens"]
    assert token["logprob"] == pytest.approx(scores.log_softmax(-1).max().item(), abs=1e-4)
    assert token["logprob"] != pytest.approx(stock_logprobs(stock, prompt)[-1].max().item(), abs=1e-3)


@pytest.mark.parametrize(
    ("parameters", "settings"),
    [
        ({"repetition_penalty": 0.3}, {"repetition_penalty": 0.3}),
        ({"num_beams": 3}, {"num_beams": 3}),
        ({"watermark": True}, {"watermarking_config": WatermarkingConfig(greenlist_ratio=0.5, bias=2.0)}),
    ],
    ids=lambda value: next(iter(value)),
)
def test_equals_stock(server, stock, parameters, settings):
    expected = stock_ids(stock, "aaaaaaaa", max_new_tokens=16, **settings)
    assert expected != stock_ids(stock, "aaaaaaaa", max_new_tokens=16)
    assert ids_of(server.generate("aaaaaaaa", max_new_tokens=16, details=True, **parameters)) == expected
    events = server.generate_stream("aaaaaaaa", max_new_tokens=16, **parameters)
    assert [event["token"]["id"] for event in events] == expected


def test_truncate_keeps_the_end(server, stock):
    long = "x" * 2 * CONTEXT + PROMPT
    expected = stock_ids(stock, [TOKENIZER.bos_token_id, *TOKENIZER(long).input_ids[-6:]], max_new_tokens=5)
    assert ids_of(server.generate(long, truncate=7, max_new_tokens=5, details=True)) == expected


def test_the_reported_seed_brings_a_sample_back(server):
    first, second = (server.generate(do_sample=True, max_new_tokens=12, details=True) for _ in range(2))
    assert ids_of(first) != ids_of(second)
    again = server.generate(do_sample=True, max_new_tokens=12, details=True, seed=first["details"]["seed"])
    assert ids_of(again) == ids_of(first)
    assert (
        server.generate(do_sample=True, max_new_tokens=1, details=True, seed=2**64 - 1)["details"]["seed"] == 2**64 - 1
    )


@pytest.mark.parametrize(
    "parameters", [{"do_sample": True}, {"temperature": 0.7}, {"top_k": 3}, {"top_p": 0.5}, {"typical_p": 0.5}]
)
def test_sampling_settings_switch_it_on_and_shape_it(server, stock, parameters):
    details = server.generate(PROMPT, max_new_tokens=1, details=True, seed=1, **parameters)["details"]
    settings = {"do_sample": True, "top_k": 0, "return_dict_in_generate": True, "output_scores": True} | parameters
    scores = stock.generate(**TOKENIZER(PROMPT, return_tensors="pt"), max_new_tokens=1, **settings).scores[0][0]
    (token,) = details["tokens"]
    assert details["seed"] == 1
    assert token["logprob"] == pytest.approx(scores.log_softmax(-1)[token["id"]].item(), abs=1e-4)


def test_an_extreme_temperature_is_greedy(server):
    assert server.generate(temperature=1e-300, max_new_tokens=5) == server.generate(max_new_tokens=5)


def test_no_parameters_at_all_means_sampling():
    with serving(byte_model(), max_total_tokens=12) as server:
        assert len({server.ok("/generate", inputs="Hello")["generated_text"] for _ in range(3)}) > 1
        assert server.generate(details=True)["details"]["generated_tokens"] == 10


def test_best_of_shares_its_prompt_and_picks_the_likeliest(server):
    prompt, before = "best of " * 10, server.model.engine.stats().computed_tokens
    details = server.generate(prompt, best_of=4, do_sample=True, max_new_tokens=6, details=True)["details"]
    computed = server.model.engine.stats().computed_tokens - before
    samples = [details, *details["best_of_sequences"]]
    means = [sum(token["logprob"] for token in each["tokens"]) / each["generated_tokens"] for each in samples]
    assert len(set(means)) == 4
    assert means[0] == max(means)
    assert computed == len(TOKENIZER(prompt).input_ids) + sum(each["generated_tokens"] - 1 for each in samples)


@pytest.mark.parametrize(
    ("stop", "text", "num_tokens"),
    [
        (["o wo"], "Hello wo", 2),  # It starts and ends inside tokens.
        (["world the", "ld t"], "Hello world t", 3),  # The one that ends first.
        (["é"], "Hello world the é", 6),
        (["Hello"], "Hello", 1),
    ],
)
def test_a_stop_string_is_found_wherever_it_ends(server, stop, text, num_tokens):
    parameters = {"grammar": saying("Hello world the é end"), "stop": stop, "details": True}
    reply, events = server.generate(**parameters), server.generate_stream(**parameters)
    assert reply["generated_text"] == "".join(event["token"]["text"] for event in events) == text
    assert (reply["details"]["finish_reason"], reply["details"]["generated_tokens"]) == ("stop_sequence", num_tokens)


def test_the_prompt_is_no_part_of_a_stop_string(server):
    assert server.generate("Hello", grammar=saying(" world!"), stop=["o w"])["generated_text"] == " world!"


def test_a_stop_string_ends_beams(server):
    free = server.generate(PROMPT, num_beams=2, max_new_tokens=20)["generated_text"]
    stop = next(character for character in free if character.isascii())
    reply = server.generate(
        PROMPT, num_beams=2, max_new_tokens=len(free.partition(stop)[0]) + 1, stop=[stop], details=True
    )
    assert reply["details"]["finish_reason"] == "stop_sequence"
    assert reply["generated_text"].endswith(stop)


def test_pieces_join_to_the_unstreamed_text(server):
    """Random bytes, so characters are split, broken and cut off by EOS or the limit."""

    def ending(seed):
        parameters = {"seed": seed, "temperature": 3.0, "max_new_tokens": 60}
        events = server.generate_stream(**parameters)
        tokens = [event["token"] for event in events]
        whole = TOKENIZER.decode([token["id"] for token in tokens], skip_special_tokens=True)
        assert "".join(token["text"] for token in tokens if not token["special"]) == whole
        assert server.generate(**parameters)["generated_text"] == events[-1]["generated_text"] == whole
        return tokens[-1]["special"], whole.endswith("\ufffd")

    with ThreadPoolExecutor(25) as pool:
        endings = set(pool.map(ending, range(25)))
    assert {(True, True), (False, True), (False, False)} <= endings


def test_spaces_survive_a_tokenizer_that_strips_and_cleans_them():
    pieces = ["<pad>", "<s>", "</s>", "▁Hello", "▁world", "▁'", "maybe"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", clean_up_tokenization_spaces=True)
    model, script = byte_model(vocab_size=len(pieces)), cycle([4, 5, 6, 2])
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(script)), 99))
    with serving(model, tokenizer) as server:
        assert server.generate()["generated_text"] == " world 'maybe"
        tokens = [event["token"]["text"] for event in server.generate_stream()]
        assert tokens == [" world", " '", "maybe", "</s>"]
        assert [
            top[0]["text"] for top in server.generate(details=True, top_n_tokens=1)["details"]["top_tokens"]
        ] == tokens


def test_the_models_own_generation_settings_do_not_apply(stock):
    model = byte_model()
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=5.0, top_k=7, min_p=0.2, num_beams=2, length_penalty=-3.0, repetition_penalty=0.3,
        no_repeat_ngram_size=1, max_new_tokens=2, min_new_tokens=2, suppress_tokens=list(range(3, 200)),
    )  # fmt: skip
    with serving(model) as server:
        assert ids_of(server.generate(max_new_tokens=12, details=True)) == stock_ids(stock, "Hello", max_new_tokens=12)
        assert server.generate(grammar=saying(""), details=True)["details"]["finish_reason"] == "eos_token"


def test_speculation_saves_steps_and_changes_nothing(server):
    parameters = {"grammar": saying("abcdefgh" * 4), "details": True, "top_n_tokens": 1, "stop": ["habcdefgha"]}
    with serving(byte_model(), speculate=4) as speculating:
        reply = speculating.generate("abcdefgh", **parameters)
        assert ids_of(reply) == ids_of(server.generate("abcdefgh", **parameters))
        assert speculating.model.engine.stats().steps < len(ids_of(reply)) / 2


def test_limits_follow_a_small_cache():
    model = hf_paged.patch(byte_model(), hf_paged.PagedConfig(num_blocks=4))
    with serving(model) as server:
        assert server.get("/info").json()["max_total_tokens"] == 64
        assert server.generate(num_beams=2, details=True)["details"]["generated_tokens"] == 30
        refused = server.post("/generate", json={"inputs": "a", "parameters": {"num_beams": 4, "max_new_tokens": 60}})
        assert (refused.status_code, refused.json()["error_type"]) == (422, "validation")
    with pytest.raises(ValueError, match="more than the 64 tokens that the cache holds"):
        hf_paged.server.create_app(model, TOKENIZER, max_total_tokens=65)
