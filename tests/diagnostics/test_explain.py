import copy
import json
import logging
import warnings

import peft
import pytest
import torch
import transformers

import hf_paged
from hf_paged.cli import main
from tests.recorder import Recorder
from tests.tiny import left_padded, model_pair, random_prompts, served, stock_model

INPUTS = left_padded(random_prompts(7, 4))
T5 = transformers.T5Config(vocab_size=9, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)


def only_reason(explanation, path):
    assert explanation.path == path
    (reason,) = explanation.reasons
    assert all(reason.partition("; "))
    assert str(explanation).startswith(f"{path}: ")
    assert reason in str(explanation)
    return reason


@pytest.mark.parametrize(
    "arguments",
    [{}, INPUTS, {"num_beams": 3}, {"inputs_embeds": torch.ones(1, 3, 32)}, {"attention_mask": torch.ones(2, 5)}],
)
def test_a_plain_model_is_fused(arguments):
    explanation = hf_paged.explain(model_pair()[1], **arguments)
    assert (explanation.path, explanation.reasons) == ("fused", [])


@pytest.mark.parametrize("settings", [{"do_sample": True}, {"guidance_scale": 2.0}, {"token_healing": True}])
def test_nothing_runs_and_nothing_is_said(settings, caplog, monkeypatch):
    _, paged = model_pair()
    recorder, cache = Recorder(), transformers.DynamicCache(config=paged.config)
    paged.register_forward_hook(lambda *_: recorder.seen.append("forward"))
    callbacks = {"streamer": recorder, "logits_processor": [recorder.process], "stopping_criteria": [recorder.stop]}
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    stats, random_state, before = paged.engine.stats(), torch.get_rng_state(), dict(vars(cache))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hf_paged.explain(
            paged, **INPUTS, **callbacks, **settings, past_key_values=cache, max_length=9, max_new_tokens=3
        )
    assert (recorder.seen, caplog.records) == ([], [])
    assert paged.engine.stats() == stats
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (vars(cache), cache.get_seq_length()) == (before, 0)


def test_a_real_call_still_gets_its_warnings():
    paged = model_pair()[1].double()
    assert "float64" in hf_paged.explain(paged).reasons[-1]
    assert "guidance_scale" in only_reason(hf_paged.explain(paged, guidance_scale=2.0), "stock")
    with pytest.warns(UserWarning) as caught:
        paged.generate(**INPUTS, guidance_scale=2.0, max_new_tokens=1)
    assert ["reference backend" in str(x.message) for x in caught if "hf_paged" in str(x.message)] == [True, False]


def test_the_reference_backend_is_named():
    assert "reference backend" in only_reason(hf_paged.explain(model_pair(backend="reference")[1]), "fused")


def test_a_hook_slows_its_own_layer():
    paged = hf_paged.patch(stock_model(num_hidden_layers=4))
    for index in (2, 0, 3):
        paged.model.layers[index].mlp.register_forward_hook(lambda *_: None)
        reason = only_reason(hf_paged.explain(paged), "fused")
        assert reason.startswith({2: "layer 2 is", 0: "layers 0, 2 are", 3: "layers 0, 2-3 are"}[index])
    paged.model.layers[1].register_forward_hook(lambda *_: None)
    assert "hook" in only_reason(hf_paged.explain(paged), "general")


def test_the_callers_autocast_and_hidden_states_count():
    _, paged = model_pair()
    with torch.autocast("cpu", torch.bfloat16):
        assert "autocast" in only_reason(hf_paged.explain(paged), "general")
    explanation = hf_paged.explain(paged, output_hidden_states=True, return_dict_in_generate=True)
    assert "output_hidden_states" in only_reason(explanation, "general")


@pytest.mark.parametrize("is_patched", [False, True])
def test_peft_wrappers(is_patched):
    lora = peft.get_peft_model(stock_model(), peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    dora = peft.get_peft_model(stock_model(), peft.LoraConfig(task_type="CAUSAL_LM", use_dora=True)).eval()
    tuned = peft.get_peft_model(stock_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    for model in (lora, dora, tuned.eval()) if is_patched else ():
        hf_paged.patch(model)
    assert hf_paged.explain(lora, adapter_names=["default", "__base__"]).path == "fused"
    assert "merge_and_unload" in only_reason(hf_paged.explain(dora), "general")
    assert "adapter_names" in only_reason(hf_paged.explain(dora, adapter_names=["default", "__base__"]), "stock")
    assert "prompt tuning" in only_reason(hf_paged.explain(tuned), "stock")
    assert hasattr(lora, "engine") == hasattr(tuned, "engine") == is_patched
    served(hf_paged.patch(lora), **INPUTS, max_new_tokens=2)


def test_a_stock_model_stays_stock():
    model = stock_model()
    untouched = copy.deepcopy(model)
    assert hf_paged.explain(model).path == "fused"
    with pytest.raises(ValueError, match="misspelt"):
        hf_paged.explain(model, misspelt=1)
    for module, expected in zip(model.modules(), untouched.modules(), strict=True):
        assert (type(module), vars(module).keys()) == (type(expected), vars(expected).keys())


def test_a_model_that_patch_refuses():
    assert "T5ForConditional" in only_reason(hf_paged.explain(transformers.T5ForConditionalGeneration(T5)), "stock")
    assert "Linear" in only_reason(hf_paged.explain(torch.nn.Linear(1, 1)), "stock")


def test_a_call_from_a_callback_is_told_that_it_would_fall_back():
    _, paged = model_pair()
    seen = []

    def process(input_ids, scores):
        seen.append(hf_paged.explain(paged))
        return scores

    served(paged, **INPUTS, logits_processor=[process], max_new_tokens=1)
    assert "callback" in only_reason(seen[0], "stock")


@pytest.mark.parametrize(("settings", "path"), [({}, "fused"), ({"guidance_scale": 2.0}, "stock")])
def test_the_command(checkpoint, capsys, settings, path):
    assert main(["explain", checkpoint, "--settings", json.dumps(settings)]) == 0
    assert capsys.readouterr().out.startswith(f"{path}: ")


def test_the_command_on_what_it_cannot_serve_or_load(checkpoint, tmp_path, capsys):
    T5.save_pretrained(tmp_path / "t5")
    assert main(["explain", str(tmp_path / "t5")]) == 0
    assert capsys.readouterr().out.startswith("stock: ")
    assert main(["explain", str(tmp_path)]) == 2
    assert "cannot load the model" in capsys.readouterr().err
    assert main(["explain", checkpoint, "--settings", '{"misspelt": 1}']) == 2
    assert "misspelt" in capsys.readouterr().err
