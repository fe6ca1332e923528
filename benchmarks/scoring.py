"""Multiple choice by `engine.score`, against stock's forward in batches of 16: `python -m benchmarks.scoring`.

The lengths are ragged, so shots and questions end anywhere in a block.
"""

import argparse
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

import hf_paged


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


@torch.no_grad()
def by_forward(model: Any, pairs: list[tuple[list[int], list[int]]]) -> list[float]:
    """The head runs only from a batch's first answer on, which is less than lm-eval's `hf` backend computes."""
    totals = []
    for start in range(0, len(pairs), 16):
        batch = pairs[start : start + 16]
        inputs = pad_sequence([torch.tensor(context + answer[:-1]) for context, answer in batch], batch_first=True)
        first = min(len(context) for context, _ in batch) - 1
        logits = model(inputs.to(model.device), logits_to_keep=inputs.shape[1] - first, use_cache=False).logits
        for rows, (context, answer) in zip(logits, batch, strict=True):
            logprobs = rows[len(context) - 1 - first :][: len(answer)].float().log_softmax(-1)
            totals.append(float(logprobs[range(len(answer)), answer].sum()))
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--shots", type=int, default=200, help="tokens that all questions begin with")
    parser.add_argument("--questions", type=int, default=16, help="each has 30 to 50 tokens, and 4 answers of 3 to 9")
    arguments, rng = parser.parse_args(), random.Random(0)
    model = hf_paged.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype, device_map="auto")

    def tokens(count: int) -> list[int]:
        return rng.choices(range(3, model.config.vocab_size), k=count)

    shots = tokens(arguments.shots)
    contexts = [shots + tokens(rng.randint(30, 50)) for _ in range(arguments.questions)]
    pairs = [(context, tokens(rng.randint(3, 9))) for context in contexts for _ in range(4)]
    by_forward(model, pairs[:1])
    model.engine.score(pairs[:1])
    before = model.engine.stats().computed_tokens
    stock_seconds, expected = seconds(lambda: by_forward(model, pairs))
    our_seconds, scores = seconds(lambda: model.engine.score(pairs))
    texts = [(*context, *answer[:-1]) for context, answer in pairs]
    num_distinct = len({text[:end] for text in texts for end in range(1, len(text) + 1)})
    num_computed = model.engine.stats().computed_tokens - before
    print(f"tokens: {sum(map(len, texts))} in all, {num_distinct} distinct, {num_computed} computed")
    print(f"largest difference: {max(abs(x.logprob - y) for x, y in zip(scores, expected, strict=True)):.1e}")
    print(f"speed against stock's forward: {stock_seconds / our_seconds:.1f}")


if __name__ == "__main__":
    main()
