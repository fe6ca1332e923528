"""What quantizing costs and gives: `python -m benchmarks.quantization PROMPTS.jsonl`, or with `--speed`.

The float32 model samples an answer to each prompt. A setting's error is the mean absolute difference between its
log-probabilities of those tokens and the float32 model's. Sizes and speeds are relative to bfloat16.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import hf_paged
from benchmarks.setting import DEFAULT_MODEL

SETTINGS: dict[str, tuple[str | None, Any]] = {  # The weights' scheme, and the cache's dtype.
    "bfloat16": (None, None),
    "int8": ("int8", None),
    "int4": ("int4", None),
    "int8-cache": (None, "int8"),
}
PEERS = {"Q8_0": 8, "Q4_0": 4}
Pairs = list[tuple[list[int], list[int]]]


def load(name: str, dtype: str, scheme: str | None = None, kv_cache_dtype: Any = None) -> Any:
    config = hf_paged.PagedConfig(speculation="off", kv_cache_dtype=kv_cache_dtype)
    return hf_paged.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, quantize=scheme, paged_config=config)


def sampled_answers(model: Any, prompts: list[str], max_new_tokens: int) -> Pairs:
    tokenizer = hf_paged.AutoTokenizer.from_pretrained(model.name_or_path)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    contexts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    settings: dict[str, Any] = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    requests = [hf_paged.Request(x, max_new_tokens=max_new_tokens, seed=i, **settings) for i, x in enumerate(contexts)]
    return [
        (x, result.outputs[0].token_ids) for x, result in zip(contexts, model.engine.generate(requests), strict=True)
    ]


def logprobs(model: Any, pairs: Pairs) -> Tensor:
    return torch.tensor([logprob for score in model.engine.score(pairs) for logprob in score.logprobs])


def rounded_like_llama_cpp(model: Any, bits: int) -> Any:
    """Only the weights are rounded, in groups of 32 with a float16 scale, and the embedding always to 8 bits."""
    tables = {model.get_input_embeddings(), model.get_output_embeddings()}
    for weight, module in {x.weight: x for x in model.modules() if isinstance(x, nn.Linear | nn.Embedding)}.items():
        groups = weight.detach().view(-1, 32)
        peaks = groups.gather(1, groups.abs().argmax(1, keepdim=True))
        scales, most = (peaks.abs() / 127, 127) if bits == 8 or module in tables else (peaks / -8, 7)
        groups.copy_((groups / scales).nan_to_num().round().clamp(max=most) * scales.half())
    return model


def speeds(models: dict[str, Any], num_rows: int, new_tokens: int, rounds: int) -> dict[str, float]:
    """Tokens a second in the best round. The settings take turns."""
    lengths: dict[str, Any] = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    requests = [hf_paged.Request([3 + (row + i) % 90 for i in range(32)], **lengths) for row in range(num_rows)]
    best = dict.fromkeys(models, 0.0)
    for _ in range(rounds):
        for name, model in models.items():
            best[name] = max(best[name], num_rows * new_tokens / _seconds(model.engine.generate, requests))
    return best


def _seconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def report_accuracy(given: argparse.Namespace) -> None:
    lines = Path(given.prompts).read_text(encoding="utf-8-sig").splitlines()
    prompts = [json.loads(line)["prompt"] for line in lines if line.strip()][: given.num_prompts]
    exact = load(given.model, "float32")
    pairs = sampled_answers(exact, prompts, given.new_tokens)
    expected, full_size = logprobs(exact, pairs), 2 * exact.num_parameters()
    del exact
    print(f"{len(expected)} tokens of {len(pairs)} answers\n{'':<12}{'error':>7}{'size':>8}")
    for name in given.settings:
        if name in PEERS:
            model, size = rounded_like_llama_cpp(load(given.model, "float32"), PEERS[name]), ""
        else:
            model = load(given.model, "bfloat16", *SETTINGS[name])
            size = f"{model.get_memory_footprint() / full_size:.1%}"
        print(f"{name:<12}{(logprobs(model, pairs) - expected).abs().mean():7.3f}{size:>8}", flush=True)
        del model


def report_speed(given: argparse.Namespace) -> None:
    models = {name: load(given.model, "bfloat16", *setting) for name, setting in SETTINGS.items()}
    for num_rows in (1, 32):
        found = speeds(models, num_rows, given.new_tokens // 2, rounds=3)
        ratios = ", ".join(f"{name} {speed / found['bfloat16']:.2f}" for name, speed in found.items())
        print(f"{num_rows} at once: {ratios} (1.00 is {found['bfloat16']:.0f} tokens/s)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = parser.add_mutually_exclusive_group(required=True)
    measures.add_argument("prompts", nargs="?", help='a JSON Lines file of {"prompt": ...}, for errors and sizes')
    measures.add_argument("--speed", action="store_true", help="time 1 and 32 sequences instead")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--num-prompts", type=int, help="default: all")
    parser.add_argument("--new-tokens", type=int, default=64, help="at most, in an answer; --speed takes half")
    parser.add_argument("--settings", nargs="+", choices=[*SETTINGS, *PEERS], default=[*SETTINGS, *PEERS])
    given = parser.parse_args()
    (report_speed if given.speed else report_accuracy)(given)


if __name__ == "__main__":
    main()
