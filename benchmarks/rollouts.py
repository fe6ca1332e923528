"""The generation phase of TRL's `GRPOTrainer` with a LoRA, stock and patched: `python -m benchmarks.rollouts`.

The trainer has its default settings, but for the sizes. Its own `_generate` is timed, and it is stopped there, since an
update is the same work for both. The first round of each is not counted: it includes the engine's check of the model.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers

import hf_paged

TOPICS = ["the sea", "a city at night", "bread", "an old bicycle", "winter", "a library", "rain", "a long journey"]


class RoundsDone(Exception):
    pass


def share_of_spaces(completions: list[Any], **_: Any) -> list[float]:
    return [(text := completion[0]["content"]).count(" ") / max(1, len(text)) for completion in completions]


def run(arguments: argparse.Namespace, is_patched: bool) -> tuple[float, list[float]]:
    """The seconds for each new token, and the rewards."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    rounds: list[float] = []
    rewards: list[float] = []

    class Timed(GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            while len(rounds) <= arguments.rounds:
                start = time.perf_counter()
                _, completion_ids, _, completions, *_ = super()._generate(*args, **kwargs)
                rounds.append((time.perf_counter() - start) / sum(map(len, completion_ids)))
                rewards.extend(share_of_spaces(completions))
            raise RoundsDone

    loader = hf_paged if is_patched else transformers
    model = loader.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"Write about {x}."}] for x in TOPICS]})
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder, per_device_train_batch_size=arguments.rows, max_completion_length=arguments.new_tokens,
            use_cpu=not torch.cuda.is_available(), report_to=[], disable_tqdm=True,
        )  # fmt: skip
        lora = LoraConfig(r=16, target_modules="all-linear", lora_dropout=arguments.lora_dropout, task_type="CAUSAL_LM")
        try:
            Timed(model, share_of_spaces, config, prompts, peft_config=lora).train()
        except RoundsDone:
            if is_patched:
                print(f"fallbacks: {model.engine.stats().fallbacks}, bytes held after: {model.engine.cache.nbytes}")
    return statistics.median(rounds[1:]), rewards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", help="TRL loads a model that it gets by name in float32")
    parser.add_argument("--rows", type=int, default=16, help="a multiple of 8, which is the size of a group")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--lora-dropout", type=float, default=0.0)
    arguments = parser.parse_args()
    seconds = {}
    for name in ("stock", "hf_paged"):
        seconds[name], rewards = run(arguments, is_patched=name == "hf_paged")
        error = statistics.stdev(rewards) / len(rewards) ** 0.5
        print(f"{name}: {1 / seconds[name]:.1f} tokens/s, mean reward {statistics.mean(rewards):.3f} +- {error:.3f}")
    print(f"ratio: {seconds['stock'] / seconds['hf_paged']:.2f}")


if __name__ == "__main__":
    main()
