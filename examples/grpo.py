"""TRL's GRPOTrainer with a LoRA. `enable()` is the only line for hf_paged. Usage: python grpo.py [MODEL]

It needs `pip install trl peft`. The toy reward favours capital letters.
"""

import sys
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import hf_paged

hf_paged.enable()


def capitals(completions, **_):
    return [sum(map(str.isupper, text)) / max(1, len(text)) for text in completions]


name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = Dataset.from_dict({"prompt": ["My favourite place is", "The best book is"]})
lora = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
with tempfile.TemporaryDirectory() as folder:
    on_gpu = torch.cuda.is_available()
    config = GRPOConfig(folder, max_steps=2, max_completion_length=12, use_cpu=not on_gpu, bf16=on_gpu)
    trainer = GRPOTrainer(name, capitals, config, prompts, peft_config=lora)
    trainer.train()
print(trainer.model.engine.stats())
