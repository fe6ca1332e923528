"""Tiny models whose rows the schemes take, and the right answers for quantized ones."""

import copy

import torch

import hf_paged
from hf_paged.quantization.modules import quantized_weight
from hf_paged.quantization.targets import matrices
from tests.tiny import KINDS, random_prompts, stock_model

PAIRS = [(prompt[:3], prompt[3:]) for prompt in random_prompts(9, 20, 14)]
TOKENS = torch.tensor(random_prompts(7, 7))


def wide_model(shape="llama-gqa", **overrides):
    sizes = {"hidden_size": 64, "ffn_dim" if shape.startswith("opt") else "intermediate_size": 128}
    sizes |= {name: 64 for name in KINDS.get(shape, ()) if name.endswith("intermediate_size")}
    sizes |= {"head_dim": 16} if "head_dim" in KINDS.get(shape, ()) else {}
    model = stock_model(shape, **sizes | overrides)
    with torch.no_grad():  # Or attention would be so sharp that rounding decided where it goes.
        for weight in model.parameters():
            weight *= 0.4 if weight.dim() > 1 else 1
    return model


def quantized_model(shape="llama-gqa", scheme="int4", **overrides):
    return hf_paged.patch(hf_paged.quantize(wide_model(shape, **overrides), scheme))


def expanded(model):
    """A stock model with the values of the quantized weights."""
    return hf_paged.unpatch(copy.deepcopy(model)).dequantize()


def bits_of(model):
    weights = {path: quantized_weight(at.module, at.name) for path, at in matrices(model).items()}
    return {path: weight.bits for path, weight in weights.items() if weight is not None}


def logits_of(model):
    with torch.no_grad():
        return model(TOKENS).logits


def stock_logprobs(stock):
    rows = []
    for context, answer in PAIRS:
        with torch.no_grad():
            logits = stock(torch.tensor([context + answer[:-1]])).logits[0, len(context) - 1 :].float()
        rows.append(logits.log_softmax(-1)[range(len(answer)), answer])
    return torch.cat(rows)


def engine_logprobs(model, **options):
    return torch.tensor([x for score in model.engine.score(PAIRS, **options) for x in score.logprobs])


def assert_scores_like(stock, model, **options):
    """The kernels round the activations, which costs about 0.01 here. Four-bit weights cost over 0.05."""
    assert (engine_logprobs(model, **options) - stock_logprobs(stock)).abs().median() < 0.025
