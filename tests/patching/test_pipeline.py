import copy
import itertools
import sys
from functools import partialmethod

import pytest
import torch
import transformers

import hf_paged
from hf_paged.engine import progress
from tests.engine.test_progress import Terminal
from tests.tiny import stock_model
from tests.word_tokenizer import word_tokenizer

TEXTS = ["Hello world", "w30 w31 w32 w33 w34", "say"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
GREEDY = {"do_sample": False, "max_new_tokens": 6, "min_new_tokens": 6}


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, index):
        return TEXTS[index]


def pipelines(**paged_config):
    model, tokenizer = stock_model(), word_tokenizer()
    config = hf_paged.PagedConfig(**paged_config)
    paged = hf_paged.pipeline("text-generation", copy.deepcopy(model), tokenizer=tokenizer, paged_config=config)
    return transformers.pipeline("text-generation", model, tokenizer=tokenizer), paged


@pytest.mark.parametrize("options", [{}, {"return_full_text": False}, {"num_beams": 2, "num_return_sequences": 2}])
@pytest.mark.parametrize(
    "make_inputs", [lambda: TEXTS[0], lambda: CHATS[0], lambda: TEXTS, lambda: CHATS, lambda: (t for t in TEXTS), Texts]
)
def test_stocks_structure_from_one_batch(make_inputs, options):
    stock, paged = pipelines(speculation="off")
    assert list(paged(make_inputs(), **GREEDY, **options)) == list(stock(make_inputs(), **GREEDY, **options))
    stats = paged.model.engine.stats()
    assert (stats.steps, stats.fallbacks, stats.blocks_used) == (6, 0, 0)


def test_a_terminal_sees_the_inputs_counted(monkeypatch):
    _, paged = pipelines()
    monkeypatch.setattr(progress._Bar, "__init__", partialmethod(progress._Bar.__init__, mininterval=0))
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "is_progress_bar_enabled", lambda: True)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    paged(TEXTS, **GREEDY)
    assert all(f"{count}/3" in terminal.getvalue() for count in range(4))


def test_samples_stay_with_their_prompts_whatever_the_batch_size():
    _, paged = pipelines()
    results = paged(TEXTS, batch_size=2, num_return_sequences=2, do_sample=True, max_new_tokens=4)
    assert [
        [sample["generated_text"][: len(text)] for sample in samples]
        for text, samples in zip(TEXTS, results, strict=True)
    ] == [[text] * 2 for text in TEXTS]


def test_a_datasets_results_have_a_length():
    assert len(pipelines()[1](Texts(), **GREEDY)) == 3


def test_an_endless_generator_is_read_only_so_far_ahead():
    _, paged = pipelines(max_sequences=2)
    counter = itertools.count()
    results = paged(("say" for _ in counter), **GREEDY)
    assert len(list(itertools.islice(results, 5))) == 5
    results.close()
    assert next(counter) <= 5 + 4
    assert paged.model.engine.stats().blocks_used == 0


def test_a_bad_input_raises_after_the_results_before_it():
    _, paged = pipelines(num_blocks=3)
    results = paged((text for text in ["say", "say " * 60, "say"]), **GREEDY)
    assert next(results)[0]["generated_text"].startswith("say")
    with pytest.raises(ValueError, match="blocks"):
        next(results)


def test_fallbacks_and_stocks_own_pipeline_work():
    stock, paged = pipelines()
    plain = transformers.pipeline("text-generation", paged.model, tokenizer=paged.tokenizer)
    assert plain(TEXTS, **GREEDY, batch_size=3) == stock(TEXTS, **GREEDY)
    assert paged.model.engine.stats().steps == 6
    with pytest.warns(UserWarning, match="guidance_scale") as caught:
        assert paged(TEXTS, **GREEDY, guidance_scale=2.0) == stock(TEXTS, **GREEDY, guidance_scale=2.0)
    assert [warning.filename for warning in caught if "falls back" in str(warning.message)] == [__file__]


def reversing(generate):
    return lambda *args, **kwargs: generate(*args, **kwargs).flip(1)


@pytest.mark.parametrize("place", ["subclass", "instance", "mixin"])
def test_an_own_generate_sees_the_real_outputs(place, monkeypatch):
    stock, paged = pipelines()
    if place == "mixin":
        monkeypatch.setattr(transformers.GenerationMixin, "generate", reversing(transformers.GenerationMixin.generate))
    for model in (stock.model, hf_paged.unpatch(paged.model)):
        if place == "subclass":
            model.__class__ = type("Own", (type(model),), {"generate": reversing(type(model).generate)})
        elif place == "instance":
            model.generate = reversing(model.generate)
    hf_paged.patch(paged.model, hf_paged.PagedConfig(speculation="off"))
    assert paged(TEXTS, **GREEDY, return_tensors=True) == stock(TEXTS, **GREEDY, return_tensors=True)
    stats = paged.model.engine.stats()
    assert (stats.steps, stats.fallbacks) == (18, 0)


def test_a_generate_that_only_calls_super_keeps_the_one_batch():
    class Own(transformers.LlamaForCausalLM):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs)

    stock, paged = pipelines()
    hf_paged.unpatch(paged.model).__class__ = Own
    hf_paged.patch(paged.model)
    assert paged(TEXTS, **GREEDY) == stock(TEXTS, **GREEDY)
    assert paged.model.engine.stats().steps == 6


def test_an_own_logits_processor_method_is_honoured():
    class Own(transformers.LlamaForCausalLM):
        def _get_logits_processor(self, *args, **kwargs):
            processors = super()._get_logits_processor(*args, **kwargs)
            processors.append(transformers.RepetitionPenaltyLogitsProcessor(0.2))
            return processors

    stock, paged = pipelines()
    plain = stock(TEXTS, **GREEDY)
    stock.model.__class__ = hf_paged.unpatch(paged.model).__class__ = Own
    hf_paged.patch(paged.model)
    assert paged(TEXTS, **GREEDY) == stock(TEXTS, **GREEDY) != plain
    assert paged.model.engine.stats().fallbacks == 0


def test_a_call_that_stock_makes_while_it_prepares_is_not_put_off():
    class Own(transformers.LlamaForCausalLM):
        def heal_tokens(self, input_ids, tokenizer=None):
            return self.generate(input_ids, max_new_tokens=1)[:, 1:]

    stock, paged = pipelines()
    stock.model.__class__ = hf_paged.unpatch(paged.model).__class__ = Own
    hf_paged.patch(paged.model)
    assert paged(TEXTS, **GREEDY, token_healing=True) == stock(TEXTS, **GREEDY, token_healing=True)
    assert paged.model.engine.stats().fallbacks == 0


def test_inputs_read_after_a_change_of_weights_see_nothing_of_the_old():
    stock, paged = pipelines(max_sequences=1)
    texts = ["w30 w31 " * 20 + f"w{n}" for n in range(40, 46)]
    results = paged((text for text in texts), **GREEDY)
    next(results)
    for pipe in (stock, paged):
        pipe.model.load_state_dict(stock_model(seed=1).state_dict())
    assert list(results) == stock(texts[1:], **GREEDY)
