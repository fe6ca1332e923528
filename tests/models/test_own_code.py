"""Someone's own forward, hook or setting gives stock's answers: on the engine if it can, and otherwise on stock."""

import copy

import pytest
import torch
from transformers import LlamaForCausalLM, LlamaModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.llama import modeling_llama

import hf_paged
from tests.tiny import VOCAB, assert_matches_stock, left_padded, model_pair, random_prompts, served, stock_model

PROMPTS = random_prompts(3, 21, 12)
LONG = {"max_new_tokens": 9, "min_new_tokens": 9}


class KeepsANumberOfLogits(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, logits_to_keep=0, **options):
        output = self.model(input_ids, attention_mask=attention_mask, **options)
        logits = self.lm_head(output.last_hidden_state[:, -logits_to_keep:])
        return CausalLMOutputWithPast(logits=logits, past_key_values=output.past_key_values)


class ReadsEveryTokensLogits(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, **options):
        output = super().forward(input_ids, attention_mask=attention_mask, **options)
        output.logits = output.logits + 9 * torch.nn.functional.one_hot((input_ids + 1) % VOCAB, VOCAB)
        return output


class SteersWhileDecoding(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, **options):
        output = super().forward(input_ids, attention_mask=attention_mask, **options)
        output.logits[..., 5] += 10 * (input_ids.shape[1] == 1)
        return output


class StretchedRotary(modeling_llama.LlamaRotaryEmbedding):
    def forward(self, x, position_ids):
        return super().forward(x, position_ids * min(1, 16 / (int(position_ids.max()) + 1)))


@pytest.mark.parametrize("cls", [KeepsANumberOfLogits, ReadsEveryTokensLogits])
def test_a_forward_that_cannot_pick_rows_of_logits_is_served(cls):
    stock = stock_model()
    stock.__class__ = cls
    paged = hf_paged.patch(copy.deepcopy(stock))
    assert_matches_stock(stock, paged, PROMPTS, **LONG)
    assert_matches_stock(stock, paged, PROMPTS[:1], **LONG)


@pytest.mark.parametrize(("path", "cls"), [("", SteersWhileDecoding), ("model.rotary_emb", StretchedRotary)])
def test_a_forward_that_goes_by_the_length_falls_back(path, cls):
    stock = stock_model()
    stock.get_submodule(path).__class__ = cls
    paged, inputs = hf_paged.patch(copy.deepcopy(stock)), left_padded(random_prompts(12, 12)) | LONG
    with pytest.warns(UserWarning, match="differs from the eager forward"):
        assert torch.equal(paged.generate(**inputs), stock.generate(**inputs))
    assert paged.engine.stats().fallbacks == 1


@pytest.mark.parametrize("kind", ["mistral-window", "gemma2", "llama-dynamic-rope", "gpt2", "qwen3_5_text", "mamba"])
def test_the_longer_probe_admits_a_subclass_of_any_kind(kind):
    stock = stock_model(kind)
    base = type(stock)

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **options):
        return base.forward(self, input_ids, attention_mask=attention_mask, position_ids=position_ids, **options)

    # Stock's generate() in transformers 5.17 knows a Mamba by the name of its class.
    stock.__class__ = type(f"Own{base.__name__}", (base,), {"forward": forward})
    assert_matches_stock(stock, hf_paged.patch(copy.deepcopy(stock)), PROMPTS, **LONG)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe"])
def test_a_config_that_still_asks_for_router_logits_after_training(kind):
    stock = stock_model(kind, output_router_logits=True)
    paged = hf_paged.patch(copy.deepcopy(stock))
    stock.config.output_router_logits = False  # They change no token, and stock's loss on them fails with a mask.
    assert_matches_stock(stock, paged, PROMPTS, **LONG)


@pytest.mark.parametrize("kind", ["llama-gqa", "olmo2"])
def test_a_hook_that_changes_half_of_ropes_angles(kind):
    stock, paged = model_pair(kind)
    scale = torch.tensor([1.0] * 4 + [0.1] * 4)
    for model in (stock, paged):
        model.model.rotary_emb.register_forward_hook(lambda _, __, output: (output[0] * scale, output[1]))
    assert_matches_stock(stock, paged, PROMPTS, **LONG)


@pytest.mark.parametrize(
    ("owner", "name"), [(modeling_llama, "rotate_half"), (modeling_llama.LlamaDecoderLayer, "forward")]
)
def test_code_that_is_replaced_after_the_first_call(owner, name, monkeypatch):
    stock, paged = model_pair()
    assert_matches_stock(stock, paged, PROMPTS, **LONG)
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: -original(*args, **kwargs) / 2)
    assert_matches_stock(stock, paged, PROMPTS, **LONG)
    assert torch.equal(paged(**left_padded(PROMPTS)).logits, stock(**left_padded(PROMPTS)).logits)


def test_a_model_that_has_generated_still_checkpoints_its_layers():
    calls = []
    stock, paged = model_pair()
    assert_matches_stock(stock, paged, PROMPTS, **LONG)
    for model in (stock, paged):
        model.train().gradient_checkpointing_enable()
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_, model=model: calls.append(model))
        model(**left_padded(PROMPTS)).logits.sum().backward()
    assert calls.count(paged) == calls.count(stock) == 2


class SteersBetweenLayers(LlamaModel):
    strength = 0.0

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **options):
        cache = options.get("cache") or options.get("past_key_values")
        hidden = self.embed_tokens(input_ids)
        mask = modeling_llama.create_causal_mask(self.config, hidden, attention_mask, cache)
        rotation = self.rotary_emb(hidden, position_ids)
        for layer in self.layers:
            hidden = layer(hidden, attention_mask=mask, position_embeddings=rotation, **options)
            hidden += self.strength
        return BaseModelOutputWithPast(self.norm(hidden), cache)


def test_someones_own_loop_over_the_layers_may_start_to_steer_later():
    stock = stock_model()
    stock.model.__class__ = SteersBetweenLayers
    paged = hf_paged.patch(copy.deepcopy(stock))
    for strength in (0.0, 2.0):
        stock.model.strength = paged.model.strength = strength
        assert_matches_stock(stock, paged, PROMPTS, **LONG)
    assert len(paged.engine.snapshot().model.fused) == 2


class BansOnRequest(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, **options):
        output = super().forward(input_ids, attention_mask=attention_mask, **options)
        if self.banned is not None:
            output.logits[:, -1, self.banned] = -torch.inf
        return output


def test_a_switch_that_turns_other_code_on_brings_a_new_check():
    stock = stock_model()
    stock.__class__, stock.banned = BansOnRequest, None
    paged, inputs = hf_paged.patch(copy.deepcopy(stock)), left_padded(PROMPTS) | LONG
    assert_matches_stock(stock, paged, PROMPTS, **LONG)
    stock.banned = paged.banned = range(40, VOCAB)
    with pytest.warns(UserWarning, match="differs from the eager forward"):
        assert torch.equal(paged.generate(**inputs), stock.generate(**inputs))


class NeverReorders(LlamaForCausalLM):
    def _reorder_cache(self, cache, beam_indices):
        return cache


def test_a_models_own_way_to_reorder_its_cache_sends_only_beams_to_stock():
    stock = stock_model()
    stock.__class__ = NeverReorders
    paged, inputs = hf_paged.patch(copy.deepcopy(stock)), left_padded(PROMPTS) | LONG | {"num_beams": 3}
    assert_matches_stock(stock, paged, PROMPTS, **LONG)
    with pytest.warns(UserWarning, match="_reorder_cache"):
        assert torch.equal(paged.generate(**inputs), stock.generate(**inputs))


def test_a_callers_cache_with_only_the_new_tokens_falls_back_and_says_so():
    stock, paged = model_pair()
    inputs, outputs = left_padded(PROMPTS[1:2]) | LONG, []
    first, inputs["input_ids"] = inputs["input_ids"].split([5, 16], dim=1)
    with pytest.warns(UserWarning, match="pass all tokens"), torch.no_grad():
        outputs += [model.generate(**inputs, past_key_values=stock(first).past_key_values) for model in (stock, paged)]
    assert torch.equal(*outputs)


def test_a_layer_that_is_told_not_to_be_causal_falls_back():
    stock, paged = model_pair()
    inputs = left_padded(random_prompts(9)) | {"max_new_tokens": 4}
    served(paged, **inputs)
    for model in (stock, paged):
        model.model.layers[0].self_attn.is_causal = False
    with pytest.warns(UserWarning, match="not causal"):
        assert torch.equal(paged.generate(**inputs), stock.generate(**inputs))
