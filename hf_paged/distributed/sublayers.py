"""Splitting one sublayer: attention by head, and an MLP or a stack of experts by inner feature.

Each rank computes a part of the sublayer's result, and the parts add up to the whole. That holds only if nothing in
between looks across heads or features, so whatever might is refused.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_paged.distributed.partition import Cut, aligned_parts, head_parts, scaled, shifted

_INPUT_STYLES = ("colwise", "unit_colwise")
_OUTPUT_STYLES = ("rowwise", "rowwise_split_input")
# transformers gathers the result of a merged projection. We cut each of the matrices inside it, which needs no gather.
_MERGED_STYLES = ("colwise_gather_output", "packed_colwise")

# What attention holds, by whose heads its rows follow. `kv_b_proj` expands a latent into a key for each query head.
_BY_QUERY = "q_proj q_b_proj kv_b_proj query_key_value gate_proj g_proj q_gate_proj gate_bias sinks".split()  # noqa: SIM905
_BY_KEY = ("k_proj", "v_proj")
_LATENT = ("q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm")  # All heads read these.
# Their `qkv_proj` holds all queries, then all keys, then all values. Other classes order the same name in other ways.
_STACKED_QKV = ("Phi3Attention", "Phi4MultimodalAttention")
_TRIAL_WIDTH = 8


class CannotSplit(Exception):
    """The message completes "cannot shard this model, since"."""


@dataclass
class Plan:
    """One rank's share of a model."""

    cuts: dict[nn.Module, dict[str, Cut]] = field(default_factory=lambda: defaultdict(dict))  # By parameter name.
    summed: list[nn.Module] = field(default_factory=list)  # Their results are summed over the ranks.
    zeroed: list[tuple[nn.Module, str]] = field(default_factory=list)  # Biases that rank 0 alone adds to a sum.
    heads: dict[nn.Module, tuple[int, int]] = field(default_factory=dict)  # This rank's query heads and KV heads.


def is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("Attention", "MLA"))


class ExpertsLayout(NamedTuple):
    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool  # Otherwise the rows of the gate and of the up projection alternate.


def experts_layout(module: Any) -> ExpertsLayout | None:
    """Of a module that stacks its experts in three dimensions. transformers gives all but Llama 4's these flags."""
    if type(module).__name__ == "Llama4TextExperts":
        return ExpertsLayout(has_gate=True, has_bias=False, is_transposed=True, is_concatenated=True)
    if isinstance(module, nn.Module) and vars(module).keys() >= {*ExpertsLayout._fields}:
        return ExpertsLayout(*(vars(module)[name] for name in ExpertsLayout._fields))
    return None


class Splitter:
    """Adds sublayers to `plan`. `styles` are those of the model's `tp_plan`, by the name of a child or a parameter."""

    def __init__(self, rank: int, num_ranks: int, mlp_alignment: int) -> None:
        self.plan = Plan()
        self._rank, self._num_ranks, self._mlp_alignment = rank, num_ranks, mlp_alignment

    def split_attention(self, attention: Any, styles: dict[str, str]) -> None:
        output, own = _output_of(attention, styles), vars(attention)
        key_dim = own.get("qk_head_dim") or own.get("head_dim") or own.get("head_size")
        if not (value_dim := own.get("v_head_dim") or key_dim):
            raise CannotSplit(f"{_name(attention)} does not say how wide its heads are")
        num_heads = output.in_features // value_dim
        num_kv_heads = num_heads // own.get("num_key_value_groups", 1)
        for name, tensor in _unplanned(attention, styles):
            is_norm = "norm" in name
            if name not in _LATENT and not (is_norm and tensor.shape in ((key_dim,), (own.get("qk_rope_head_dim"),))):
                why = "normalizes several heads together" if is_norm else "is not in its tp_plan"
                raise CannotSplit(f"{_name(attention, name)} {why}")
        self._check_enough(num_heads, "attention heads")
        heads, kv_heads = head_parts(num_heads, num_kv_heads, self._num_ranks)[self._rank]
        for name, style in styles.items():
            if (part := getattr(attention, name)) is output:
                continue
            if name == "qkv_proj" and style in _MERGED_STYLES and _name(attention) in _STACKED_QKV:
                rows: tuple[range, ...] = (
                    heads,
                    shifted(kv_heads, num_heads),
                    shifted(kv_heads, num_heads + num_kv_heads),
                )
                total = num_heads + 2 * num_kv_heads
            elif style in _INPUT_STYLES and name in (*_BY_QUERY, *_BY_KEY):
                rows, total = ((kv_heads,), num_kv_heads) if name in _BY_KEY else ((heads,), num_heads)
            else:
                raise _unknown_style(attention, name, style)
            size, rest = divmod(len(part if isinstance(part, Tensor) else _linear(attention, name).weight), total)
            if rest or (name == "query_key_value" and num_kv_heads != num_heads):
                raise CannotSplit(f"the rows of {_name(attention, name)} do not follow its heads")
            self._cut_rows(attention, name, tuple(scaled(some, size) for some in rows))
        self._cut_columns(output, scaled(heads, value_dim))
        self.plan.heads[attention] = len(heads), len(kv_heads)

    def split_mlp(self, mlp: nn.Module, styles: dict[str, str], is_known: bool) -> None:
        """`is_known` skips the checks, for an MLP that is not a module of its own."""
        output = _output_of(mlp, styles)
        width, copies = output.in_features, {}  # How many matrices each input projection merges.
        for name, style in styles.items():
            if getattr(mlp, name) is not output:
                if style not in _INPUT_STYLES + _MERGED_STYLES:
                    raise _unknown_style(mlp, name, style)
                copies[name], rest = divmod(_linear(mlp, name).out_features, width)
                if rest:
                    raise CannotSplit(f"{_name(mlp, name)} is not as wide as the rest of its MLP")
        if not is_known:
            _check_mlp(mlp, styles, copies)
        part = self._features(width)
        for name, count in copies.items():
            self._cut_rows(mlp, name, _merged(part, width, count))
        self._cut_columns(output, part)

    def split_experts(self, experts: Any, layout: ExpertsLayout) -> None:
        """Every rank holds a slice of every expert, so the ranks have equal work however the tokens are routed."""
        up = "gate_up_proj" if layout.has_gate else "up_proj"
        for name, tensor in _unplanned(experts, dict.fromkeys((up, "down_proj", f"{up}_bias", "down_proj_bias"), "")):
            if tensor.numel() > 1:
                raise CannotSplit(f"its experts have a part that we do not know ({_name(experts, name)})")
        if getattr(experts, "has_post_expert_norm", False):
            raise CannotSplit(f"{_name(experts)} normalizes each expert's result")
        rows_dim, columns_dim = (2, 1) if layout.is_transposed else (1, 2)
        width, count = experts.down_proj.shape[columns_dim], 1 + layout.has_gate

        def rows(part: range, width: int) -> tuple[range, ...]:
            return _merged(part, width, count) if layout.is_concatenated else (scaled(part, count),)

        if layout.has_gate and hasattr(experts, "_apply_gate"):
            inner = _noise(3, 2 * _TRIAL_WIDTH)
            _check_parts(
                experts, lambda part: experts._apply_gate(inner[:, Cut(1, rows(part, _TRIAL_WIDTH)).indices]).sum(1)
            )
        part, cuts = self._features(width), self.plan.cuts[experts]
        cuts[up], cuts["down_proj"] = Cut(rows_dim, rows(part, width)), Cut(columns_dim, (part,))
        if layout.has_bias:
            cuts[f"{up}_bias"] = Cut(1, rows(part, width))
        self._sum(experts, "down_proj_bias")

    def split_vocabulary(self, embedding: Any, head: Any) -> None:
        if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
            raise CannotSplit("its embedding or its head is not a plain one")
        if len(head.weight) != len(embedding.weight):
            raise CannotSplit("its head and its embedding have different vocabularies")
        self._check_enough(len(embedding.weight), "tokens")
        cut = Cut(0, (aligned_parts(len(embedding.weight), self._num_ranks)[self._rank],))
        self.plan.cuts[embedding]["weight"] = cut
        self.plan.cuts[head] = {name: cut for name, _ in head.named_parameters()}

    def _cut_rows(self, owner: nn.Module, name: str, rows: tuple[range, ...]) -> None:
        if isinstance(part := getattr(owner, name), Tensor):
            self.plan.cuts[owner][name] = Cut(0, rows)
        else:
            self.plan.cuts[part] = {kind: Cut(0, rows) for kind, _ in part.named_parameters()}

    def _cut_columns(self, linear: nn.Module, columns: range) -> None:
        self.plan.cuts[linear]["weight"] = Cut(1, (columns,))
        self._sum(linear, "bias")

    def _sum(self, module: nn.Module, bias: str) -> None:
        self.plan.summed.append(module)
        if self._rank and module._parameters.get(bias) is not None:
            self.plan.zeroed.append((module, bias))

    def _features(self, width: int) -> range:
        self._check_enough(width, "features in an MLP")
        return aligned_parts(width, self._num_ranks, self._mlp_alignment)[self._rank]

    def _check_enough(self, count: int, what: str) -> None:
        if self._num_ranks > count:
            raise ValueError(
                f"tp_size={self._num_ranks} is too many for a model with {count} {what}; use at most "
                f"tp_size={count}, started with `torchrun --standalone --nproc-per-node {count} SCRIPT.py`"
            )


def _check_mlp(mlp: nn.Module, styles: dict[str, str], copies: dict[str, int]) -> None:
    """Runs it with a few made-up features. A plan can be wrong: Gemma 3n's splits an MLP that averages its features."""
    for name, tensor in _unplanned(mlp, styles):
        if tensor.numel() > 1:  # Some activations learn a number or two.
            raise CannotSplit(f"{_name(mlp, name)} is not in its tp_plan")
    (output,) = styles.keys() - copies.keys()
    others = {name: torch.full(x.shape, 0.5, device="cpu") for name, x in _tensors(mlp) if x.numel() == 1}
    others |= {f"{name}.bias": torch.zeros(1, device="cpu") for name in styles if getattr(mlp, name).bias is not None}

    def run(part: range) -> Tensor:
        weights = {f"{output}.weight": _noise(4, _TRIAL_WIDTH)[:, part.start : part.stop]}
        for seed, (name, count) in enumerate(copies.items(), 1):
            rows = Cut(0, _merged(part, _TRIAL_WIDTH, count)).indices
            weights[f"{name}.weight"] = _noise(count * _TRIAL_WIDTH, 4, seed=seed)[rows]
        return torch.func.functional_call(mlp, others | weights, _noise(1, 3, 4))

    _check_parts(mlp, run)


def _check_parts(module: nn.Module, run: Callable[[range], Tensor]) -> None:
    """`run` gives the result of some of the inner features."""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            whole, parts = run(range(_TRIAL_WIDTH)), run(range(3)) + run(range(3, _TRIAL_WIDTH))
    except Exception as error:
        raise CannotSplit(f"{_name(module)} does not run on a part of its features ({error})") from error
    if not torch.allclose(parts, whole, rtol=1e-4, atol=1e-4):
        raise CannotSplit(f"the parts of {_name(module)} do not add up to the whole")


def _output_of(sublayer: nn.Module, styles: dict[str, str]) -> Any:
    outputs = [name for name, style in styles.items() if style in _OUTPUT_STYLES]
    if len(outputs) != 1 or len(styles) < 2:
        parts = ", ".join(f"{name} {style}" for name, style in styles.items())
        raise CannotSplit(f"its tp_plan does not split {_name(sublayer)} into inputs and one output ({parts})")
    return _linear(sublayer, outputs[0])


def _linear(owner: nn.Module, name: str) -> Any:
    if type(linear := getattr(owner, name)) is not nn.Linear:
        raise CannotSplit(f"{_name(owner, name)} is not a plain linear layer")
    return linear


def _unplanned(sublayer: nn.Module, styles: dict[str, str]) -> Iterator[tuple[str, Tensor]]:
    """The tensors that would stay whole, each with the name of the child that holds it."""
    for path, tensor in _tensors(sublayer):
        if (name := path.partition(".")[0]) not in styles:
            yield name, tensor


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(), module.named_buffers())


def _merged(part: range, width: int, count: int) -> tuple[range, ...]:
    return tuple(shifted(part, index * width) for index in range(count))


def _unknown_style(owner: nn.Module, name: str, style: str) -> CannotSplit:
    return CannotSplit(f"we cannot follow its tp_plan for {_name(owner, name)} ({style})")


def _name(module: nn.Module, *parts: str) -> str:
    return ".".join((type(module).__name__, *parts))


def _noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
