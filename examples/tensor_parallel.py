"""One model split over several processes. Every rank runs this script; tensor_parallel.sh starts them.

Usage: torchrun --standalone --nproc-per-node 2 tensor_parallel.py [MODEL]
"""

import json
import os
import sys

from hf_paged import AutoModelForCausalLM, AutoTokenizer

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
rank, num_ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", tp_size=num_ranks)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

prompts = ["The largest planet is", "To make a good cup of tea, first"]
inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
outputs = model.generate(**inputs, max_new_tokens=16)

report = {
    "rank": rank,
    "parameters": sum(parameter.numel() for parameter in model.parameters()),
    "engine_steps": model.engine.stats().steps,
    "texts": tokenizer.batch_decode(outputs, skip_special_tokens=True),
}
sys.stdout.write(json.dumps(report) + "\n")  # In one piece, as the ranks share the terminal.
