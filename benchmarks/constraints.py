"""The speed of constrained rows as a share of free ones: `python -m benchmarks.constraints`.

Each row has a JSON schema of its own, with text, a number and a choice in it, and is cut off before its answer is
whole, so both batches run the same steps. Rounds alternate, and each compiles its schemas afresh inside the timing.
"""

import argparse
import statistics
import time
from typing import Any

from hf_paged import AutoModelForCausalLM, AutoTokenizer, Request


def schema(name: str) -> dict[str, Any]:
    fields = {
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["calm", "cross", "curious"]},
        name: {"type": "string"},
        "friends": {"type": "array", "items": {"type": "string"}, "minItems": 50},
    }
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32", device_map="auto")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompts = [tokenizer(f"Person {row} in JSON:").input_ids for row in range(arguments.rows)]

    def seconds(constraints: list[dict[str, Any]], num_tokens: int) -> float:
        settings: dict[str, Any] = {"do_sample": True, "max_new_tokens": num_tokens, "min_new_tokens": num_tokens}
        requests = [
            Request(prompts[row], tokenizer=tokenizer, seed=row, **settings, **constraint)
            for row, constraint in enumerate(constraints)
        ]
        start = time.perf_counter()
        model.engine.generate(requests)
        return time.perf_counter() - start

    seconds([{"json_schema": schema("story")}], 2)  # Checks the model and indexes the vocabulary, once in a process.
    shares, num_tokens = [], arguments.rows * arguments.new_tokens
    for number in range(arguments.rounds):
        free = seconds([{}] * arguments.rows, arguments.new_tokens)
        own = [{"json_schema": schema(f"story_{number}_{row}")} for row in range(arguments.rows)]
        constrained = seconds(own, arguments.new_tokens)
        print(f"free: {num_tokens / free:.0f} tokens/s, constrained: {num_tokens / constrained:.0f} tokens/s")
        shares.append(free / constrained)
    print(f"share: {statistics.median(shares):.2f}")


if __name__ == "__main__":
    main()
