"""Four costs that must not grow faster than the work, each as a ratio: `python -m benchmarks.costs`.

Times are CPU time on one thread, the least of a few runs. The models are tiny and random, so that our own share shows.
"""

import argparse
import copy
import itertools
import string
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.profiler import ProfilerActivity, profile

import hf_paged
from hf_paged.decoding.choice import TokenQuery, choose
from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.ops.reference import ReferenceOps

CONFIG = hf_paged.PagedConfig(speculation="off")  # A random model repeats itself, and would skip most steps.
PROMPT = list(range(10, 18))


def tiny_model(vocab_size: int) -> Any:
    """It has no EOS, so every call runs to its length."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=16384,
        initializer_range=0.2,
        eos_token_id=None,
        pad_token_id=0,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def byte_level_tokenizer(vocab_size: int) -> Any:
    """All bytes, and then runs of letters."""
    runs = (
        "".join(run) for size in itertools.count(2) for run in itertools.product(string.ascii_lowercase, repeat=size)
    )
    tokens = itertools.islice(itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), runs), vocab_size)
    tokenizer = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def cpu_seconds(work: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def peak_bytes(work: Callable[[], Any]) -> int:
    """The most that the tensors made by `work` hold at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def wide_beams(repeats: int) -> None:
    stock = tiny_model(1000)
    paged = hf_paged.patch(copy.deepcopy(stock))
    ours, stocks = (
        cpu_seconds(partial(model.generate, torch.tensor([PROMPT]), num_beams=400, max_new_tokens=12), repeats + 1)
        for model in (paged, stock)
    )
    print(f"400 beams, against stock: {ours / stocks:.2f}")


def long_outputs(repeats: int) -> None:
    generate = partial(hf_paged.patch(tiny_model(1000), CONFIG).generate, torch.tensor([PROMPT]))
    cases: dict[str, dict[str, Any]] = {
        "plain greedy": {},
        "repetition penalty": {"repetition_penalty": 1.3},
        "n-gram ban": {"no_repeat_ngram_size": 3},
        "stop string": {"stop_strings": ["never said"], "tokenizer": byte_level_tokenizer(1000)},
    }
    for name, settings in cases.items():
        short, long = (cpu_seconds(partial(generate, max_new_tokens=n, **settings), repeats) for n in (1000, 10_000))
        print(f"10,000 new tokens against 1,000, {name}: {long / short:.1f}")


def many_stop_strings(repeats: int) -> None:
    engine, tokenizer = hf_paged.patch(tiny_model(49_000), CONFIG).engine, byte_level_tokenizer(49_000)

    def run(numbers: Any) -> None:
        request = partial(hf_paged.Request, PROMPT, tokenizer=tokenizer, max_new_tokens=16)
        engine.generate([request(stop_strings=f"stop {next(numbers)}") for _ in range(40)])

    one, many = (cpu_seconds(partial(run, numbers), repeats) for numbers in (itertools.repeat(0), itertools.count(1)))
    print(f"40 requests with a stop string each, against one string: {many / one:.2f}")


def top_p_memory() -> None:
    logits = torch.randn(256, 150_000)
    queries = [TokenQuery(sampling=SamplingParams(top_p=0.9), uniform=0.5)] * len(logits)
    extra = peak_bytes(partial(choose, ReferenceOps(), logits, queries))
    print(f"top-p's extra memory for 256 rows of 150,000, against the logits: {extra / logits.nbytes:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2, help="runs of each timing")
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    wide_beams(repeats)
    long_outputs(repeats)
    many_stop_strings(repeats)
    top_p_memory()


if __name__ == "__main__":
    main()
