"""Filling a model that was built without weights from a checkpoint: with all of it, or with one rank's slices."""

import re
from collections import defaultdict
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from hf_paged.distributed.checkpoint import Checkpoint, NotSliceable, Piece
from hf_paged.distributed.partition import Cut, shifted
from hf_paged.distributed.quantized import cut_weight, read_rounded, read_stored
from hf_paged.distributed.sublayers import Plan
from hf_paged.ops.quantized import QuantizedWeight, Weight
from hf_paged.quantization.modules import quantized_weight, set_quantized
from hf_paged.quantization.rounding import Precision
from hf_paged.quantization.targets import matrices


def load_slices(
    model: Any, plan: Plan, checkpoint: Checkpoint, device: torch.device, targets: dict[str, Precision]
) -> None:
    """`targets` are the weights to round. Those that the checkpoint holds quantized stay so."""
    empties, found = model.state_dict(), matrices(model)
    sources = _Sources(model, empties, checkpoint)
    paths = {module: path for path, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    embedding_name, head_name = f"{paths[embedding]}.weight", f"{paths.get(head)}.weight"
    is_tied = head_name in model.all_tied_weights_keys
    # The largest first: while one is read, its pages in the file count as memory too.
    for name, empty in sorted(empties.items(), key=lambda item: (-item[1].numel(), item[0] == head_name)):
        path, _, kind = name.rpartition(".")
        module, pieces = model.get_submodule(path), sources.pieces(name)
        if is_tied and name == embedding_name:
            pieces = pieces or sources.pieces(head_name)
        if not pieces:
            if kind in module._buffers:  # It keeps its initial value, as in stock.
                continue
            if is_tied and name == head_name:
                _assign(head, kind, _weight_of(embedding), is_transposed=False)
                continue
            raise NotSliceable(f"the checkpoint lacks {name}; a sharded model cannot make up missing weights")
        cut, dtype = plan.cuts.get(module, {}).get(kind), _dtype_of(model, name, empty.dtype)
        is_transposed = name in found and found[name].is_transposed
        part: Weight | None = None
        if name in found and not is_transposed:
            part = read_stored(checkpoint, pieces, empty.shape, dtype, device)
        if part is None and name in targets:
            part = read_rounded(checkpoint, pieces, empty.shape, is_transposed, targets[name], dtype, device)
        if (module, kind) in plan.zeroed:  # A linear layer can do without its bias, and experts cannot.
            part = None if kind == "bias" else torch.zeros_like(empty, device=device)
        elif not isinstance(part, QuantizedWeight):
            part = _read(checkpoint, pieces, empty.shape, cut, dtype, device)
        elif cut:
            part = cut_weight(part, cut, is_transposed)
        if is_tied and name == head_name and _are_equal(part, _weight_of(embedding)):
            part = _weight_of(embedding)
        _assign(module, kind, part, is_transposed)
        del part


def _assign(module: nn.Module, kind: str, part: Weight | None, is_transposed: bool) -> None:
    if isinstance(part, QuantizedWeight):
        return set_quantized(module, kind, part, is_transposed)
    if part is not None and (empty := module._parameters.get(kind)) is not None and not isinstance(part, nn.Parameter):
        part = nn.Parameter(part, requires_grad=empty.requires_grad)
    setattr(module, kind, part)


def _weight_of(module: Any) -> Weight:
    return quantized_weight(module) or module.weight


def _are_equal(*weights: Any) -> bool:
    first, second = (x.tensors if isinstance(x, QuantizedWeight) else (x,) for x in weights)
    return len(first) == len(second) and all(map(torch.equal, first, second))


class _Sources:
    """Checkpoints use older names than the modules, and store each expert's matrices apart. transformers has the rules
    for both, but applies them to whole tensors, so we only borrow its renaming."""

    def __init__(self, model: Any, empties: dict[str, Tensor], checkpoint: Checkpoint) -> None:
        self._empties, self._checkpoint = empties, checkpoint
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        # The stored names, by the model's name and then by the pattern that they matched, if any.
        self._stored: dict[str, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
        for stored in sorted(checkpoint.paths, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, empties)
            if name not in empties and stored in empties:
                name, pattern = stored, None
            if pattern is not None and name in empties:
                _check_sliceable(stored, self._converters[pattern])
            self._stored[name][pattern].append(stored)

    def pieces(self, name: str) -> list[Piece]:
        """Empty if the checkpoint lacks it."""
        if not (found := self._stored.get(name)):
            return []
        whole = tuple(self._empties[name].shape)
        pieces = self._converted(found) if None not in found else [self._piece(found[None][0])]
        shape = tuple(max(part.stop for part in parts) for parts in zip(*(x.box for x in pieces), strict=True))
        if shape != whole:
            raise NotSliceable(f"{pieces[0].name} is {shape} in the checkpoint, but the config makes it {whole}")
        if sum(prod(map(len, piece.box)) for piece in pieces) != prod(whole):
            raise NotSliceable(f"the checkpoint lacks a part of {name}; a sharded model cannot make up missing weights")
        return pieces

    def _converted(self, found: dict[Any, list[str]]) -> list[Piece]:
        rule = self._converters[next(iter(found))]
        steps = {type(step).__name__: step for step in rule.operations}
        is_stacked = "MergeModulelist" in steps
        dim, offset, pieces = steps["Concatenate"].dim if "Concatenate" in steps else 0, 0, []
        for pattern in rule.source_patterns:
            for index, stored in enumerate(found.get(pattern, ())):
                box = [range(index, index + 1)] * is_stacked + self._piece(stored).box
                box[dim] = shifted(box[dim], offset)
                pieces.append(Piece(stored, box))
                if not is_stacked:
                    offset = box[dim].stop
            offset = pieces[-1].box[dim].stop if pieces else 0
        return pieces

    def _piece(self, stored: str) -> Piece:
        return Piece(stored, [range(size) for size in self._checkpoint.shape(stored)])


def _check_sliceable(stored: str, rule: Any) -> None:
    """We can follow a rule that only stacks experts, or lays tensors end to end."""
    steps = [type(step).__name__ for step in rule.operations]
    is_known = steps in (["MergeModulelist"], ["Concatenate"], ["MergeModulelist", "Concatenate"])
    if not is_known or (steps[0] == "MergeModulelist" and rule.operations[0].dim):
        raise NotSliceable(
            f"{stored} is converted as it loads ({', '.join(steps)}), which cannot be done in slices; load the model "
            "once with tp_size=1 and call save_pretrained(..., save_original_format=False)"
        )


def _read(
    checkpoint: Checkpoint, pieces: list[Piece], whole: torch.Size, cut: Cut | None, dtype: torch.dtype,
    device: torch.device,
) -> Tensor:  # fmt: skip
    if not whole:
        return checkpoint.read(pieces[0].name, (), dtype, device)
    dim, ranges = cut or Cut(0, (range(whole[0]),))
    shape = [*whole[:dim], sum(map(len, ranges)), *whole[dim + 1 :]]
    result, done = None, 0
    for wanted in ranges:
        for name, box in pieces:
            shared = range(max(wanted.start, box[dim].start), min(wanted.stop, box[dim].stop))
            if not shared:
                continue
            source, target = [slice(None)] * len(box), [slice(part.start, part.stop) for part in box]
            source[dim], target[dim] = _slice(shared, -box[dim].start), _slice(shared, done - wanted.start)
            part = checkpoint.read(name, tuple(source[len(box) - len(checkpoint.shape(name)) :]), dtype, device)
            if part.numel() == prod(shape):  # The usual case, which needs no second copy.
                return part.view(shape)
            result = part.new_empty(shape) if result is None else result
            result[tuple(target)] = part
        done += len(wanted)
    assert result is not None
    return result


def _slice(part: range, offset: int) -> slice:
    return slice(part.start + offset, part.stop + offset)


def _dtype_of(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    """A model can name tensors that stay float32: some in place of float16 only, and some in place of bfloat16 too."""
    kept = [*(model._keep_in_fp32_modules_strict or ())] if dtype in (torch.float16, torch.bfloat16) else []
    kept += (model._keep_in_fp32_modules or ()) if dtype is torch.float16 else ()
    return torch.float32 if any(re.search(pattern.replace("*", ".*"), name) for pattern in kept) else dtype
