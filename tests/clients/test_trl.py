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


@pytest.mark.parametrize(("lora_dropout", "options"), [(0.0, {}), (0.05, {"disable_dropout": True})])
def test_a_lora_is_trained_on_fused_rollouts_with_default_settings(checkpoint, tmp_path, lora_dropout, options):
    """`top_k=1` makes rollouts comparable with stock's. A group is then all alike, so entropy drives the update."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def train():
        rollouts, engines = [], []

        def reward(completions, **kwargs):
            rollouts.append(completions)
            return [0.0] * len(completions)

        def note_engine(gradient):
            if engine := getattr(trainer.model, "engine", None):
                engines.append((engine.cache.nbytes, len(engine.snapshot().model.fused)))

        config = GRPOConfig(
            str(tmp_path), max_steps=3, max_completion_length=12, top_k=1, learning_rate=0.05, entropy_coef=1.0,
            use_cpu=True, report_to=[], save_strategy="no", **options,
        )  # fmt: skip
        assert config.gradient_checkpointing
        assert config.bf16
        torch.manual_seed(0)
        lora = LoraConfig(target_modules="all-linear", lora_dropout=lora_dropout, task_type="CAUSAL_LM")
        prompts = Dataset.from_dict({"prompt": ["Write down some letters, please:"] * 3})
        trainer = GRPOTrainer(checkpoint, reward, config, prompts, peft_config=lora)
        next(x for x in trainer.model.parameters() if x.requires_grad).register_hook(note_engine)
        trainer.train()
        return trainer.model, rollouts, engines

    _, expected, _ = train()
    hf_paged.enable()
    try:
        model, rollouts, engines = train()
    finally:
        hf_paged.disable()
    assert rollouts == expected
    assert rollouts[0] != rollouts[-1]  # So the engine has followed the updates.
    assert engines == [(0, 2)] * 3  # During each backward pass: no memory, and both layers fused.
    stats = model.engine.stats()
    assert stats.steps >= 3
    assert stats.fallbacks == 0
