"""lm-eval's own `hf` backend on few-shot generation, before and after `enable()`: `python -m benchmarks.enabled`.

Only `generate_until` is timed, after one short call, since loading is the same work for both.
"""

import argparse
import random
import time

import torch

import hf_paged


def prompts(count: int, num_shots: int) -> list[str]:
    rng = random.Random(0)

    def problem() -> tuple[str, str]:
        had, got = rng.randint(10, 99), rng.randint(2, 9)
        return (
            f"Question: A shelf holds {had} books, and {got} more are put on it. How many are there now?\nAnswer:",
            f" There were {had} books, and {got} were added. {had} + {got} = {had + got}. The answer is {had + got}.",
        )

    shots = "".join(f"{question}{answer}\n\n" for question, answer in (problem() for _ in range(num_shots)))
    return [shots + problem()[0] for _ in range(count)]


def run(arguments: argparse.Namespace) -> tuple[float, list[str]]:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    def ask(texts: list[str], num_tokens: int) -> list[str]:
        settings = {"until": ["\n\n"], "max_gen_toks": num_tokens, "do_sample": False}
        instances = [Instance("generate_until", {}, (text, settings), index) for index, text in enumerate(texts)]
        return list(backend.generate_until(instances, disable_tqdm=True))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    backend = HFLM(arguments.model, dtype="float32", device=device, batch_size=arguments.batch_size)
    ask(["Hello"], 2)
    start = time.perf_counter()
    answers = ask(prompts(arguments.questions, arguments.shots), arguments.new_tokens)
    return time.perf_counter() - start, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=16)
    parser.add_argument("--shots", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=48)
    arguments = parser.parse_args()
    stock_seconds, stock_answers = run(arguments)
    hf_paged.enable()
    seconds, answers = run(arguments)
    num_same = sum(ours == stocks for ours, stocks in zip(answers, stock_answers, strict=True))
    print(f"stock: {stock_seconds:.1f} s, enabled: {seconds:.1f} s, same answers: {num_same} of {len(answers)}")
    print(f"ratio: {stock_seconds / seconds:.2f}")


if __name__ == "__main__":
    main()
