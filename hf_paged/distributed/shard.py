"""One rank's part of a model, and the modules that join the ranks' results."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from hf_paged.distributed.partition import Partition, Widths, aligned_parts
from hf_paged.distributed.plans import split_modules
from hf_paged.distributed.tp_group import TPGroup


class Shard:
    """The model and each of its split modules hold it as `_paged_shard`."""

    def __init__(self, tp_group: TPGroup, widths: Widths) -> None:
        self.tp_group = tp_group
        self.widths = widths
        self.partition = Partition(widths, tp_group.rank, tp_group.size)
        self.vocabulary_sizes = [len(part) for part in aligned_parts(widths.vocabulary, tp_group.size)]

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a sharded model cannot be copied or pickled; load it again with from_pretrained")

    def find_replaced(self, family: Any) -> nn.Module | None:
        """A module that should hold a slice and is not the one that was loaded. It would take a part for the whole."""
        for module, split in split_modules(family).items():
            part = self.partition.index(split)[-1]
            if (
                shard_of(module) is not self
                or module.get_parameter("weight").shape[split.dim] != part.stop - part.start
            ):
                return module
        return None


def shard_of(module: nn.Module) -> Shard | None:
    return vars(module).get("_paged_shard")


class JoinedLinear:
    """A mixin for a linear layer whose own result is only a part. A kernel that stands in for it must call `join`."""

    _paged_shard: Shard

    def forward(self: Any, hidden: Tensor) -> Tensor:
        return self.join(functional.linear(hidden, self.weight, self.bias))

    def join(self, part: Tensor) -> Tensor:
        raise NotImplementedError


class SummedLinear(JoinedLinear):
    """Split by input feature. Only rank 0 has the bias, so the sum holds it once."""

    def join(self, part: Tensor) -> Tensor:
        return self._paged_shard.tp_group.sum(part)


class GatheredHead(JoinedLinear):
    """Split by vocabulary. Only rank 0, which chooses the tokens, gets whole rows."""

    def join(self, part: Tensor) -> Tensor:
        return self._paged_shard.tp_group.gather_columns(part, self._paged_shard.vocabulary_sizes)


class SummedEmbedding:
    """Split by vocabulary. A rank gives zeros for the tokens of the others."""

    def forward(self: Any, token_ids: Tensor) -> Tensor:
        offsets = token_ids - self._paged_shard.partition.vocabulary.start
        held = offsets.clamp(0, len(self.weight) - 1)
        rows = functional.embedding(held, self.weight).masked_fill((held != offsets)[..., None], 0)
        return self._paged_shard.tp_group.sum(rows)
