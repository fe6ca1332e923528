"""A paused stream goes on with the weights that it finds, however they were changed."""

import pytest
import torch

from hf_paged import Request
from tests.tiny import model_pair, random_prompts, stock_rows

(PROMPT,) = random_prompts(40)


def train(model, optimizer, **settings):
    model(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()
    optimizer(model.parameters(), lr=0.1, **settings).step()


def negate_through_data(model):
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()


@pytest.mark.parametrize(
    ("change", "frozen_weights"),
    [
        (lambda model: train(model, torch.optim.AdamW, fused=False), False),
        (lambda model: train(model, torch.optim.AdamW, fused=True), False),
        (lambda model: train(model, torch.optim.AdamW, fused=True), True),
        (lambda model: train(model, torch.optim.SGD, fused=True), False),
        (negate_through_data, False),
    ],
)
def test_a_change_that_moves_no_version_counter(change, frozen_weights):
    stock, paged = model_pair(frozen_weights=frozen_weights)
    stream = paged.engine.stream(Request(PROMPT, max_new_tokens=11, eos_token_id=None))
    first = [next(stream).token_id for _ in range(3)]
    change(paged)
    stock.load_state_dict(paged.state_dict())
    assert [[token.token_id for token in stream]] == stock_rows(
        stock, PROMPT + first, max_new_tokens=8, eos_token_id=None
    )


def test_another_models_optimizer_costs_no_prefix():
    stock, paged = model_pair(frozen_weights=True)
    for _ in range(2):
        paged.engine.generate([Request(PROMPT, max_new_tokens=1)])
        train(stock, torch.optim.AdamW, fused=True)
    assert paged.engine.stats().prefix_hit_tokens == 32
