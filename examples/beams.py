"""Beams share the blocks of their prompt and of their common past. Usage: python beams.py [MODEL]"""

import sys

from hf_paged import AutoModelForCausalLM, AutoTokenizer

NUM_BEAMS = 4

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")

story = (
    "The ferry left the harbour at dawn with twelve passengers, a crate of apples and a very old dog. "
    "By noon the fog was so thick that the captain stopped the engine and"
)
inputs = tokenizer(story, return_tensors="pt").to(model.device)
found = model.generate(
    **inputs,
    num_beams=NUM_BEAMS,
    num_return_sequences=NUM_BEAMS,
    max_new_tokens=24,
    return_dict_in_generate=True,
    output_scores=True,
)

for score, sequence in zip(found.sequences_scores, found.sequences, strict=True):
    print(f"{score:.3f} {tokenizer.decode(sequence[inputs.input_ids.shape[1] :], skip_special_tokens=True)!r}")
unshared = NUM_BEAMS * -(-(found.sequences.shape[1] - 1) // model.engine.config.block_size)
print(f"{model.engine.stats().peak_blocks_used} blocks at the peak; a cache for each beam would take {unshared}")
