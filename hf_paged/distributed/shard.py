"""One rank's part of a model, and the modules that join the ranks' results."""

from copy import copy
from typing import Any

from torch import Tensor, nn

from hf_paged.distributed.partition import aligned_parts
from hf_paged.distributed.sublayers import Plan
from hf_paged.distributed.tp_group import TPGroup
from hf_paged.models.errors import Unsupported
from hf_paged.models.inspection import names_in
from hf_paged.models.mixins import Redirected, add_mixin
from hf_paged.models.step import current_step


class Shard:
    """The model and each of its split modules hold it as `_paged_shard`. It holds none of them, so that dropping the
    model frees it at once, which the other ranks then hear of."""

    def __init__(self, tp_group: TPGroup, whole_model: Any) -> None:
        self.tp_group = tp_group
        self.whole_shapes = [tuple(x.shape) for x in whole_model.parameters()]
        self.vocab_size = len(whole_model.get_input_embeddings().weight)
        self.vocabularies = aligned_parts(self.vocab_size, tp_group.size)  # Each rank's tokens.
        self._shapes: dict[str, dict[str, Any]] = {}  # Of the slices, by module path and parameter name.

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a sharded model cannot be copied or pickled; load it again with from_pretrained")

    def attach(self, model: Any, plan: Plan) -> None:
        """Makes the modules, which hold their slices by now, compute with them."""
        model._paged_shard = self
        for path, module in model.named_modules():
            if module in plan.cuts:
                module._paged_shard = self
                self._shapes[path] = {name: getattr(module, name).shape for name in plan.cuts[module]}
                if isinstance(module, nn.Linear):
                    module.out_features, module.in_features = module.weight.shape
        for attention, counts in plan.heads.items():
            _set_head_counts(attention, *counts)
        for module in plan.summed:
            add_mixin(module, SummedLinear if isinstance(module, nn.Linear) else SummedExperts)
        embedding = model.get_input_embeddings()
        # `padding_idx` only matters to gradients, and may lie outside the slice.
        embedding.num_embeddings, embedding.padding_idx = len(embedding.weight), None
        add_mixin(embedding, SummedEmbedding)
        add_mixin(model.get_output_embeddings(), GatheredHead)

    def check_whole(self, model: nn.Module) -> None:
        """Raises `Unsupported` if a split module is not the one that was loaded. It would take a part for the whole."""
        modules = dict(model.named_modules())
        for path, shapes in self._shapes.items():
            module = modules.get(path)
            is_same = module is not None and shard_of(module) is self
            if not is_same or any(getattr(getattr(module, name), "shape", None) != shapes[name] for name in shapes):
                raise Unsupported(
                    f"a sharded layer has been wrapped, resized or replaced ({path}); merge adapters and other changes "
                    "into a checkpoint first"
                )


def shard_of(module: nn.Module) -> Shard | None:
    return vars(module).get("_paged_shard")


def _set_head_counts(attention: Any, num_heads: int, num_kv_heads: int) -> None:
    counts = dict.fromkeys(("num_heads", "num_attention_heads"), num_heads)
    counts |= dict.fromkeys(("num_key_value_heads", "num_kv_heads"), num_kv_heads)
    counts["num_key_value_groups"] = num_heads // num_kv_heads
    own = vars(attention)
    own.update({name: count for name, count in counts.items() if name in own})
    # Phi-3 reads a count from its config, which must go on describing the whole model to everyone else.
    if from_config := {name: counts[name] for name in names_in(type(attention).forward) if name in counts.keys() - own}:
        own["config"] = copy(own["config"])
        vars(own["config"]).update(from_config)


def _is_probing() -> bool:
    """A rank probes on its own, at any time. It takes its slices for a small whole model, and talks to no other."""
    step = current_step.get()
    return step is not None and step.is_probe


class Joined:
    """A mixin for a module whose own result is only a part. A kernel that stands in for it must call `join`."""

    _paged_shard: Shard

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.join(super().forward(*args, **kwargs))  # type: ignore[misc]

    def join(self, part: Tensor) -> Tensor:
        return part if _is_probing() else self._combine(part)

    def _combine(self, part: Tensor) -> Tensor:
        return self._paged_shard.tp_group.sum(part)


class SummedLinear(Joined):
    """Split by input feature. Only rank 0 has the bias, so the sum holds it once."""


class SummedExperts(Joined, Redirected):
    """Split by inner feature. A module has one mixin, so this one must be the `Redirected` that containers get."""


class GatheredHead(Joined):
    """Split by vocabulary. Only rank 0, which chooses the tokens, gets whole rows."""

    def _combine(self, part: Tensor) -> Tensor:
        return self._paged_shard.tp_group.gather_columns(part, list(map(len, self._paged_shard.vocabularies)))


class SummedEmbedding(Redirected):
    """Split by vocabulary. A rank gives zeros for the tokens of the others. The class's own forward may scale rows."""

    _paged_shard: Shard

    def forward(self, token_ids: Tensor) -> Tensor:
        look_up, tp_group = super().forward, self._paged_shard.tp_group  # type: ignore[misc]
        own = self._paged_shard.vocabularies[tp_group.rank]
        if _is_probing():
            return look_up(token_ids % len(own))
        offsets = token_ids - own.start
        held = offsets.clamp(0, len(own) - 1)
        return tp_group.sum(look_up(held).masked_fill((held != offsets)[..., None], 0))
