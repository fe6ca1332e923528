"""Classes that are not transformers' plain text models, and that the engine serves all the same."""

import copy
import json

import pytest
import torch
import transformers

import hf_paged
from tests.tiny import (
    EOS,
    PAD,
    VOCAB,
    assert_matches_stock,
    left_padded,
    random_prompts,
    served,
    stock_model,
    stock_rows,
    token_ids,
)

PROMPTS = random_prompts(20, 7)
SHORT = {"max_new_tokens": 6}
TEXT = {
    "vocab_size": VOCAB + 4, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3, "pad_token_id": PAD,
    "bos_token_id": 1, "eos_token_id": EOS,
}  # fmt: skip
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
         "image_size": 28, "patch_size": 14}  # fmt: skip
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM


class FlippedConfig(LlamaConfig):
    model_type = "flipped"


class FlippedForCausalLM(LlamaForCausalLM):
    config_class = FlippedConfig

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        outputs = super().forward(input_ids, attention_mask, position_ids, **kwargs)
        outputs.logits = -outputs.logits
        return outputs
"""


def test_a_subclass_with_its_own_forward():
    class Flipped(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
            outputs = super().forward(input_ids, attention_mask, position_ids, **kwargs)
            outputs.logits = -outputs.logits
            return outputs

    stock = stock_model()
    stock.__class__ = Flipped
    paged = hf_paged.patch(copy.deepcopy(stock))
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert token_ids(paged.engine.generate([hf_paged.Request(PROMPTS[0], **SHORT)])) == stock_rows(
        stock, PROMPTS[0], **SHORT
    )


def test_remote_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "modules").mkdir()
    folder = tmp_path / "flipped"
    stock_model().save_pretrained(folder)
    (folder / "flipped.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "flipped.FlippedConfig", "AutoModelForCausalLM": "flipped.FlippedForCausalLM"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "flipped", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    paged = hf_paged.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert type(paged).__name__ == "FlippedForCausalLM"
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)


def gemma3():
    text = TEXT | {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    return transformers.Gemma3Config(
        text_config=text, vision_config=TOWER, mm_tokens_per_image=4, image_token_index=VOCAB, initializer_range=0.3,
        tie_word_embeddings=False,
    )  # fmt: skip


def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    tower = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    return transformers.Qwen2VLConfig(text_config=TEXT | {"rope_parameters": rope}, vision_config=tower)


def paligemma():
    text, tower = TEXT | {"model_type": "gemma", "head_dim": 16}, TOWER | {"model_type": "siglip_vision_model"}
    return transformers.PaliGemmaConfig(text_config=text, vision_config=tower, projection_dim=32, hidden_size=32)


def pair_with_tower(config):
    torch.manual_seed(0)
    stock = transformers.AutoModelForImageTextToText.from_config(config).eval()
    return stock, hf_paged.patch(copy.deepcopy(stock))


@pytest.mark.parametrize(("make_config", "marks"), [(gemma3, "token_type_ids"), (qwen2_vl, "mm_token_type_ids")])
def test_text_alone_on_a_model_with_an_image_tower(make_config, marks):
    stock, paged = pair_with_tower(make_config())
    assert_matches_stock(stock, paged, PROMPTS, **SHORT)
    assert_matches_stock(stock, paged, PROMPTS, **SHORT, num_beams=2)
    inputs = left_padded(PROMPTS[:1]) | SHORT | {marks: torch.zeros(1, 20, dtype=torch.long)}
    assert torch.equal(served(paged, **inputs), stock.generate(**inputs))
    results = paged.engine.generate([hf_paged.Request(PROMPTS[0], **SHORT)])
    assert token_ids(results) == stock_rows(stock, PROMPTS[0], **SHORT)


def test_an_image_falls_back():
    stock, paged = pair_with_tower(gemma3())
    inputs = left_padded([[VOCAB] * 4 + PROMPTS[1]]) | SHORT | {"pixel_values": torch.rand(1, 3, 28, 28)}
    assert hf_paged.explain(paged, **inputs).path == "stock"
    with pytest.warns(UserWarning, match="falls back"):
        assert torch.equal(paged.generate(**inputs), stock.generate(**inputs))


def test_an_override_of_transformers_that_matters_for_text_falls_back():
    stock, paged = pair_with_tower(paligemma())  # It counts its positions from 1.
    inputs = left_padded(PROMPTS[:1]) | SHORT
    with pytest.warns(UserWarning, match="prepare_inputs_for_generation"):
        assert torch.equal(paged.generate(**inputs), stock.generate(**inputs))
