"""An override of any part of `generate()` is honoured, or the call falls back. A request is honoured or refused."""

import copy
import functools
from types import MethodType

import pytest
import torch
import transformers
from transformers import GenerationMixin, LlamaForCausalLM

import hf_paged
from hf_paged.patching.overrides import Overrides
from tests.tiny import assert_matches_stock, left_padded, random_prompts, served, stock_model, stock_rows, token_ids

PROMPT = random_prompts(9)[0]
SHORT = {"max_new_tokens": 8}
INPUTS = left_padded([PROMPT]) | SHORT


def pair_of(cls):
    stock = stock_model()
    stock.__class__ = cls
    return stock, hf_paged.patch(copy.deepcopy(stock))


@pytest.fixture(params=["subclass", "instance", "patched instance", "model's class", "mixin"])
def override(request, monkeypatch):
    """Returns a stock and a patched model whose method `name` is `change(original, ...)`, put there in each way."""

    def make(name, change):
        original = getattr(LlamaForCausalLM, name)

        @functools.wraps(original)
        def method(self, *args, **kwargs):
            return change(MethodType(original, self), *args, **kwargs)

        if request.param == "subclass":
            return pair_of(type("Own", (LlamaForCausalLM,), {name: method}))
        stock, paged = stock_model(), stock_model()
        if request.param != "instance":
            served(hf_paged.patch(paged), **INPUTS)  # The override may come at any time.
        if "instance" in request.param:
            for model in (stock, paged):
                setattr(model, name, functools.partial(change, getattr(model, name)))
        else:
            monkeypatch.setattr(GenerationMixin if request.param == "mixin" else LlamaForCausalLM, name, method)
        return stock, hf_paged.patch(paged)

    return make


def answer(paged, **settings):
    return token_ids(paged.engine.generate([hf_paged.Request(PROMPT, **SHORT | settings)]))


def assert_honoured(stock, paged, **settings):
    assert_matches_stock(stock, paged, [PROMPT], **SHORT | settings)
    assert answer(paged, **settings) == stock_rows(stock, PROMPT, **SHORT | settings)


def assert_left_to_stock(stock, paged, cause, **settings):
    with pytest.warns(UserWarning, match=cause):
        assert torch.equal(paged.generate(**INPUTS, **settings), stock.generate(**INPUTS, **settings))
    assert paged.engine.stats().fallbacks == 1
    assert hf_paged.explain(paged, **INPUTS, **settings).path == "stock"
    with pytest.raises(ValueError, match=cause):
        answer(paged, **settings)


@pytest.fixture(scope="module")
def plain():
    return stock_rows(stock_model(), PROMPT, **SHORT)


def appending(processor):
    return lambda original, *args, **kwargs: type(made := original(*args, **kwargs))([*made, processor])


@pytest.mark.parametrize(
    "processor", [transformers.RepetitionPenaltyLogitsProcessor(0.2), lambda input_ids, scores: -scores]
)
def test_an_appended_processor(plain, override, processor):
    stock, paged = override("_get_logits_processor", appending(processor))
    assert_honoured(stock, paged)
    assert_honoured(stock, paged, num_beams=2, no_repeat_ngram_size=3)
    assert answer(paged) != plain


def test_a_removed_processor(plain, override):
    stock, paged = override("_get_logits_processor", lambda *_, **__: transformers.LogitsProcessorList())
    assert_honoured(stock, paged, repetition_penalty=0.2)
    assert answer(paged, repetition_penalty=0.2) == plain


def test_an_own_container_of_processors(plain, override):
    class Negating(transformers.LogitsProcessorList):
        def __call__(self, input_ids, scores, **kwargs):
            return -super().__call__(input_ids, scores)

    stock, paged = override("_get_logits_processor", lambda original, **kwargs: Negating(original(**kwargs)))
    assert_honoured(stock, paged, repetition_penalty=1.5)
    assert answer(paged) != plain


def test_a_built_in_processor_that_a_library_has_patched(monkeypatch):
    monkeypatch.setattr(transformers.RepetitionPenaltyLogitsProcessor, "__call__", lambda self, ids, scores: -scores)
    assert_honoured(*pair_of(LlamaForCausalLM), repetition_penalty=1.5)


def test_an_appended_criterion(override):
    stock, paged = override("_get_stopping_criteria", appending(lambda ids, scores: ids.shape[1] >= len(PROMPT) + 3))
    assert_honoured(stock, paged)
    assert len(answer(paged)[0]) == 3


def test_an_own_container_of_criteria(override):
    class Eager(transformers.StoppingCriteriaList):
        def __call__(self, input_ids, scores, **kwargs):
            return torch.ones(len(input_ids), dtype=torch.bool)

    stock, paged = override("_get_stopping_criteria", lambda original, *args, **kw: Eager(original(*args, **kw)))
    assert_left_to_stock(stock, paged, "Eager")


def test_a_built_in_criterion_that_a_library_has_patched(monkeypatch):
    monkeypatch.setattr(transformers.EosTokenCriteria, "__call__", lambda self, ids, scores: ids[:, -1] > 0)
    assert_left_to_stock(*pair_of(LlamaForCausalLM), "EosTokenCriteria")


def test_an_override_inside_the_loop(plain, override):
    def skip_positions(original, *args, **kwargs):
        updated = original(*args, **kwargs)
        return updated | {"position_ids": updated["position_ids"] + 20}

    stock, paged = override("_update_model_kwargs_for_generation", skip_positions)
    assert stock_rows(stock, PROMPT, **SHORT) != plain
    assert_left_to_stock(stock, paged, "_update_model_kwargs_for_generation")


def test_an_override_of_beam_search_affects_only_beams(override):
    def worst_first(original, accumulated_log_probs, **kwargs):
        return original(accumulated_log_probs=accumulated_log_probs.flip(-1), **kwargs)

    stock, paged = override("_get_top_k_continuations", worst_first)
    assert_honoured(stock, paged)
    assert_left_to_stock(stock, paged, "_get_top_k_continuations", num_beams=2)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("prepare_inputs_for_generation", {}),
        ("_prefill", {}),
        ("_has_unfinished_sequences", {}),
        ("_prepare_cache_for_generation", {}),
        ("_sample", {}),
        ("_beam_search", {"num_beams": 2}),
        ("_update_finished_beams", {"num_beams": 2}),
        ("_get_running_beams_for_next_iteration", {"num_beams": 2}),
        ("_get_candidate_generator", {"prompt_lookup_num_tokens": 2}),
    ],
)
def test_its_siblings_are_called_by_stock(name, settings):
    calls, original = [], getattr(LlamaForCausalLM, name)

    @functools.wraps(original)
    def counted(self, *args, **kwargs):
        calls.append(self)
        return original(self, *args, **kwargs)

    stock, paged = pair_of(type("Own", (LlamaForCausalLM,), {name: counted}))
    assert_left_to_stock(stock, paged, name, **settings)
    assert calls.count(paged) >= calls.count(stock) > 0


def test_a_method_that_we_have_never_heard_of(monkeypatch):
    monkeypatch.setattr(GenerationMixin, "_added_later", GenerationMixin._prefill, raising=False)
    assert_honoured(*pair_of(LlamaForCausalLM))
    assert_left_to_stock(*pair_of(type("Own", (LlamaForCausalLM,), {"_added_later": lambda self: 1})), "_added_later")


def test_overrides_that_only_call_super_are_served():
    class Own(LlamaForCausalLM):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs)

        def _sample(self, input_ids, **kwargs):
            """A docstring changes nothing."""
            return super()._sample(input_ids, **kwargs)

        def prepare_inputs_for_generation(self, input_ids, attention_mask=None, **kwargs):
            inputs = super().prepare_inputs_for_generation(input_ids, attention_mask=attention_mask, **kwargs)
            return inputs

    stock, paged = pair_of(Own)
    assert Overrides(paged).names == set()
    assert_honoured(stock, paged)


class DropsAnArgument(LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, attention_mask=None, **kwargs):
        return super().prepare_inputs_for_generation(input_ids, **kwargs)


class SetsAnArgument(LlamaForCausalLM):
    def prepare_inputs_for_generation(self, *args, **kwargs):
        kwargs["position_ids"] = None
        return super().prepare_inputs_for_generation(*args, **kwargs)


class ChangesADefault(LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, is_first_iteration=True, **kwargs):
        return super().prepare_inputs_for_generation(input_ids, is_first_iteration=is_first_iteration, **kwargs)


class ChangesTheResult(LlamaForCausalLM):
    def prepare_inputs_for_generation(self, *args, **kwargs):
        return super().prepare_inputs_for_generation(*args, **kwargs) | {"position_ids": None}


class Branches(LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        return super().prepare_inputs_for_generation(input_ids, **kwargs) if input_ids != 0 else None


@pytest.mark.parametrize("cls", [DropsAnArgument, SetsAnArgument, ChangesADefault, ChangesTheResult, Branches])
def test_what_only_looks_like_a_plain_call_of_super(cls):
    assert Overrides(pair_of(cls)[1]).names == {"prepare_inputs_for_generation"}


def test_an_own_generate_that_keeps_count_and_sets_a_default(plain, override):
    calls = []

    def generate(original, *args, **kwargs):
        calls.append(kwargs.setdefault("repetition_penalty", 0.2))
        return original(*args, **kwargs)

    stock, paged = override("generate", generate)
    assert_honoured(stock, paged)
    assert_honoured(stock, paged, num_beams=3, num_return_sequences=2)
    assert answer(paged) != plain
    assert answer(paged, repetition_penalty=1.0) == plain


def test_an_own_way_to_merge_the_settings(plain, override):
    def force(original, generation_config, **kwargs):
        return original(generation_config, **kwargs | {"repetition_penalty": 0.2})

    stock, paged = override("_prepare_generation_config", force)
    assert_honoured(stock, paged, repetition_penalty=1.0)
    assert answer(paged, repetition_penalty=1.0) != plain


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("changes the output", lambda original, **kwargs: original(**kwargs).flip(1)),
        ("changes the prompt", lambda original, input_ids, **kwargs: original(input_ids.flip(1), **kwargs)),
        ("logits processor", lambda original, **kwargs: original(**kwargs, logits_processor=[lambda ids, x: -x])),
        ("logits processor", lambda original, **kwargs: original(**kwargs, prefix_allowed_tokens_fn=lambda *_: [5])),
        (
            "stopping criterion",
            lambda original, **kwargs: original(**kwargs, stopping_criteria=[transformers.MaxLengthCriteria(11)]),
        ),
    ],
)
def test_an_own_generate_that_a_request_cannot_follow(cause, change):
    def generate(self, **kwargs):
        return change(MethodType(LlamaForCausalLM.generate, self), **kwargs)

    stock, paged = pair_of(type("Own", (LlamaForCausalLM,), {"generate": generate}))
    assert torch.equal(served(paged, **INPUTS), stock.generate(**INPUTS))
    with pytest.raises(ValueError, match=f"own generate: it.* {cause}"):
        answer(paged)


def test_an_own_generate_with_a_loop_of_its_own():
    class Own(LlamaForCausalLM):
        def generate(self, input_ids, **kwargs):
            return self.forward(input_ids).logits.argmax(-1)

    stock, paged = pair_of(Own)
    heads = []
    paged.lm_head.register_forward_hook(lambda *_: heads.append(1))
    assert_left_to_stock(stock, paged, r"own generate")
    assert heads == [1]


def test_beams_that_start_from_different_rows():
    def vary(original, **kwargs):
        input_ids, model_kwargs = original(**kwargs)
        return input_ids + torch.arange(len(input_ids))[:, None], model_kwargs

    stock, paged = pair_of(LlamaForCausalLM)
    for model in (stock, paged):
        model._expand_inputs_for_generation = functools.partial(vary, model._expand_inputs_for_generation)
    assert_honoured(stock, paged)
    assert_left_to_stock(stock, paged, "different rows", num_beams=2)


def test_a_config_that_chooses_its_own_mode():
    class AlwaysGreedy(transformers.GenerationConfig):
        def get_generation_mode(self, assistant_model=None):
            return transformers.generation.GenerationMode.GREEDY_SEARCH

    stock, paged = pair_of(LlamaForCausalLM)
    inputs = left_padded([PROMPT]) | {"generation_config": AlwaysGreedy(num_beams=2, **SHORT)}
    with pytest.warns(UserWarning, match="AlwaysGreedy"):
        assert torch.equal(paged.generate(**inputs), stock.generate(**inputs))


def test_a_plain_call_of_super_does_not_hide_phis_restart():
    class Own(transformers.Phi3ForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            return super().prepare_inputs_for_generation(*args, **kwargs)

    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.Phi3Config(
        **sizes, num_attention_heads=4, rope_parameters=rope, original_max_position_embeddings=len(PROMPT) + 2,
        initializer_range=0.3, pad_token_id=0, eos_token_id=2,
    )  # fmt: skip
    stock = Own(config).eval()
    # Without a cache, stock computes every token again at each step, which gives what one restart does.
    assert torch.equal(
        served(hf_paged.patch(copy.deepcopy(stock)), **INPUTS), stock.generate(**INPUTS, use_cache=False)
    )
