"""Prompts that start with one text, which is computed only once. Usage: python shared_prefix.py [MODEL]"""

import sys

from hf_paged import AutoModelForCausalLM, AutoTokenizer, PagedConfig, Request

NOTICE = (
    "The town library opens at nine and closes at six. It is shut on Mondays. "
    "Members may borrow five books for three weeks. The reading room is on the second floor.\n"
)

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
# Requests of one call always share a prefix. With frozen weights it is also kept for the next call.
model = AutoModelForCausalLM.from_pretrained(name, device_map="auto", paged_config=PagedConfig(frozen_weights=True))

for openings in (["The library opens at", "Members may borrow"], ["The reading room is on"]):
    prompts = [tokenizer(f"{NOTICE}Remember: {opening}").input_ids for opening in openings]
    hits_before = model.engine.stats().prefix_hit_tokens
    results = model.engine.generate([Request(prompt, tokenizer=tokenizer, max_new_tokens=6) for prompt in prompts])
    for opening, result in zip(openings, results, strict=True):
        print(opening, repr(result.outputs[0].text))
    hits = model.engine.stats().prefix_hit_tokens - hits_before
    print(f"{hits} of {sum(map(len, prompts))} prompt tokens came from the cache")
