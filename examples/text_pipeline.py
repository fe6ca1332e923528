"""The text-generation pipeline, with its inputs in one continuous batch. Usage: python text_pipeline.py [MODEL]"""

import sys

from hf_paged import pipeline  # Was: from transformers import pipeline

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
generator = pipeline("text-generation", name)

# There is no batch size to choose, and no padding.
prompts = (f"One fact about {topic} is that" for topic in ("owls", "glaciers", "the violin", "bread"))
for (answer,) in generator(prompts, max_new_tokens=20, do_sample=False):
    print(repr(answer["generated_text"]))
print(generator.model.engine.stats())
