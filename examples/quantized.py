"""Four-bit weights and an eight-bit cache, saved and loaded again. Usage: python quantized.py [MODEL]"""

import sys
import tempfile

from hf_paged import AutoModelForCausalLM, AutoTokenizer, PagedConfig, explain

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
with tempfile.TemporaryDirectory() as folder:
    AutoModelForCausalLM.from_pretrained(name, quantize="int4").save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, paged_config=PagedConfig(kv_cache_dtype="int8"))

print(explain(model))
print(f"{model.get_memory_footprint() / 1e6:.0f} MB of weights")
outputs = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=16)
print(tokenizer.decode(outputs[0], skip_special_tokens=True))
