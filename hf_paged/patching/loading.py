"""`from_pretrained` a tensor at a time, into a model that was built without weights.

Stock's loader keeps every file mapped until it is done, so the unquantized weights would all count as memory.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from hf_paged.distributed.checkpoint import Checkpoint, NotSliceable, find_files
from hf_paged.distributed.quantized import CompressedCheckpoint
from hf_paged.distributed.slices import load_slices
from hf_paged.distributed.sublayers import Plan
from hf_paged.notices import warn
from hf_paged.quantization.compressed import is_readable
from hf_paged.quantization.foreign import adopt_compressed
from hf_paged.quantization.in_place import check_bits, quantize_in_place
from hf_paged.quantization.rounding import Scheme
from hf_paged.quantization.saving import Quantizer, expanded_precisions
from hf_paged.quantization.targets import choose_targets

_HUB_DEFAULTS = {
    "cache_dir": None, "force_download": False, "local_files_only": False, "proxies": None, "revision": "main",
    "subfolder": "", "token": None,
}  # fmt: skip
_BUILD_ARGUMENTS = ("attn_implementation", "experts_implementation")
# They change nothing here.
_IDLE_ARGUMENTS = ("low_cpu_mem_usage", "weights_only", "_commit_hash", "_from_auto", "_from_pipeline")


def load(stock_load: Callable[..., Any], scheme: Scheme | None, /, *args: Any, **stock: Any) -> Any:
    """What `stock_load`, a class's own `from_pretrained`, returns, with quantized weights kept or made so."""
    if scheme or is_compressed(*args, **stock):
        if stock.get("quantization_config") is None:  # It would replace the checkpoint's own.
            stock.pop("quantization_config", None)
        try:
            return Loader(stock_load, scheme, *args, **stock).load_whole()
        except NotSliceable as cause:
            if scheme:
                warn(f"the model is loaded at full size and then quantized, since {str(cause).partition('; ')[0]}")
    loaded = stock_load(*args, **stock)
    if scheme:
        model = loaded[0] if stock.get("output_loading_info") else loaded
        adopt_compressed(model)
        quantize_in_place(model, scheme)
    return loaded


def is_compressed(pretrained_model_name_or_path: Any = None, *_: Any, config: Any = None, **stock: Any) -> bool:
    """Whether `from_pretrained` with these arguments would read a compressed-tensors checkpoint that suits us."""
    if stock.get("quantization_config") is not None or stock.get("gguf_file"):
        return False
    if isinstance(config, transformers.PreTrainedConfig):
        return is_readable(_quantization_of(config))
    if config is None and pretrained_model_name_or_path is None:
        return False
    with suppress(OSError, ValueError):  # Stock's loader says what is wrong.
        name, hub = str(config or pretrained_model_name_or_path), {x: stock[x] for x in _HUB_DEFAULTS if x in stock}
        fields, _ = transformers.PreTrainedConfig.get_config_dict(name, **hub)
        return is_readable(fields.get("quantization_config"))
    return False


class Loader:
    """Takes `from_pretrained`'s arguments. It raises `NotSliceable` for what only stock's loader can do."""

    def __init__(
        self, stock_load: Any, scheme: Scheme | None, /, pretrained_model_name_or_path: Any, *others: Any, **stock: Any
    ) -> None:
        if others or pretrained_model_name_or_path is None:
            raise NotSliceable("it is not given by its name alone")
        self._class: Any = getattr(stock_load, "__self__", object)
        self.scheme, self._name = scheme, str(pretrained_model_name_or_path)
        self._rest = rest = {key: value for key, value in stock.items() if key not in _IDLE_ARGUMENTS}
        self._hub = {key: value for key in _HUB_DEFAULTS if (value := rest.pop(key, None)) is not None}
        self._build_options = {key: value for key in _BUILD_ARGUMENTS if (value := rest.pop(key, None)) is not None}
        self._files = rest.pop("variant", None), rest.pop("use_safetensors", None)
        self._config, self._generation_config = rest.pop("config", None), rest.pop("generation_config", None)
        self._trusts_code = rest.pop("trust_remote_code", None)
        older_dtype = rest.pop("torch_dtype", None)
        self._dtype = rest.pop("dtype", None) or older_dtype or "auto"
        self.device_map = rest.pop("device_map", None)
        self._locate = partial(cached_file, self._name, _raise_exceptions_for_missing_entries=False, **self._hub)

    def load_whole(self) -> Any:
        if self._locate("adapter_config.json"):
            raise NotSliceable("it comes with an adapter")
        device, config = _only_device(self.device_map), self.read_config()
        checkpoint = self.open(config)
        model = self.build(config, self.choose_dtype(config, checkpoint))
        self.fill(model, Plan(), checkpoint, device)
        model.hf_quantizer = Quantizer()
        return model

    def read_config(self) -> Any:
        if isinstance(self._config, transformers.PreTrainedConfig):
            config, unused = deepcopy(self._config), self._rest
        else:
            config, unused = transformers.AutoConfig.from_pretrained(
                self._config or self._name,
                return_unused_kwargs=True,
                trust_remote_code=self._trusts_code,
                **self._hub | self._rest,
            )
        if refused := [key for key, value in self._rest.items() if key in unused and value not in (None, False)]:
            raise self.refusal(refused)
        if (found := _quantization_of(config)) and not is_readable(found):
            raise ValueError(
                "the checkpoint is quantized in a way that hf_paged can neither change nor shard; leave out quantize "
                "and tp_size, or load the unquantized model"
            )
        if found and self.scheme:
            check_bits(min(x["weights"]["num_bits"] for x in found["config_groups"].values()), self.scheme)
        config.name_or_path = self._name
        return config

    def refusal(self, arguments: list[str]) -> ValueError:
        return NotSliceable(f"only stock's loader takes {', '.join(arguments)}")

    def open(self, config: Any) -> Checkpoint:
        return (CompressedCheckpoint if _quantization_of(config) else Checkpoint)(
            find_files(self._locate, *self._files)
        )

    def choose_dtype(self, config: Any, checkpoint: Checkpoint) -> torch.dtype:
        chosen = (config.dtype or checkpoint.first_float_dtype()) if self._dtype == "auto" else self._dtype
        dtype = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise ValueError(f"dtype must be 'auto' or a floating-point type such as 'bfloat16', not {chosen!r}")
        return dtype

    def build(self, config: Any, dtype: torch.dtype) -> Any:
        """The model without weights."""
        from accelerate import init_empty_weights

        config = deepcopy(config)
        for part in (config, config.get_text_config(decoder=True)):  # Saving describes the weights anew.
            vars(part).pop("quantization_config", None)
        if issubclass(self._class, transformers.PreTrainedModel):
            build = self._class._from_config
        else:
            build = partial(transformers.AutoModelForCausalLM.from_config, trust_remote_code=self._trusts_code)
        with init_empty_weights(include_buffers=False):
            return build(config, dtype=dtype, **self._build_options).eval()

    def fill(self, model: Any, plan: Plan, checkpoint: Checkpoint, device: torch.device) -> None:
        targets = choose_targets(model, self.scheme) if self.scheme else {}
        load_slices(model, plan, checkpoint, device, targets | expanded_precisions(checkpoint.metadata))
        model.to(device)
        model.adjust_generation_fn(
            self._generation_config, True, None, self._name, **_HUB_DEFAULTS | self._hub,
            trust_remote_code=self._trusts_code,
        )  # fmt: skip


def _quantization_of(config: Any) -> dict[str, Any] | None:
    parts = config, config.get_text_config(decoder=True)
    found = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)
    return found if found is None or isinstance(found, dict) else found.to_dict()


def _only_device(device_map: Any) -> torch.device:
    if device_map is None:
        return torch.get_default_device()
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        if torch.cuda.device_count() < 2:
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    elif not isinstance(device_map, dict) and device_map != "disk":
        return torch.device(device_map)
    raise NotSliceable("device_map spreads it over several devices")
