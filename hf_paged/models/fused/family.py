"""What the engine must know about a model architecture."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from hf_paged.models.inspection import has_stock_code, runs_class_forward
from hf_paged.models.mixins import add_mixin
from hf_paged.models.step import PagedStep, PlainModules
from hf_paged.ops.interface import LayerWeights, Norm


class Family(ABC):
    """A view of one model. It is cheap to make, and is made anew for each call since the model may have changed."""

    prefix: ClassVar[str]  # Of transformers' class names.
    layer_mixin: ClassVar[type]
    attention_mixin: ClassVar[type]

    embedding: Any
    layers: list[Any]
    num_heads: int
    num_kv_heads: int
    mlp_width: int
    max_positions: int | None = None
    window: int | None = None  # A sliding window. The engine serves the sequences that never outgrow it.

    def __init__(self, model: Any) -> None:
        self.model = model
        self.shard = vars(model).get("_paged_shard")  # Set if the model holds only a slice of the weights.

    @property
    def head_dim(self) -> int:
        return int(self.layers[0].self_attn.head_dim)

    def patch_layers(self) -> str | None:
        """Patch the layers that are not yet. Returns why one cannot run paged, if one cannot."""
        for index, layer in enumerate(self.layers):
            parts = (
                (layer, "DecoderLayer", self.layer_mixin),
                (getattr(layer, "self_attn", layer), "Attention", self.attention_mixin),
            )
            for module, kind, mixin in parts:
                if not has_stock_code(module, self.prefix + kind) or not runs_class_forward(module):
                    return f"layer {index} has a replaced or compiled forward ({type(module).__name__})"
                add_mixin(module, mixin)
        return None

    @abstractmethod
    def unsupported(self) -> str | None:
        """Why the model as it stands needs stock `generate()`, if it does."""

    @abstractmethod
    def has_plain_trunk(self) -> bool:
        """Whether `enter`, the layers and `leave` can stand in for the modules that contain the layers."""

    @abstractmethod
    def enter(self, step: PagedStep, embeddings: Tensor, positions: Tensor) -> Tensor:
        """From token embeddings to the first layer's input."""

    @abstractmethod
    def leave(self, step: PagedStep, hidden: Tensor) -> Tensor:
        """From the last layer's output to the head's input."""

    @abstractmethod
    def plain_norm(self, module: nn.Module) -> Norm | None: ...

    def is_plain_gated_mlp(self, module: nn.Module) -> bool:
        return False

    @abstractmethod
    def layer_weights(self, layer: Any, plain: PlainModules) -> LayerWeights:
        """Raises KeyError unless all that is inside the layer is plain."""
