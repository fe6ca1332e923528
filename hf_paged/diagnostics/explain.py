"""Which path a `generate()` call would take, and what keeps it from a faster one."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NoReturn

import torch
import transformers

from hf_paged.distributed.shard import shard_of
from hf_paged.engine.engine import Engine
from hf_paged.engine.snapshot import ModelSnapshot, Snapshots
from hf_paged.models.attention import CACHE_ARGUMENTS
from hf_paged.models.errors import Unsupported
from hf_paged.patching.generation import PagedGeneration, PatchedEngine
from hf_paged.patching.loop_call import LoopCall
from hf_paged.patching.patch import patch, unpatch, unwrap
from hf_paged.patching.rehearsal import OWN_LOOP, Rehearsal
from hf_paged.quantization.foreign import torchao_weight
from hf_paged.quantization.modules import quantized_weight
from hf_paged.quantization.targets import matrices

_SUMMARIES = {
    "fused": "the engine serves this call, and its kernels run whole layers",
    "general": "the engine serves this call, with the model's own code around its attention",
    "stock": "transformers' own generate() serves this call",
}
# For a cause that comes without a remedy: the first of these whose words it holds.
_CALL_REMEDIES = {
    "callback or hook": "make the call after the outer one has returned",
    "prompt lookup": "pass one prompt at a time, or leave out prompt_lookup_num_tokens",
    "": "leave it out if you can do without it",
}
_LAYER_REMEDIES = {
    "hook": "remove the hook when you do not need it",
    "autocast": "cast the model with .to(dtype) in its place",
    "dtypes": "cast the model to one dtype",
    "quantized": "load plain weights onto one device, with quantize='int8' or 'int4' if they must be small",
    "plain linear": "use plain LoRA without hooks or call merge_and_unload(); for small weights use hf_paged.quantize",
    "not transformers' own": "restore transformers' own code",
    "replaced": "restore transformers' own code",
    "fused path differs": "please report this, with the model's name",
    "fused path fails": "please report this, with the model's name",
    "": "nothing needs to change, since the engine still serves it, but only a model of a known layout runs fused",
}


@dataclass(frozen=True)
class Explanation:
    """`path` is "fused" if the kernels run every layer whole, apart from layers with a hook, which `reasons` names. A
    hook slows its own layer only, so it changes the path only if every layer has one."""

    path: Literal["fused", "general", "stock"]
    reasons: list[str]  # Each reads "cause; remedy". There are none if nothing could be faster.
    quantized: str = ""  # Which weights are, and whether the cache is.

    def __str__(self) -> str:
        lines = [f"{self.path}: {_SUMMARIES[self.path]}", *(f"  - {reason}" for reason in self.reasons)]
        return "\n".join([*lines, f"quantized: {self.quantized}"] if self.quantized else lines)

    __repr__ = __str__


def explain(model: Any, **generate_kwargs: Any) -> Explanation:
    """Say how `model.generate(**generate_kwargs)` would run, without running it.

    Without inputs it assumes a short prompt. For a model that is not patched, it says what would happen after `patch`.
    Arguments that `generate()` would reject raise the same error here.
    """
    served: list[tuple[ModelSnapshot, Any]] = []

    def decide(call: LoopCall) -> NoReturn:
        served.append((call.plan(_engine_for_rehearsal(call.model))[0], call.config))
        raise _Decided

    try:
        with _silenced() as caught, torch.random.fork_rng(devices=[]), _patched(model), suppress(_Decided):
            Rehearsal(decide).run(model, _rehearsal_arguments(unwrap(model), generate_kwargs))
    except Unsupported as obstacle:
        return Explanation("stock", [_with_remedy(str(obstacle), _CALL_REMEDIES)], _quantized(unwrap(model)))
    if not served:
        return Explanation("stock", [OWN_LOOP], _quantized(unwrap(model)))
    return _on_the_engine(*served[0], [str(warning.message) for warning in caught])


class _Decided(Exception):
    """Ends the rehearsal, since what follows the loop needs its outputs."""


class _MuteStreamer:
    def put(self, value: Any) -> None:
        """Stock hands over the prompt before it starts its loop."""


def _engine_for_rehearsal(model: Any) -> Engine:
    """It measures the model anew. The real engine warns only the first time, and must do so in a real call."""
    if shard_of(model):  # Only the real one can reach the other ranks.
        return model.engine
    client = copy(model._paged_client)
    client.snapshots = Snapshots(client.config)
    return PatchedEngine(model, client)


def _on_the_engine(snapshot: ModelSnapshot, config: Any, notices: list[str]) -> Explanation:
    slow_layers = snapshot.model.slow_layers
    reasons = [
        f"{_layers(indices)} not fused: {_with_remedy(cause, _LAYER_REMEDIES)}"
        for cause, indices in slow_layers.items()
    ]
    is_fused = bool(snapshot.model.fused) and all("hook" in cause for cause in slow_layers)
    if snapshot.model.fused and config.return_dict_in_generate and config.output_hidden_states:
        is_fused = False
        reasons.append("fused layers do not keep their hidden states; leave out output_hidden_states")
    if snapshot.runner.ops.name == "reference":
        notice = next((notice for notice in notices if "reference backend" in notice), None)
        reasons.append(
            f"{notice}; run `hf-paged check`, and use float32, bfloat16 or float16 on a CPU or a CUDA card"
            if notice
            else "the slow reference backend is in use; use PagedConfig(backend='auto')"
        )
    quantized = _quantized(snapshot.model.module, snapshot.runner.cache.layout.is_int8)
    return Explanation("fused" if is_fused else "general", reasons, quantized)


def _quantized(model: Any, is_cache_int8: bool = False) -> str:
    """For example "165 of 212 matrices in int4, 47 in int8, the cache in int8"."""
    found = matrices(model).values()
    weights = (quantized_weight(x.module, x.name) or torchao_weight(x.module._parameters.get(x.name)) for x in found)
    counts = Counter(weight.bits for weight in weights if weight is not None).most_common()
    parts = [
        f"{count}{'' if i else f' of {len(found)} matrices'} in int{bits}" for i, (bits, count) in enumerate(counts)
    ]
    return ", ".join(parts + ["the cache in int8"] * is_cache_int8)


def _with_remedy(cause: str, remedies: dict[str, str]) -> str:
    return cause if "; " in cause else f"{cause}; {next(x for words, x in remedies.items() if words in cause)}"


def _layers(indices: list[int]) -> str:
    """For example "layers 0-3, 7 are"."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(sorted(indices)), lambda x: x[1] - x[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layers {spans} are" if len(indices) > 1 else f"layer {spans} is"


def _rehearsal_arguments(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(given)
    if arguments.get("streamer") is not None:
        arguments["streamer"] = _MuteStreamer()
    # Stock marks a caller's cache.
    caches = {name: copy(arguments[name]) for name in CACHE_ARGUMENTS if arguments.get(name) is not None}
    arguments |= caches
    # Healing generates a token before the call proper, and has no bearing on the path.
    configs = (arguments.get("generation_config"), model.generation_config)
    if arguments.get("token_healing") or any(getattr(config, "token_healing", None) for config in configs):
        arguments["token_healing"] = False
    if all(arguments.get(name) is None for name in ("inputs", "input_ids", "inputs_embeds")):
        num_cached = max((cache.get_seq_length() for cache in caches.values()), default=0)
        shape = (len(arguments.get("adapter_names") or [None]), num_cached + 1)
        shaped = [arguments[name] for name in ("attention_mask", "position_ids") if arguments.get(name) is not None]
        device = "cpu" if model.device.type == "meta" else model.device
        ones = torch.ones(shaped[0].shape[-2:] if shaped else shape, dtype=torch.long, device=device)
        arguments["input_ids"] = ones
        if arguments.get("attention_mask") is None:
            arguments["attention_mask"] = ones
    return arguments


@contextmanager
def _patched(model: Any) -> Iterator[None]:
    """Raises `Unsupported` for a model that `patch` refuses."""
    if isinstance(unwrap(model), PagedGeneration):
        yield
        return
    patch(model)
    try:
        yield
    finally:
        unpatch(model)


@contextmanager
def _silenced() -> Iterator[list[warnings.WarningMessage]]:
    log = transformers.logging
    verbosity, num_logged = log.get_verbosity(), log.warning_once.cache_info().currsize
    log.set_verbosity(max(verbosity, log.ERROR))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        log.set_verbosity(verbosity)
        if log.warning_once.cache_info().currsize != num_logged:  # Nobody saw it, so a real call must log it again.
            log.warning_once.cache_clear()
