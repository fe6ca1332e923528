"""`from_pretrained(tp_size=N)`: this rank's slices, loaded into a model that was built without weights."""

from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn

import torch
import transformers
from torch import nn
from transformers.utils import cached_file

from hf_paged.distributed.checkpoint import Checkpoint, find_files
from hf_paged.distributed.launch import choose_device, is_launched, join_tp_group, start_ranks
from hf_paged.distributed.partition import Split
from hf_paged.distributed.plans import split_modules, widths_of
from hf_paged.distributed.shard import GatheredHead, Shard, SummedEmbedding, SummedLinear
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
            self._build(self._read_config(), torch.float32)  # Or we might advise a launch that cannot work either.
            start_ranks(self._tp_size)
        return join_tp_group(self._device)

    def load(self, tp_group: TPGroup) -> Any:
        config = self._read_config()
        self._build(config, torch.float32)
        locate = partial(cached_file, self._name, _raise_exceptions_for_missing_entries=False, **self._hub)
        checkpoint = Checkpoint(find_files(locate, *self._files))
        family = self._build(config, self._choose_dtype(config, checkpoint))
        model, shard = family.model, Shard(tp_group, widths_of(family))
        _fill(family, shard, checkpoint)
        for module, split in split_modules(family).items():
            _adapt(module, split, shard)
        model._paged_shard = shard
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

    def _build(self, config: Any, dtype: torch.dtype) -> Any:
        """The model without weights, if it splits `tp_size` ways."""
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            model = transformers.AutoModelForCausalLM.from_config(deepcopy(config), dtype=dtype).eval()
        if (family := family_of(model)) is None:
            raise ValueError(f"hf_paged cannot shard {type(model).__name__}; use tp_size=1")
        if obstacle := family.unsupported():
            raise ValueError(f"this model cannot be sharded, since {obstacle}; use tp_size=1")
        if self._tp_size > (most := widths_of(family).max_ranks):
            raise ValueError(
                f"tp_size={self._tp_size} is too many for a model with {family.num_heads} attention heads; use at most "
                f"tp_size={most}, started with `torchrun --standalone --nproc-per-node {most} SCRIPT.py`"
            )
        return family


def _fill(family: Any, shard: Shard, checkpoint: Checkpoint) -> None:
    model, splits = family.model, split_modules(family)
    is_tied = model.config.tie_word_embeddings
    places = [
        (f"{path}.{kind}", module, kind, empty)
        for path, module in model.named_modules()
        for kind, empty in module.named_parameters(recurse=False)
    ]
    # The largest first: while one is read, its pages in the file count as memory too.
    for name, module, kind, empty in sorted(places, key=lambda place: -place[3].numel()):
        # OPT's checkpoints were saved from the model without its head.
        names = [name, name.removeprefix(f"{model.base_model_prefix}.")]
        if is_tied and module is family.embedding:
            names.append("lm_head.weight")
        stored = next((candidate for candidate in names if candidate in checkpoint.paths), None)
        if stored is None:
            if is_tied and module is model.lm_head:
                continue
            raise ValueError(f"the checkpoint lacks {name}; a sharded model cannot make up missing weights")
        if (shape := checkpoint.shape(stored)) != empty.shape:
            raise ValueError(f"{stored} is {shape} in the checkpoint, but the config makes it {tuple(empty.shape)}")
        index = shard.partition.index(splits[module]) if module in splits else (slice(None),)
        if len(index) > empty.dim():  # The bias of a layer whose results are summed.
            index = (slice(None),)
            if shard.tp_group.rank:
                setattr(module, kind, None)
                continue
        part = checkpoint.read(stored, index, empty.dtype, shard.tp_group.device)
        setattr(module, kind, nn.Parameter(part, requires_grad=False))
        if is_tied and module is model.lm_head and torch.equal(part, family.embedding.weight):
            module.weight = family.embedding.weight
        del part
    if model.lm_head.weight.is_meta:
        model.lm_head.weight = family.embedding.weight


def _adapt(module: Any, split: Split, shard: Shard) -> None:
    module._paged_shard = shard
    if isinstance(module, nn.Embedding):
        module.num_embeddings = len(module.weight)
        add_mixin(module, SummedEmbedding)
        return
    module.out_features, module.in_features = module.weight.shape
    if split is Split.VOCABULARY:
        add_mixin(module, GatheredHead)
    elif split.dim == 1:
        add_mixin(module, SummedLinear)
