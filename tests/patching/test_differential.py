"""Random architectures, subclasses, adapters, caches, batches, settings and pools against stock."""

import copy
import functools
import random
import warnings

import peft
import pytest
import torch
import transformers

import hf_paged
from tests.tiny import HYBRID_KINDS, KINDS, SHAPES, VOCAB, left_padded, random_prompts, served, stock_model, until_eos

cached_model = functools.cache(stock_model)
MAY_BAN_EOS = (
    "min_new_tokens",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
)
LORA_TARGETS = ["q_proj", "v_proj", "o_proj", "qkv_proj", "c_attn", "query_key_value", "in_proj"]
# Stock counts padding as positions in these, so a cache that it has filled for a padded batch is not each row's own.
COUNT_PADDING = ("llama4_text", "llama-dynamic-rope", "phi3-longrope")
PREEMPTION = [{"preemption": "recompute"}, {"preemption": "swap"}, {"preemption": "swap", "swap_blocks": 5}]


def draw_settings(rng):
    def tokens(count):
        return rng.sample(range(3, VOCAB), count)

    settings = {"max_new_tokens": rng.randint(1, 14), "eos_token_id": tokens(rng.choice([1, 1, 3, 8]))}
    optional = {
        "min_new_tokens": rng.randint(0, settings["max_new_tokens"]),
        "repetition_penalty": rng.choice([0.7, 1.3, 2.0]),
        "no_repeat_ngram_size": rng.randint(1, 3),
        "encoder_no_repeat_ngram_size": rng.randint(1, 2),
        "bad_words_ids": [tokens(rng.randint(1, 2)) for _ in range(8)],
        "suppress_tokens": tokens(10),
        "begin_suppress_tokens": tokens(20),
        "sequence_bias": [[tokens(rng.randint(1, 2)), rng.uniform(-3, 3)] for _ in range(4)],
        "exponential_decay_length_penalty": (2, 1.2),
        "renormalize_logits": True,
    }
    settings |= {name: value for name, value in optional.items() if rng.random() < 0.15}
    if "exponential_decay_length_penalty" in settings:  # transformers 5.17 makes NaN of a banned EOS here.
        settings = {name: value for name, value in settings.items() if name not in MAY_BAN_EOS}
    if rng.random() < 0.5:
        settings["num_beams"] = rng.randint(2, 5)
        settings["num_return_sequences"] = rng.randint(1, settings["num_beams"])
        settings["length_penalty"] = rng.choice([1.0, 0.0, -1.0, 0.6, 3.0])
        settings["early_stopping"] = rng.choice([True, False, "never"])
    elif rng.random() < 0.3:  # With one candidate, sampling has one right answer.
        settings |= {"do_sample": True, "num_return_sequences": rng.randint(1, 3), "temperature": 0.7}
        settings |= rng.choice([{"top_k": 1}, {"top_k": 0, "top_p": 1e-6}, {"min_p": 1.0}])
    return settings


def scales_logits(base):
    class Subclass(base):
        @functools.wraps(base.forward)
        def forward(self, *args, **kwargs):
            outputs = super().forward(*args, **kwargs)
            outputs.logits = outputs.logits * 1.5
            return outputs

    return Subclass


def appends_a_processor(base):
    class Subclass(base):
        def _get_logits_processor(self, *args, **kwargs):
            processors = super()._get_logits_processor(*args, **kwargs)
            processors.append(transformers.RepetitionPenaltyLogitsProcessor(1.7))
            return processors

    return Subclass


def draw_model(rng):
    """A stock model that the case may use up, its kind, and whether the engine may leave it to stock."""
    kind = rng.choice(list(rng.choice([SHAPES, KINDS])))
    model, variant = copy.deepcopy(cached_model(kind, rng.randrange(3))), rng.random()
    if variant < 0.12:
        model.__class__ = (scales_logits if variant < 0.08 else appends_a_processor)(type(model))
    if rng.random() < 0.15:
        names = {name.rpartition(".")[2] for name, _ in model.named_modules()} & set(LORA_TARGETS)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=sorted(names), init_lora_weights=False)
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            model = peft.get_peft_model(model, config).eval()
    return model, kind, 0.08 <= variant < 0.12


def cache_of(model, inputs, length, repeats):
    """A caller's cache with the first `length` columns of each row."""
    ids, mask = (inputs[name][:, :length].repeat_interleave(repeats, 0) for name in ("input_ids", "attention_mask"))
    with torch.no_grad():
        return model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).past_key_values


def check_case(seed):
    rng = random.Random(seed)
    (stock, kind, may_fall_back), settings = draw_model(rng), draw_settings(rng)
    (prefix,) = random_prompts(rng.choice([0, 0, 9, 20]), seed=-seed)
    prompts = [prefix + p for p in random_prompts(*(rng.randint(1, 25) for _ in range(rng.randint(1, 5))), seed=seed)]
    if may_fall_back:  # A fallback runs the padded batch, whose padding stock's processors would count.
        prompts = prompts[:1]
    block_size, is_lockstep = rng.choice([1, 2, 4, 8, 16, 32]), rng.random() < 0.2
    width, longest = settings.get("num_beams", settings.get("num_return_sequences", 1)), max(map(len, prompts))
    enough = longest // block_size + width * (settings["max_new_tokens"] // block_size + 2)
    config = hf_paged.PagedConfig(
        block_size=block_size,
        num_blocks=enough * (len(prompts) if is_lockstep else 1) + rng.choice([0, 0, 3, 100]),
        max_batch_tokens=rng.choice([1, 7, 32, 512]),
        max_sequences=rng.choice([1, 4, 256, 256]),
        prefix_caching=rng.random() < 0.8,
        backend=rng.choice(["cpu", "cpu", "reference"]),
        **rng.choice(PREEMPTION),
    )
    settings |= {"return_dict_in_generate": True, "output_scores": rng.random() < 0.4}
    own = {"logits_processor": [lambda ids, scores: scores]} if is_lockstep else {}
    paged, inputs = hf_paged.patch(copy.deepcopy(stock), config), left_padded(prompts)
    has_plain_cache = kind not in (*HYBRID_KINDS, "deepseek_v3")
    if rng.random() < 0.25 and has_plain_cache and kind not in COUNT_PADDING and longest > 1:
        own["past_key_values"] = cache_of(stock, inputs, rng.randint(1, longest - 1), width)
    got = paged.generate(**inputs, **settings, **own) if may_fall_back else served(paged, **inputs, **settings, **own)

    wanted = [
        (copy.deepcopy(stock) if "dynamic" in kind else stock).generate(**left_padded([p]), **settings) for p in prompts
    ]
    if has_plain_cache and width == 1 and kind not in COUNT_PADDING:
        # The row that runs longest has the end of the cache to itself, as it would alone.
        row = max(range(len(prompts)), key=lambda row: wanted[row].sequences.shape[1] - len(prompts[row]))
        ours, theirs = got.past_key_values.layers[0].values[row], wanted[row].past_key_values.layers[0].values[0]
        torch.testing.assert_close(ours[:, -theirs.shape[1] :], theirs, atol=2e-4, rtol=1e-4)
    eos = settings["eos_token_id"]
    rows = [row[len(p) :] for p, want in zip(prompts, wanted, strict=True) for row in want.sequences.tolist()]
    assert [until_eos(row[longest:], eos) for row in got.sequences.tolist()] == [until_eos(row, eos) for row in rows]
    if settings["output_scores"]:
        torch.testing.assert_close(got.scores[0], torch.cat([want.scores[0] for want in wanted]), atol=2e-4, rtol=1e-4)
        if "num_beams" in settings:
            totals = torch.cat([want.sequences_scores for want in wanted])
            torch.testing.assert_close(got.sequences_scores, totals, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(80))
def test_quick_cases(seed):
    check_case(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(80, 5000))
def test_many_cases(seed):
    check_case(seed)
