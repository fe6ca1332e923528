"""`from_pretrained(tp_size=N)`: this rank's slices, loaded into a model that was built without weights."""

from typing import Any, NoReturn

import torch

from hf_paged.distributed.launch import choose_device, is_launched, join_tp_group, start_ranks
from hf_paged.distributed.plans import plan_split
from hf_paged.distributed.quantized import CompressedCheckpoint
from hf_paged.distributed.shard import Shard
from hf_paged.distributed.tp_group import TPGroup
from hf_paged.models.mixins import add_mixin
from hf_paged.patching.generation import PagedGeneration
from hf_paged.patching.loading import Loader
from hf_paged.quantization.rounding import Scheme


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


class ShardLoader(Loader):
    def __init__(self, stock_load: Any, scheme: Scheme | None, /, *args: Any, tp_size: Any, **stock: Any) -> None:
        if type(tp_size) is not int or tp_size < 1:
            raise ValueError(f"tp_size must be the number of ranks, an integer of at least 1, not {tp_size!r}")
        stock.pop("attn_implementation", None)  # A sharded model never runs stock's attention.
        super().__init__(stock_load, scheme, *args, **stock)
        if str(self.device_map) not in ("None", "auto", "cpu"):
            raise ValueError(f"with tp_size each rank takes one device; leave out device_map={self.device_map!r}")
        self._tp_size, self._device = tp_size, choose_device(tp_size, wants_cpu=str(self.device_map) == "cpu")

    def join(self) -> TPGroup:
        if not is_launched(self._tp_size):
            self._check(self.read_config())  # Or we might advise a launch that cannot work either.
            start_ranks(self._tp_size)
        return join_tp_group(self._device)

    def load(self, tp_group: TPGroup) -> Any:
        config = self.read_config()
        self._check(config)
        checkpoint = self.open(config)
        model = self.build(config, self.choose_dtype(config, checkpoint))
        is_quantized = bool(self.scheme) or isinstance(checkpoint, CompressedCheckpoint)
        plan = plan_split(model, tp_group.rank, tp_group.size, is_quantized)
        shard = Shard(tp_group, model)
        self.fill(model, plan, checkpoint, tp_group.device)
        shard.attach(model, plan)
        add_mixin(model, ShardedGeneration)
        return model.requires_grad_(False)

    def refusal(self, arguments: list[str]) -> ValueError:
        return ValueError(f"{arguments} cannot be combined with tp_size; leave them out, or use tp_size=1")

    def _check(self, config: Any) -> None:
        """Raises ValueError unless the model splits `tp_size` ways."""
        plan_split(self.build(config, torch.float32), 0, self._tp_size)
