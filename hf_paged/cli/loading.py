"""Loading the model that a command names."""

from typing import TYPE_CHECKING, Any

from hf_paged.cli.parsing import UserError

if TYPE_CHECKING:
    from hf_paged.config import PagedConfig

DTYPES = ("auto", "float32", "bfloat16", "float16")
SCHEMES = ("int8", "int4")
KV_CACHE_DTYPES = ("int8",)


def load_tokenizer(name: str, **stock: Any) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, **stock)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the tokenizer of {name!r}: {error}") from error


def load_model(
    name: str, dtype: str, paged_config: "PagedConfig", tp_size: int = 1, quantize: str | None = None, **stock: Any
) -> Any:
    """A patched model, on the GPU if there is one."""
    import torch
    from transformers import AutoConfig

    from hf_paged.cli.placement import choose_device_map
    from hf_paged.patching.patch import AutoModelForCausalLM, check_served

    if quantize:
        stock["quantize"] = quantize
    try:
        where = {key: stock[key] for key in ("revision", "trust_remote_code", "cache_dir") if key in stock}
        check_served(config := AutoConfig.from_pretrained(name, **where))
        if tp_size == 1 and torch.cuda.is_available() and "device_map" not in stock:
            stock["device_map"] = choose_device_map(config, dtype, quantize, bool(stock.get("trust_remote_code")))
        return AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, paged_config=paged_config, tp_size=tp_size, **stock
        )
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the model {name!r}: {error}") from error
