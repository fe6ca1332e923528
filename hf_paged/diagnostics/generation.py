"""A tiny random model through the engine, judged by stock's forward pass."""

from random import Random
from typing import Any

import torch
import transformers

from hf_paged.config import PagedConfig
from hf_paged.engine.request import Request
from hf_paged.patching.patch import patch, unpatch

TOLERANCE = 1e-3
FAMILIES: dict[str, dict[str, int]] = {
    "llama": {"intermediate_size": 96, "num_key_value_heads": 2},
    "opt": {"ffn_dim": 96},
}
_VOCAB_SIZE = 128
_NEW_TOKENS = 12
# Prompt lengths around a block's end, with their settings.
_REQUESTS: tuple[tuple[int, dict[str, Any]], ...] = (
    (1, {}),
    (15, {}),
    (70, {}),
    (17, {"num_beams": 3, "num_return_sequences": 3}),
    (30, {"do_sample": True, "top_k": 0, "seed": 0, "num_return_sequences": 2}),
)


def generation_error(family: str, device: torch.device, with_graphs: bool) -> float:
    """The largest error in a token's log-probability. Unlike a comparison of tokens, it cannot fail on a tie."""
    model = patch(_tiny_model(family).to(device), PagedConfig(num_blocks=64))
    try:
        if model.engine.stats().backend == "reference":
            raise RuntimeError("the engine fell back to the reference backend")
        runner = model.engine.snapshot().runner
        if not with_graphs:
            runner.graphs = None
        prompts = [Random(length).choices(range(_VOCAB_SIZE), k=length) for length, _ in _REQUESTS]
        results = model.engine.generate(
            Request(prompt, max_new_tokens=_NEW_TOKENS, logprobs=True, **settings)
            for prompt, (_, settings) in zip(prompts, _REQUESTS, strict=True)
        )
        if with_graphs and not (runner.graphs and runner.graphs.replays):
            raise RuntimeError("no CUDA graph was recorded")
    finally:
        unpatch(model)

    errors = []
    for prompt, (_, settings), result in zip(prompts, _REQUESTS, results, strict=True):
        for output in result.outputs:
            with torch.no_grad():
                logits = model(torch.tensor([prompt + output.token_ids], device=device)).logits
            stock = logits[0, len(prompt) - 1 : -1].log_softmax(-1).cpu()
            ours = torch.tensor(output.logprobs)
            errors.append(ours - stock[range(_NEW_TOKENS), output.token_ids])
            if not settings:  # Greedy, so each token must also be stock's best.
                errors.append(ours - stock.amax(-1))
    return float(torch.cat(errors).abs().max())


def _tiny_model(family: str) -> Any:
    config = transformers.AutoConfig.for_model(
        family, vocab_size=_VOCAB_SIZE, hidden_size=128, num_attention_heads=4, num_hidden_layers=2, **FAMILIES[family]
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # No EOS, so every length is known.
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim == 2:  # With stock's small initial weights, wrong attention would hardly show.
            torch.nn.init.normal_(parameter, std=0.15, generator=generator)
    return model
