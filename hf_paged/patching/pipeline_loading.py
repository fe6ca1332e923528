"""Loading a pipeline's model where stock's loader cannot: with `quantize`, or from compressed-tensors."""

from os import PathLike, fspath
from typing import Any

import transformers

from hf_paged.patching.loading import is_compressed, load
from hf_paged.quantization.rounding import scheme_named

_LOADING_ARGUMENTS = ("revision", "token", "trust_remote_code", "config", "device_map", "dtype", "torch_dtype")


def pipeline_arguments(task: str | None, model: Any, stock: dict[str, Any]) -> dict[str, Any]:
    """Those for `transformers.pipeline`, with such a model loaded."""
    options = dict(stock.get("model_kwargs") or {})
    stock = stock | {"task": task, "model": model, "model_kwargs": options}
    name = options.pop("quantize", stock.pop("quantize", None))
    scheme = None if name is None else scheme_named(name)
    is_named = isinstance(model, str | PathLike)
    if scheme and not (is_named and task in (None, "text-generation")):
        raise ValueError("quantize needs a text-generation model's name; for a loaded one, call hf_paged.quantize")
    given = {key: stock[key] for key in _LOADING_ARGUMENTS if stock.get(key) is not None} | options
    if not (scheme or (is_named and task in (None, "text-generation") and is_compressed(model, **given))):
        return stock
    loaded = load(transformers.AutoModelForCausalLM.from_pretrained, scheme, fspath(model), **given)
    others = {key: value for key, value in stock.items() if key not in ("device_map", "dtype", "torch_dtype")}
    others["model_kwargs"] = {key: value for key, value in options.items() if key != "device_map"}
    if "device_map" in given and "hf_device_map" not in vars(loaded):
        others.setdefault("device", loaded.device)
    return others | {"task": "text-generation", "model": loaded, "tokenizer": stock.get("tokenizer") or fspath(model)}
