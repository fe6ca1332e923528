"""What the server needs to know of a model and its engine. Nothing else in this package looks inside them."""

from typing import Any

from hf_paged.config import PagedConfig
from hf_paged.engine.engine import Engine
from hf_paged.patching.patch import patch
from hf_paged.server.adapters import Adapters
from hf_paged.server.config import ServerConfig

# Of one prompt, in a step for which other clients wait. A CPU computes a prompt about as fast in chunks of this size.
_CPU_CHUNK_TOKENS = 64


class ServedModel:
    def __init__(self, model: Any, config: ServerConfig, tokenizer_eos_id: int | None) -> None:
        if not hasattr(model, "engine"):
            patch(model, PagedConfig(frozen_weights=True))
        self.engine: Engine = model.engine
        model = self.engine.model  # Without any wrapper.
        # An empty call sizes the cache. If the model cannot be served, it fails here and not on every request.
        self.engine.generate([])

        self.name: str = config.model_id or model.name_or_path or type(model).__name__
        self.adapters = Adapters(self.engine, self.name, config.lora_adapters)
        self.device = model.device
        if self.device.type == "cpu" and self.engine.config.max_batch_tokens is None:
            self.engine.client.max_chunk = _CPU_CHUNK_TOKENS
        self.vocab_size: int = self.engine.snapshot().model.num_logits
        self.generation_config = model.generation_config
        eos = self.generation_config.eos_token_id
        eos = tokenizer_eos_id if eos is None else eos
        self.eos_ids: list[int] = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
        self.max_total_tokens = self._max_total_tokens(config.max_total_tokens)
        self.max_input_tokens = config.max_input_tokens or self.max_total_tokens - 1
        if self.max_input_tokens >= self.max_total_tokens:
            raise ValueError(
                f"max_input_tokens ({self.max_input_tokens}) must be below the {self.max_total_tokens} tokens that the "
                "model and its cache allow; lower it"
            )
        self.engine.client.capture_graphs(self.engine.snapshot())

    @property
    def cache_tokens(self) -> int:
        return self.engine.stats().blocks_total * self.engine.config.block_size

    def room_for_new_tokens(self, prompt_length: int, width: int) -> int:
        """The most that each of `width` continuations of a prompt may have."""
        block_size = self.engine.config.block_size
        shared_blocks, rest = divmod(prompt_length, block_size)
        own_blocks = (self.engine.stats().blocks_total - shared_blocks) // width
        return max(1, min(self.max_total_tokens - prompt_length, own_blocks * block_size - rest))

    def _max_total_tokens(self, asked: int | None) -> int:
        model = self.engine.snapshot().model
        hard_limits = {
            "that the cache holds": self.cache_tokens,
            "that the model has positions for": model.max_positions,
            "of the model's sliding window": model.spec.stock_window,
        }
        limit, cause = min((limit, cause) for cause, limit in hard_limits.items() if limit)
        if asked is None:
            return int(min(limit, model.context_length or limit))
        if asked > limit:
            raise ValueError(f"max_total_tokens ({asked}) is more than the {limit} tokens {cause}; lower it")
        return asked
