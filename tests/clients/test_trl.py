import pytest
import torch

import hf_paged
from tests.cli.tiny_checkpoint import save_tiny_checkpoint, tiny_tokenizer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("bf16", [False, True])
def test_grpo_trains_on_the_engines_rollouts(tmp_path, bf16):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def distinct_characters(completions, **kwargs):
        return [float(len(set(completion))) for completion in completions]

    model = hf_paged.AutoModelForCausalLM.from_pretrained(save_tiny_checkpoint(tmp_path / "model"))
    before = model.lm_head.weight.detach().clone()
    config = GRPOConfig(
        output_dir=str(tmp_path / "run"), max_steps=3, per_device_train_batch_size=8, num_generations=4, bf16=bf16,
        max_completion_length=12, learning_rate=1e-2, use_cpu=True, report_to=[], save_strategy="no",
    )  # fmt: skip
    prompts = Dataset.from_dict({"prompt": ["Write down some letters, please:", "Count:", "Hello", "And then"] * 2})
    GRPOTrainer(model, distinct_characters, config, prompts, processing_class=tiny_tokenizer()).train()
    stats = model.engine.stats()
    assert stats.steps >= 3
    assert (stats.fallbacks, stats.blocks_used, model.engine.cache.nbytes) == (0, 0, 0)
    assert not torch.equal(model.lm_head.weight, before)
