"""An ordinary transformers program, with one import changed. Usage: python drop_in.py [MODEL]"""

import sys

from hf_paged import AutoModelForCausalLM, AutoTokenizer  # Was: from transformers import ...

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

prompts = ["The largest planet is", "To make a good cup of tea, first"]
inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
outputs = model.generate(**inputs, max_new_tokens=24)

for text in tokenizer.batch_decode(outputs, skip_special_tokens=True):
    print(repr(text))
print(model.engine.stats())
