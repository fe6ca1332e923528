"""What the launcher's flags mean for the model, the engine and the server."""

import json
import logging
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_paged.cli.adapter_flag import Adapter
from hf_paged.cli.launcher_flags import DEFAULT_PORT, LOOPBACK
from hf_paged.cli.parsing import UserError
from hf_paged.server.config import ServerConfig

if TYPE_CHECKING:
    from hf_paged.config import PagedConfig

_LOG_LEVELS = {"trace": logging.DEBUG, "debug": logging.DEBUG, "info": logging.INFO, "warn": logging.WARNING,
               "warning": logging.WARNING, "error": logging.ERROR, "off": logging.CRITICAL}  # fmt: skip
_GPU_SHARE = 0.9  # The engine's own default.


class LaunchPlan:
    """The constructor checks all that can be checked before the model is loaded."""

    def __init__(self, flags: dict[str, Any]) -> None:
        if "model_id" not in flags:
            raise UserError("name the model with --model-id or MODEL_ID")
        for one, other in (("max_input_length", "max_input_tokens"), ("cache_memory", "max_batch_total_tokens")):
            if one in flags and other in flags:
                raise UserError(f"--{one} and --{other} set the same limit; give only one".replace("_", "-"))
        if "max_input_length" in flags:
            flags = flags | {"max_input_tokens": flags["max_input_length"]}
        if flags.get("max_total_tokens", 0) > flags.get("max_batch_total_tokens", float("inf")):
            raise UserError("--max-batch-total-tokens must be at least --max-total-tokens")
        self._flags = flags
        self.model_id: str = flags["model_id"]
        self.dtype: str = flags.get("dtype", "auto")
        self.quantize: str | None = flags.get("quantize")
        self.adapters: list[Adapter] = flags.get("lora_adapters", [])
        self.address: tuple[str, int] = flags.get("hostname", LOOPBACK), flags.get("port", DEFAULT_PORT)
        self.grace_seconds: int = flags.get("graceful_termination_timeout", 90)
        self.logs_json: bool = flags.get("json_output", False)
        self.log_level = _log_level(flags.get("log_level", "info"))
        self.chat_template = _chat_template(flags.get("tokenizer_config_path"))
        self.where: dict[str, Any] = {key: flags[key] for key in ("revision", "trust_remote_code") if key in flags}
        if cache_dir := flags.get("weights_cache_override") or flags.get("huggingface_hub_cache"):
            self.where["cache_dir"] = cache_dir
        try:
            given = {field.name: flags[field.name] for field in fields(ServerConfig) if field.name in flags}
            given["lora_adapters"] = {adapter.name: adapter.peft_name for adapter in self.adapters} or None
            self.settings = asdict(ServerConfig(**given))
        except ValueError as error:
            raise UserError(str(error)) from None

    def num_shard(self, num_gpus: int) -> int:
        is_sharded = self._flags.get("sharded")
        count = self._flags.get("num_shard", num_gpus if is_sharded else 1)
        if is_sharded is not None and is_sharded != (count > 1):
            raise UserError(f"--sharded {str(is_sharded).lower()} does not go with {count} shard(s); set --num-shard")
        if self.adapters and count > 1:
            raise UserError(
                "--lora-adapters cannot be sharded; pass --num-shard 1, or merge the adapter into the model"
            )
        return int(count)

    def paged_config(self, num_gpus: int) -> "PagedConfig":
        from hf_paged.config import PagedConfig

        flags = self._flags
        size: dict[str, Any] = {"cache_memory": flags.get("cache_memory")}
        if tokens := flags.get("max_batch_total_tokens"):
            size = {"num_blocks": -(-tokens // PagedConfig.block_size)}
        elif num_gpus and "cuda_memory_fraction" in flags and not size["cache_memory"]:
            size = {"cache_memory": flags["cuda_memory_fraction"] * _GPU_SHARE}
        try:
            return PagedConfig(
                frozen_weights=True,
                max_batch_tokens=flags.get("max_batch_prefill_tokens"),
                max_sequences=flags.get("max_batch_size", PagedConfig.max_sequences),
                prefix_caching=flags.get("prefix_caching", True),
                speculation=flags.get("speculation", "off" if flags.get("speculate") == 0 else "auto"),
                cuda_graphs=any(flags.get("cuda_graphs", [1])),
                kv_cache_dtype=flags.get("kv_cache_dtype"),
                **size,
            )
        except ValueError as error:
            raise UserError(str(error)) from None


def _log_level(text: str) -> int:
    """TGI's syntax lists levels for its own modules too, as in `info,text_generation_router=debug`."""
    name = next((part for part in text.lower().split(",") if "=" not in part), "info")
    if name not in _LOG_LEVELS:
        raise UserError(f"--log-level cannot be {text!r}: it must be one of {', '.join(_LOG_LEVELS)}")
    return _LOG_LEVELS[name]


def _chat_template(path: str | None) -> str | dict[str, str] | None:
    if path is None:
        return None
    try:
        template = json.loads(Path(path).read_bytes())["chat_template"]
        return template if isinstance(template, str) else {each["name"]: each["template"] for each in template}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"--tokenizer-config-path must be a JSON file with a chat_template: {error!r}") from None
