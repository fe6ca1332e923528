"""Every rank gets the answers of stock, or of one rank, though their global seeds differ."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from itertools import islice

import pytest
import torch
import transformers
from torch import distributed

import hf_paged
from hf_paged import PagedConfig, Request
from hf_paged.engine.request import DetailedRequest, Details
from hf_paged.runner.graphs import StepGraphs
from tests.cli.tiny_checkpoint import tiny_tokenizer
from tests.distributed.ranks import on_ranks, saved, sharded
from tests.recorder import Recorder
from tests.tiny import assert_matches_stock, left_padded, random_prompts, served, stock_rows, token_ids

PROMPTS = random_prompts(5, 19, 12, 9)
SHAPES = {
    "gqa": ("llama-gqa", {}),
    "mqa": ("llama-mqa", {}),
    "biases": ("llama-biases", {}),
    "9-and-3-heads-tied": ("llama-tied", {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}),
    "opt": ("opt", {}),
    "opt-350m": ("opt-350m", {}),
}


def sampled(model):
    settings = {"do_sample": True, "max_new_tokens": 6, "min_new_tokens": 6, "num_return_sequences": 2}
    return token_ids(model.engine.generate([Request(p, seed=seed, **settings) for seed, p in enumerate(PROMPTS)]))


def check_under_preemption(folder):
    stock, samples = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    for preemption in ("swap", "recompute"):
        model = sharded(folder, block_size=4, num_blocks=17, max_batch_tokens=16, preemption=preemption)
        stock.to(model.device)
        for settings in ({"max_new_tokens": 20, "min_new_tokens": 20}, {"max_new_tokens": 10, "num_beams": 3}):
            before = model.engine.stats()
            assert_matches_stock(stock, model, PROMPTS, **settings)
            after = model.engine.stats()
            assert after.preemptions > before.preemptions
            assert (after.swapped_blocks > before.swapped_blocks) == (preemption == "swap")
        samples.append(sampled(model))
        assert model.engine.cache.nbytes == 0
    return samples, model.engine.stats()


@pytest.mark.parametrize(
    ("name", "num_ranks"),
    [
        pytest.param(name, num_ranks, marks=() if num_ranks == 2 or name in ("gqa", "opt-350m") else pytest.mark.slow)
        for name in SHAPES
        for num_ranks in (2, 3)
    ],
)
def test_greedy_beams_and_samples_under_preemption(tmp_path, name, num_ranks):
    shape, overrides = SHAPES[name]
    expected = sampled(hf_paged.patch(saved(tmp_path, shape, **overrides)))
    results = on_ranks(num_ranks, check_under_preemption, tmp_path)
    assert results[0][0] == [expected, expected]
    assert results[0][1].backend.startswith("cpu")
    assert results == [results[0]] * num_ranks


def everything_returned(model):
    """Integers and floats, apart."""
    inputs, engine, streamer = left_padded(PROMPTS), model.engine, Recorder()
    detailed = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    greedy, beams = served(model, **inputs, **detailed), served(model, **inputs, **detailed, num_beams=2)
    eos = int(greedy.sequences[0, -4])
    served(model, **inputs, max_new_tokens=6, eos_token_id=eos, streamer=streamer)
    embeddings = torch.randn(2, 7, 32, generator=torch.Generator().manual_seed(0))
    embedded = served(model, inputs_embeds=embeddings, max_new_tokens=5)
    guessed = served(model, **left_padded([PROMPTS[0] * 3]), max_new_tokens=20, prompt_lookup_num_tokens=3)
    long = served(model, **left_padded(random_prompts(200, 190)), max_new_tokens=2)  # A plan of two frames.
    if not distributed.is_initialized() or distributed.get_rank() == 0:
        torch.manual_seed(5)
    drawn = served(model, **inputs, max_new_tokens=6, do_sample=True)
    details = Details(top_n=2, prompt_logprobs=True, prompt_top_n=2)
    tokens = list(engine.stream(DetailedRequest(PROMPTS[1], details, max_new_tokens=4, logprobs=True)))
    # More trees than are in the engine at once.
    scores = engine.score([([3 + n % 90, *PROMPTS[0][:3]], [3 + n // 90, 7]) for n in range(630)])
    exact = [
        x.tolist() for x in (greedy.sequences, beams.sequences, beams.beam_indices, embedded, guessed, long, drawn)
    ]
    exact += streamer.seen, [(x.token_id, x.finish_reason, [token_id for token_id, _ in x.top]) for x in tokens]
    floats = [greedy.scores, greedy.logits, beams.scores, beams.sequences_scores, tokens[0].prompt_logprobs]
    exact += [[token_id for token_id, _ in top] for top in tokens[0].prompt_top], [x.is_greedy for x in scores]
    floats.append([score.logprobs for score in scores])
    return exact, [*floats, [(x.logprob, *(logprob for _, logprob in x.top)) for x in tokens]]


def everything_from_shards(folder):
    return everything_returned(sharded(folder))


def test_every_rank_gets_all_that_one_rank_returns(tmp_path):
    exact, floats = everything_returned(hf_paged.patch(saved(tmp_path)))
    first, *others = on_ranks(3, everything_from_shards, tmp_path)
    assert first[0] == exact
    torch.testing.assert_close(first[1], floats, atol=1e-4, rtol=0)
    for other in others:
        assert other[0] == exact
        torch.testing.assert_close(other[1], first[1], atol=0, rtol=0)


def check_guesses(folder):
    stock, model = transformers.AutoModelForCausalLM.from_pretrained(folder), sharded(folder, block_size=4)
    bias, prompt = [[[5, 6], 5.0], [[6, 7], 5.0], [[7, 5], 5.0], [[5, 6, 7] * 3 + [8], 30.0], [[5], 2.5]], [5, 6, 7] * 2
    for settings, assistant in (({"sequence_bias": bias}, None), ({}, stock)):
        settings |= {"max_new_tokens": 40, "min_new_tokens": 40}
        before = model.engine.stats().steps
        text = served(model, **left_padded([prompt]), **settings, assistant_model=assistant)
        assert text[:, len(prompt) :].tolist() == stock_rows(stock, prompt, **settings)
        assert model.engine.stats().steps - before < 40


def test_guesses_save_steps_on_every_rank(tmp_path):
    saved(tmp_path)
    on_ranks(2, check_guesses, tmp_path)


def check_streams(folder):
    stock, model = transformers.AutoModelForCausalLM.from_pretrained(folder), sharded(folder, block_size=4)
    settings = {"max_new_tokens": 15, "min_new_tokens": 15}
    engine, requests = model.engine, [Request(prompt, **settings) for prompt in PROMPTS]
    expected = [stock_rows(stock, prompt, **settings)[0] for prompt in PROMPTS]

    pairs = zip(engine.stream(requests[0]), engine.stream(requests[1]), strict=True)
    assert [(a.token_id, b.token_id) for a, b in pairs] == list(zip(*expected[:2], strict=True))
    with closing(engine.stream(requests[2])) as stream:
        assert [token.token_id for token in islice(stream, 3)] == expected[2][:3]
    distributed.barrier()  # No rank may still be waiting for another in the engine.

    async def read(request, limit):
        seen = []
        async with aclosing(engine.astream(request)) as stream:
            async for token in stream:
                seen.append(token.token_id)
                if len(seen) == limit:
                    break
        return seen

    async def read_all(limits):
        return await asyncio.gather(*map(read, requests, limits))

    for limits in ([1] * 4, [None] * 4, [2, None, 5, None], [1] * 4):
        assert asyncio.run(read_all(limits)) == [row[:limit] for row, limit in zip(expected, limits, strict=True)]
    distributed.barrier()
    with ThreadPoolExecutor(1) as pool:
        assert token_ids(pool.submit(engine.generate, requests).result()) == expected
    assert engine.stats().blocks_used == 0


def test_streams_interleave_and_close_early(tmp_path):
    saved(tmp_path)
    on_ranks(3, check_streams, tmp_path)


def piped(model):
    generator = hf_paged.pipeline("text-generation", model, tokenizer=tiny_tokenizer(), device="cpu")
    answers = generator(["one", "two words", "and three more"], max_new_tokens=5, do_sample=False)
    return answers, model.engine.stats().steps


def piped_from_shards(folder):
    return piped(sharded(folder))


def test_the_pipeline_feeds_one_batch(tmp_path):
    answers, num_steps = piped(saved(tmp_path))
    assert on_ranks(2, piped_from_shards, tmp_path) == [(answers, num_steps)] * 2


def check_prefix_cache(folder):
    stock, model = transformers.AutoModelForCausalLM.from_pretrained(folder), sharded(folder)
    hf_paged.patch(model, PagedConfig(block_size=4, frozen_weights=True))
    for ending in PROMPTS[2:]:
        assert_matches_stock(stock, model, [PROMPTS[1] + ending], max_new_tokens=5)
    return model.engine.stats().prefix_hit_tokens, model.engine.cache.layers[0].shape[1]


def test_the_prefix_cache_outlives_a_call_and_holds_a_ranks_own_heads(tmp_path):
    saved(tmp_path, "llama-mha")
    assert on_ranks(3, check_prefix_cache, tmp_path) == [(16, 1), (16, 1), (16, 2)]


def check_module_paths(folder):
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_matches_stock(stock, sharded(folder, backend="reference"), PROMPTS, max_new_tokens=5)
    model, called = sharded(folder, max_batch_tokens=4), set()
    for module in model.modules():
        module.register_forward_hook(lambda module, *_: called.add(module))
    assert_matches_stock(stock, model, PROMPTS, max_new_tokens=5)
    assert {model, model.lm_head} <= called


@pytest.mark.parametrize("shape", ["qwen2", "opt-350m"])
def test_the_reference_backend_and_hooked_modules(tmp_path, shape):
    saved(tmp_path, shape)
    on_ranks(2, check_module_paths, tmp_path)


def recordings_made(folder):
    stock, model = transformers.AutoModelForCausalLM.from_pretrained(folder), sharded(folder, backend="reference")
    graphs = model._paged_client.snapshots.runner.graphs = StepGraphs(model.device, lambda: lambda work: work)
    for prompts in (PROMPTS[:3], PROMPTS[:1], PROMPTS[:1]):
        assert_matches_stock(stock, model, prompts, max_new_tokens=6, min_new_tokens=6)
    return [shape[0] for shape in graphs.replays]


def test_all_ranks_record_and_replay_the_same_steps(tmp_path):
    saved(tmp_path)
    assert on_ranks(2, recordings_made, tmp_path) == [[4, 1, 16], [4, 1, 16]]


def captures_of_a_server(folder):
    model = sharded(folder, backend="reference", max_batch_tokens=16, max_sequences=2)
    client = model._paged_client
    graphs = client.snapshots.runner.graphs = StepGraphs(model.device, lambda: lambda work: work)
    client.capture_graphs(model.engine.snapshot())
    assert not graphs.replays  # The ranks still run their own scripts.
    if client.tp_group.rank:
        client.follow(model)
    else:
        client.lead_alone()
        client.capture_graphs(model.engine.snapshot())
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert_matches_stock(stock, model, PROMPTS[:1], max_new_tokens=1)
        client.dismiss()
    return [shape[:2] for shape in graphs.replays]


def test_followers_capture_with_a_server_that_starts(tmp_path):
    saved(tmp_path)
    assert on_ranks(2, captures_of_a_server, tmp_path) == [[(16, 15), (2, 2), (1, 1)]] * 2


def collectives_of_a_step(folder):
    model = sharded(folder)
    model._paged_client.tp_group.calls.clear()
    served(model, **left_padded(PROMPTS), max_new_tokens=5, min_new_tokens=5)
    return dict(model._paged_client.tp_group.calls)


def test_a_step_is_one_broadcast_two_sums_a_layer_and_one_gather(tmp_path):
    saved(tmp_path)
    expected = {"broadcast": 5 + 1, "all_reduce": 5 * (1 + 2 * 2), "gather": 5, "all_gather": 1}
    assert on_ranks(2, collectives_of_a_step, tmp_path) == [expected, expected]


def pool_size(folder):
    return sharded(folder, cache_memory="64KiB").engine.stats().blocks_total


def test_the_rank_with_the_least_room_sizes_the_pool(tmp_path):
    saved(tmp_path, "llama-mha")
    # The last rank has 2 heads of 8 float32, as keys and values, for 16 tokens in 2 layers.
    assert on_ranks(3, pool_size, tmp_path) == [64 * 1024 // (2 * 8 * 4 * 2 * 16 * 2)] * 3


def check_a_streamer_that_raises_on_one_rank(folder):
    model, streamer = sharded(folder), Recorder()
    inputs = left_padded(PROMPTS) | {"max_new_tokens": 6, "min_new_tokens": 6}
    if distributed.get_rank():
        model.generate(**inputs, streamer=streamer)
    else:
        streamer.put = lambda tokens: 1 / (tokens.dim() - 1)  # The prompt passes, and the first new tokens do not.
        with pytest.raises(ZeroDivisionError):
            model.generate(**inputs, streamer=streamer)
    distributed.barrier()
    assert_matches_stock(transformers.AutoModelForCausalLM.from_pretrained(folder), model, PROMPTS, max_new_tokens=4)


def test_a_streamer_that_raises_on_one_rank_strands_no_other(checkpoint):
    on_ranks(2, check_a_streamer_that_raises_on_one_rank, checkpoint)
