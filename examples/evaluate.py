"""Multiple choice by likelihood, with shots and questions computed once. Usage: python evaluate.py [MODEL]"""

import sys

from hf_paged import AutoModelForCausalLM, AutoTokenizer

SHOTS = "Q: What do bees make?\nA: honey\n\nQ: What do cows drink?\nA: water\n\n"
# The first answer is the right one.
QUESTIONS = {
    "What do hens lay?": ["eggs", "small stones", "carpets"],
    "Where do fish live?": ["in water", "in trees", "on the moon"],
    "What falls in winter?": ["snow", "warm sand", "honey"],
}

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")

pairs = [
    (tokenizer(f"{SHOTS}Q: {question}\nA:").input_ids, tokenizer(f" {answer}", add_special_tokens=False).input_ids)
    for question, answers in QUESTIONS.items()
    for answer in answers
]
scores = iter(model.engine.score(pairs))
for question, answers in QUESTIONS.items():
    logprob, best = max((next(scores).logprob, answer) for answer in answers)
    print(f"{question} {best} ({logprob:.2f})")
num_tokens = sum(len(context) + len(answer) for context, answer in pairs)
print(f"{model.engine.stats().computed_tokens} of {num_tokens} tokens were computed")
