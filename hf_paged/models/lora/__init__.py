"""PEFT's LoRA adapters on the engine. Nothing here imports PEFT: a model that uses it has done so already."""
