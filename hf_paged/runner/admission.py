"""Choosing a model's path by measurement: a path serves only after it has matched the model's own eager forward."""

from array import array
from collections.abc import Sequence as Listing
from contextlib import suppress
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.models.errors import Unsupported, summary
from hf_paged.models.forward import PackedForward
from hf_paged.models.fused.stack import FusedLayer
from hf_paged.models.inspection import is_stock
from hf_paged.models.paged_model import PagedModel
from hf_paged.models.stand_in import StandIn
from hf_paged.notices import warn
from hf_paged.ops.interface import Ops
from hf_paged.ops.out_of_memory import is_out_of_memory
from hf_paged.ops.quantized import GROUP_COLUMNS, QuantizedWeight
from hf_paged.runner.runner import Runner
from hf_paged.scheduling.output import Chunk, SchedulerOutput
from hf_paged.scheduling.sequence import Sequence

# The probe packs two sequences of this many tokens. Code that we have never seen gets longer ones, since it may go by
# the length of the text.
_LENGTH, _LONG_LENGTH = 5, 40
_KNOWN_PACKAGES = ("peft", "hf_paged")
# An error is the distance between two rows of logits, as a share of the right row's spread. This much always passes.
_TOLERANCE = {torch.bfloat16: 0.03, torch.float16: 0.004}
_FLOAT32_TOLERANCE = 1e-3
# Some models magnify rounding, so an error also passes within this many times what rounding alone does to the model.
_NOISE_FACTOR = 3


def admit(model: PagedModel, ops: Ops, block_size: int) -> None:
    """Give the model its fastest `forward` that passes. Raises `Unsupported` if there is none."""
    model.ops = ops
    described, watched = model.describe_layers(), model.watched_modules()
    mismatches = model.findings.mismatches
    is_new = "fused" not in mismatches
    if described and (mismatch := _mismatch(model, ops, block_size, described)):
        if is_new:
            warn(f"hf_paged runs this model's own layer code, which is slower: the fused path {mismatch}")
        model.slow_layers[f"the fused path {mismatch}"] = [layer.number for layer in described]
        described = []
    model.fused = [layer for layer in described if layer.module not in watched]
    if hooked := [layer.number for layer in described if layer.module in watched]:
        model.slow_layers["there is a hook on it or inside it"] = hooked
    if hooked or not described:
        admit_unfused(model, block_size)
    model.forward = PackedForward(model.caller, model.spec, ops, model.fused, watched, uses_kernels=model.uses_kernels)


def admit_unfused(model: PagedModel, block_size: int) -> None:
    if mismatch := _mismatch(model, model.ops, block_size, []):
        raise Unsupported(f"on packed tokens the model {mismatch}; this architecture runs on stock generate() only")


def _mismatch(model: PagedModel, ops: Ops, block_size: int, fused: Listing[FusedLayer]) -> str | None:
    """How the path fails, if it does. It is measured once for each structure."""
    known, path = model.findings.mismatches, "fused" if fused else "general"
    if path not in known:
        try:
            with model.modes():
                error = _excess_error(model, ops, block_size, fused)
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            known[path] = f"fails its check ({summary(failure)})"
        else:
            if error is None:  # Such weights show nothing about the path, and the next ones may.
                return None
            known[path] = f"differs from the eager forward by {error:.1%}" if error else None
    return known[path]


def _excess_error(model: PagedModel, ops: Ops, block_size: int, fused: Listing[FusedLayer]) -> float | None:
    """The error if it is too large, and otherwise 0. None if the model's own logits are constant or not finite."""
    tokens = torch.tensor(model.caller.probe_tokens(2 * _probe_length(model)), device=model.device).view(2, -1)
    expected = _eager_logits(model, tokens, noise=0)
    if not _centered(expected, expected).any(-1).all():
        return None
    forward = PackedForward(model.caller, model.spec, ops, fused, set(), uses_kernels=model.uses_kernels, is_probe=True)
    dtype = min(model.spec.dtype, model.caller.embedding.weight.dtype, key=lambda dtype: -torch.finfo(dtype).eps)
    if model.has_quantized_kernels:  # They round activations to 8 bits, which is about as coarse as bfloat16.
        dtype = torch.bfloat16
    runner = Runner(model.cache_layout(block_size), ops, cuda_graphs=False)
    logits = _packed_logits(model, forward, runner, tokens)
    if (error := _error(logits, expected, dtype)) <= _FLOAT32_TOLERANCE:
        return 0
    if model.slow_layers and _is_rowwise_exact(model):
        # Rounding could hide a small leak from one sequence into the next. This comparison has no rounding in it.
        beside_another = _packed_logits(model, forward, runner, torch.stack((tokens[1], tokens[1])))
        if (leak := _error(beside_another[1], logits[1], torch.float32)) > _FLOAT32_TOLERANCE:
            return leak
    if error <= _TOLERANCE.get(dtype, 0):
        return 0
    noise = _error(_eager_logits(model, tokens, noise=torch.finfo(dtype).eps), expected, dtype)
    return 0 if error <= _NOISE_FACTOR * noise else error


def _probe_length(model: PagedModel) -> int:
    """Past the limits here, a forward with no cache rightly differs from one with a cache, or fails."""
    if all(map(_is_known, model.caller.modules.values())):
        return _LENGTH
    limits = model.max_positions, model.rope_scaling and model.rope_scaling.threshold
    return max(_LENGTH, min([_LONG_LENGTH, *filter(None, limits)]))


def _is_known(module: nn.Module) -> bool:
    return is_stock(module) or "_hf_hook" in vars(module) or type(module).__module__.startswith(_KNOWN_PACKAGES)


def _probe_steps(length: int) -> list[tuple[int, int]]:
    """How many tokens of each sequence are computed after each step: two prompts side by side, and then the rest of a
    prompt beside a decode. A long probe ends with one token alone, which is how a model's code tells a decode."""
    steps = [(2, length - 1), (length, length)]
    return steps if length == _LENGTH else [steps[0], (length - 1, length), steps[1]]


def _is_rowwise_exact(model: PagedModel) -> bool:
    """Experts and quantized matmuls may round a token differently, depending on the others in its step."""
    return not (getattr(model.module, "is_quantized", False) or model.has_experts)


def _eager_logits(model: PagedModel, tokens: Tensor, noise: float) -> Tensor:
    """Each row on its own, with no cache. `noise` moves every embedding by that share, up or down, and has the
    quantized linears round their inputs as the kernels do."""
    caller = model.caller
    stand_ins: dict[nn.Module, StandIn] = {}
    if noise:
        for module in caller.modules.values():
            with suppress(LookupError):
                if isinstance(model.lora.as_linear(module).weight, QuantizedWeight):
                    stand_ins[module] = _Rounding(module)
        stand_ins[caller.embedding] = _Shaken(caller.embedding, noise)
    positions = torch.arange(tokens.shape[1], device=model.device).expand_as(tokens)
    return caller.call(caller.probe_redirects("eager", stand_ins), {"input_ids": tokens}, positions, None, None)[
        0
    ].float()


class _Shaken(StandIn):
    def __init__(self, embedding: nn.Module, noise: float) -> None:
        super().__init__(embedding)
        self._noise = noise

    def __call__(self, token_ids: Tensor) -> Tensor:
        rows = self._module.forward(token_ids)
        signs = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0), device="cpu").sign()
        return (rows * (1 + self._noise * signs.to(rows.device))).to(rows.dtype)


class _Rounding(StandIn):
    """One large feature, such as GPT-2 gives its head, costs the others in its group most of their bits."""

    def __call__(self, hidden: Tensor) -> Tensor:
        groups = hidden.float().unflatten(-1, (-1, GROUP_COLUMNS))
        steps = groups.abs().amax(-1, keepdim=True) / 127
        return self._module(((groups / steps).nan_to_num().round() * steps).flatten(-2).to(hidden.dtype))


def _packed_logits(model: PagedModel, forward: PackedForward, runner: Runner, tokens: Tensor) -> Tensor:
    num_blocks = -(-tokens.shape[1] // runner.cache.layout.block_size)
    sequences = [Sequence(array("i", row), b"") for row in tokens.tolist()]
    logits: list[list[Tensor]] = [[], []]
    for index, sequence in enumerate(sequences):
        sequence.blocks.extend(range(index, 2 * num_blocks, 2))
        sequence.state = index
    model = copy(model)  # Other threads may be running its real forward.
    model.forward = forward
    for ends in _probe_steps(tokens.shape[1]):
        output: SchedulerOutput[Any] = SchedulerOutput(num_states=2 * bool(model.spec.states))
        for sequence, end in zip(sequences, ends, strict=True):
            if end == sequence.num_computed:
                continue
            output.chunks.append(Chunk(None, sequence, sequence.num_computed, end, [], end - sequence.num_computed))
            output.num_tokens += end - sequence.num_computed
            sequence.num_computed = end
        rows = runner.run(model, output, 2 * num_blocks).logits.split([chunk.num_logits for chunk in output.chunks])
        for own, part in zip(logits, rows, strict=False):
            own.append(part)
    return torch.stack([torch.cat(own) for own in logits])


def _error(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    spread = _centered(expected, expected)
    errors = (_centered(logits, expected) - spread).norm(dim=-1) / spread.norm(dim=-1)
    errors = errors.nan_to_num(torch.inf)
    # With 16 bits, rounding alone can send a token to another expert, so a few large errors mean nothing.
    return float(errors.max() if dtype.itemsize > 2 else errors.flatten().quantile(0.6, interpolation="higher"))


def _centered(logits: Tensor, expected: Tensor) -> Tensor:
    """Leaves out the tokens that the model bans outright, whose huge logits would drown all others."""
    is_live = expected.abs() < 1e4
    live = logits.where(is_live, 0)
    return (live - live.sum(-1, keepdim=True) / is_live.sum(-1, keepdim=True).clamp(min=1)) * is_live
