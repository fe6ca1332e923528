"""The models that need no download, and the sizes that the cost model reads from any config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_paged.bench.serving.datasets import read_json_values
from hf_paged.bench.serving.errors import SetupError


def _config(model_type: str, layers: int, hidden: int, heads: int, **rest: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {"model_type": model_type, "max_position_embeddings": 2048, **sizes, **rest}


def _opt(layers: int, hidden: int, heads: int) -> dict[str, Any]:
    return _config("opt", layers, hidden, heads, ffn_dim=4 * hidden, vocab_size=50272)


SMALL_MODEL = "llama-68m"
CONFIGS = {
    SMALL_MODEL: _config("llama", 2, 768, 12, intermediate_size=3072, vocab_size=32000),
    "llama-13b": _config("llama", 40, 5120, 40, intermediate_size=13824, vocab_size=32000),
    "opt-125m": _opt(12, 768, 12),
    "opt-13b": _opt(40, 5120, 40),
    "opt-66b": _opt(64, 9216, 72),
    "opt-175b": _opt(96, 12288, 96),
}
_GATED = ("llama", "mistral", "qwen2")


def read_config(model: str) -> dict[str, Any]:
    """Reads the config of a name in `CONFIGS`, a config.json, a folder that has one, or a model on the Hub."""
    if model in CONFIGS:
        return CONFIGS[model]
    if (path := Path(model)).exists() or path.suffix == ".json":
        values = read_json_values(path / "config.json" if path.is_dir() else path)
        if len(values) != 1 or not isinstance(values[0], dict):
            raise SetupError(f"{model} is not one JSON object; give a model's config.json")
        return values[0]
    from transformers import AutoConfig  # Imported late, because it is slow and the built-in models do not need it.

    try:
        return dict(AutoConfig.from_pretrained(model).to_dict())
    except (OSError, ValueError) as error:
        raise SetupError(
            f"cannot find the model {model!r}; give one of {', '.join(CONFIGS)}, a config.json or a name on the Hub"
        ) from error


@dataclass(frozen=True)
class ModelShape:
    """Sizes are counts of values, not bytes. Norms, biases and position embeddings are too small to count."""

    num_layers: int
    hidden_size: int
    query_size: int
    kv_size: int  # A token's keys and values in one layer.
    layer_weights: int
    head_weights: int
    has_tied_head: bool
    max_length: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "ModelShape":
        def size(name: str, default: int | None = None) -> int:
            value = default if config.get(name) is None else config[name]
            if type(value) is not int or value < 1:
                raise SetupError(f"the model's config has {name}={value!r}; set it to a positive integer")
            return value

        if (kind := config.get("model_type")) not in ("opt", *_GATED):
            raise SetupError(f"the model's config has model_type={kind!r}; give one of opt, {', '.join(_GATED)}")
        hidden, heads = size("hidden_size"), size("num_attention_heads")
        head_dim = size("head_dim", hidden // heads)
        query_size, kv_size = heads * head_dim, 2 * size("num_key_value_heads", heads) * head_dim
        mlp_size = 2 * size("ffn_dim") if kind == "opt" else 3 * size("intermediate_size")
        return cls(
            size("num_hidden_layers"),
            hidden,
            query_size,
            kv_size,
            layer_weights=hidden * (2 * query_size + kv_size + mlp_size),
            head_weights=size("vocab_size") * size("word_embed_proj_dim", hidden),
            has_tied_head=bool(config.get("tie_word_embeddings", kind == "opt")),
            max_length=size("max_position_embeddings", 2048),
        )

    @property
    def num_weights(self) -> int:
        return self.num_layers * self.layer_weights + self.head_weights * (1 if self.has_tied_head else 2)
