"""`from_pretrained(tp_size=N)`: this rank's slices, loaded into a model that was built without weights."""

from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn

import torch
import transformers
from transformers.utils import cached_file

from hf_paged.distributed.checkpoint import Checkpoint, find_files
from hf_paged.distributed.launch import choose_device, is_launched, join_tp_group, start_ranks
from hf_paged.distributed.plans import plan_split
from hf_paged.distributed.shard import Shard
from hf_paged.distributed.slices import load_slices
from hf_paged.distributed.tp_group import TPGroup
from hf_paged.models.mixins import add_mixin
from hf_paged.patching.generation import PagedGeneration

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# They change nothing that a sharded model does.
_IDLE_ARGUMENTS = ("attn_implementation", "low_cpu_mem_usage", "weights_only")


class ShardedGeneration(PagedGeneration):
    """Refuses what would take this rank's slices for the whole model."""

    def _report_fallback(self, cause: str) -> NoReturn:
        raise ValueError(f"{cause}. That needs stock generate(), which cannot run a sharded model; use tp_size=1")

    def _needs_whole_weights(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "a sharded model cannot be saved, resized or asked for its state_dict: each rank holds a slice of the "
            "weights. Load it with tp_size=1"
        )

    state_dict = save_pretrained = push_to_hub = resize_token_embeddings = _needs_whole_weights


class ShardLoader:
    """Takes `from_pretrained`'s arguments."""

    def __init__(self, pretrained_model_name_or_path: Any, *, tp_size: Any, **stock: Any) -> None:
        if type(tp_size) is not int or tp_size < 1:
            raise ValueError(f"tp_size must be the number of ranks, an integer of at least 1, not {tp_size!r}")
        self._name, self._tp_size = str(pretrained_model_name_or_path), tp_size
        self._rest = rest = {key: value for key, value in stock.items() if key not in _IDLE_ARGUMENTS}
        self._hub = {key: value for key in _HUB_ARGUMENTS if (value := rest.pop(key, None)) is not None}
        self._files = rest.pop("variant", None), rest.pop("use_safetensors", None)
        self._config, self._generation_config = rest.pop("config", None), rest.pop("generation_config", None)
        self._trusts_code = rest.pop("trust_remote_code", False)
        older_dtype = rest.pop("torch_dtype", None)
        self._dtype = rest.pop("dtype", None) or older_dtype or "auto"
        device_map = rest.pop("device_map", None)
        if str(device_map) not in ("None", "auto", "cpu"):
            raise ValueError(f"with tp_size each rank takes one device; leave out device_map={device_map!r}")
        self._device = choose_device(tp_size, wants_cpu=str(device_map) == "cpu")

    def join(self) -> TPGroup:
        if not is_launched(self._tp_size):
            self._check(self._read_config())  # Or we might advise a launch that cannot work either.
            start_ranks(self._tp_size)
        return join_tp_group(self._device)

    def load(self, tp_group: TPGroup) -> Any:
        config = self._read_config()
        self._check(config)
        locate = partial(cached_file, self._name, _raise_exceptions_for_missing_entries=False, **self._hub)
        checkpoint = Checkpoint(find_files(locate, *self._files))
        model = self._build(config, self._choose_dtype(config, checkpoint))
        plan = plan_split(model, tp_group.rank, tp_group.size)
        shard = Shard(tp_group, model)
        load_slices(model, plan, checkpoint, tp_group.device)
        shard.attach(model, plan)
        add_mixin(model, ShardedGeneration)
        if self._generation_config is not None:
            model.generation_config = deepcopy(self._generation_config)
        else:
            with suppress(OSError):  # It has none, and keeps what it took from its config.
                model.generation_config = transformers.GenerationConfig.from_pretrained(self._name, **self._hub)
        return model.to(tp_group.device).eval()

    def _read_config(self) -> Any:
        if isinstance(self._config, transformers.PreTrainedConfig):
            config, unused = deepcopy(self._config), self._rest
        else:
            config, unused = transformers.AutoConfig.from_pretrained(
                self._config or self._name,
                return_unused_kwargs=True,
                trust_remote_code=self._trusts_code,
                **self._hub | self._rest,
            )
        refused = [key for key, value in self._rest.items() if key in unused and value not in (None, False)]
        if refused:
            raise ValueError(f"{refused} cannot be combined with tp_size; leave them out, or use tp_size=1")
        if getattr(config, "quantization_config", None):
            raise ValueError("quantized weights cannot be sharded; use tp_size=1, or the unquantized model")
        config.name_or_path = self._name
        return config

    def _choose_dtype(self, config: Any, checkpoint: Checkpoint) -> torch.dtype:
        chosen = (config.dtype or checkpoint.first_float_dtype()) if self._dtype == "auto" else self._dtype
        dtype = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise ValueError(f"dtype must be 'auto' or a floating-point type such as 'bfloat16', not {chosen!r}")
        return dtype

    def _check(self, config: Any) -> None:
        """Raises ValueError unless the model splits `tp_size` ways."""
        plan_split(self._build(config, torch.float32), 0, self._tp_size)

    def _build(self, config: Any, dtype: torch.dtype) -> Any:
        """The model without weights."""
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            build = transformers.AutoModelForCausalLM.from_config
            return build(deepcopy(config), dtype=dtype, trust_remote_code=self._trusts_code).eval()
