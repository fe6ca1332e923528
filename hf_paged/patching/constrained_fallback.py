"""Holding stock's decoding loops to a call's constraints."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from hf_paged.decoding.grammar.masks import allows, apply_masks
from hf_paged.decoding.grammar.matching import Grammar, Position, dead_end
from hf_paged.patching.constraints import warn_if_cut_short
from hf_paged.patching.loop_call import LoopCall


def run_constrained(loop: Callable[..., Any], call: LoopCall) -> Any:
    grammars, processors, width = call.grammars, call.processors, call.input_ids.shape[1]
    stages = LogitsProcessorList([_GrammarProcessor(grammars, width)])
    stages += processors if type(processors).__call__ is LogitsProcessorList.__call__ else [processors]
    outputs = loop(call.input_ids, stages, call.criteria, call.config, **call.arguments)
    rows = getattr(outputs, "sequences", outputs)[:, width:].tolist()
    # Stock picks some token even if all are banned, and returns as many beams as were asked for, whatever they hold.
    per_prompt = len(rows) // len(grammars)
    endings = [
        _is_whole(grammar, row, call.config)
        for index, row in enumerate(rows)
        if (grammar := grammars[index // per_prompt])
    ]
    warn_if_cut_short(endings)
    return outputs


class _GrammarProcessor(LogitsProcessor):
    """Finds each row's position by its tokens, since beams change places and wrong guesses are taken back."""

    def __init__(self, grammars: list[Grammar | None], width: int) -> None:
        self._grammars = grammars
        self._width = width
        self._known: dict[tuple[Grammar, tuple[int, ...]], Position | None] = {}  # The last call's.

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        per_prompt, found, masks = len(input_ids) // len(self._grammars), {}, []
        for row, tokens in enumerate(input_ids[:, self._width :].tolist()):
            position = None
            if grammar := self._grammars[row // per_prompt]:
                position = found[grammar, tuple(tokens)] = self._position(grammar, tuple(tokens))
            masks.append(position.mask if position else None)
        self._known, scores = found, scores.clone()
        apply_masks(scores, masks)
        return scores

    def _position(self, grammar: Grammar, tokens: tuple[int, ...]) -> Position | None:
        if (grammar, tokens[:-1]) not in self._known:
            return _after(Position(grammar), tokens)
        parent = self._known[grammar, tokens[:-1]]
        return parent and _after(parent.fork(), tokens[-1:])


def _after(position: Position, tokens: tuple[int, ...]) -> Position | None:
    for token_id in tokens:
        if not allows(position.mask, token_id):
            return None
        position.advance(token_id)
    return position


def _is_whole(grammar: Grammar, row: list[int], config: Any) -> bool:
    """Raises if the row has left its grammar. Padding follows a stop string, and the end of a short beam."""
    pad = config._pad_token_tensor
    end = next((place for place, token_id in enumerate(row) if token_id in grammar.eos_ids), len(row))
    while end and pad is not None and row[end - 1] == int(pad.flatten()[0]):
        end -= 1
    if (position := _after(Position(grammar), tuple(row[:end]))) is None:
        raise dead_end()
    return end < len(row) and position.is_complete()
