"""Stock's cache around a call on the engine: a caller's is read into the pool, and the final one is filled from it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_paged.decoding.sampler import Sampler
from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.decoding.strategy import Prompt
from hf_paged.engine.engine import Engine
from hf_paged.engine.extras import FinalKeys
from hf_paged.engine.request_state import RequestState, TooLarge
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.models.errors import Unsupported
from hf_paged.runner.kv_cache import KeysAndValues

_WITHOUT = "pass the whole conversation and no cache"


class StockCache:
    """`cache` is the caller's, or the empty one that stock has made. `mask` is `[rows, width]`, on the host, and has
    each prompt's row `repeats` times. Raises `Unsupported` for a caller's cache that the engine cannot read."""

    def __init__(self, snapshot: ModelSnapshot, cache: Any, mask: Tensor, repeats: int, max_new_tokens: int) -> None:
        self._snapshot, self._cache, self._mask, self._repeats = snapshot, cache, mask, repeats
        self._layers = snapshot.model.spec.stock_layers
        self.past_len = 0
        self._pasts: list[KeysAndValues] = []  # For each prompt.
        if getattr(cache, "_is_user_defined", False):
            self._read_callers(max_new_tokens)

    def attach(self, request: RequestState) -> None:
        if self._layers is not None:
            request.final_keys = FinalKeys()
        if self._pasts:
            request.start_from([self._pasts[prompt.index] for prompt in request.strategy.prompts])

    def filled(self, engine: Engine, requests: list[RequestState], fed: Tensor, embeddings: Tensor | None) -> Any:
        """The cache as stock would leave it. `fed` has, for each row, all that stock would have fed the model: the
        padded prompt, with placeholders for `embeddings`, and then all new tokens but the last."""
        num_new = fed.shape[1] - self._mask.shape[1]
        if self._layers is not None and self._cache is not None:
            rows = [
                request.final_keys.rows.pop(row)
                for request in requests
                if request.final_keys
                for row in range(request.width)
            ]
            try:
                self._append(self._with_tails(engine, rows, fed[:, fed.shape[1] - num_new :].tolist()), num_new)
                return self._cache
            except TooLarge:
                pass
        return self._computed_by_stock(fed, embeddings)

    def _read_callers(self, max_new_tokens: int) -> None:
        cache, model, width = self._cache, self._snapshot.model, self._mask.shape[1]
        if type(cache) is not DynamicCache or getattr(cache, "offloading", False):
            raise Unsupported(
                f"the caller's own cache is a {type(cache).__name__}, or offloads; pass a plain DynamicCache"
            )
        if not any(
            getattr(x, "is_initialized", False) or any(getattr(x, "has_previous_state", {}).values())
            for x in cache.layers
        ):
            return
        if self._layers is None:
            raise Unsupported(
                f"the caller's own cache holds states or latents, which the engine cannot read; {_WITHOUT}"
            )
        self.past_len = past_len = int(cache.get_seq_length())
        if not past_len:
            return
        layers = [cache.layers[index] for index in self._layers if index < len(cache.layers)]
        is_plain = all(
            type(x) in (DynamicLayer, DynamicSlidingWindowLayer) and x.get_seq_length() == past_len for x in layers
        )
        shapes = [(*x.keys.shape[:2], x.keys.shape[3], x.values.shape[3]) for x in layers] if is_plain else []
        if past_len >= width or shapes != [(len(self._mask), *x.shape[1:]) for x in model.spec.layers]:
            raise Unsupported(f"the caller's own cache does not hold just a start of each row; {_WITHOUT}")
        if model.restart_length and past_len < model.restart_length < width + max_new_tokens:
            raise Unsupported(f"this model drops the caller's own cache at {model.restart_length} tokens; {_WITHOUT}")
        has_holes = (self._mask[:, :-1] & ~self._mask[:, 1:]).any()
        if has_holes and any(layer.keys.shape[2] < past_len for layer in layers):
            raise Unsupported(f"masked tokens take up room in the window of the caller's own cache; {_WITHOUT}")
        tensors = [x for layer in layers for x in (layer.keys, layer.values)] if self._repeats > 1 else []
        if not all(_is_repeated(x, self._repeats) for x in tensors):
            raise Unsupported(f"the caller's own cache differs between the beams or samples of a prompt; {_WITHOUT}")
        for row in range(0, len(self._mask), self._repeats):
            columns = self._mask[row, :past_len].nonzero().flatten()
            self._pasts.append(
                [
                    (_unpadded(x.keys[row], columns, past_len), _unpadded(x.values[row], columns, past_len))
                    for x in layers
                ]
            )

    def _with_tails(
        self, engine: Engine, rows: list[tuple[list[int], KeysAndValues]], new_tokens: list[list[int]]
    ) -> list[tuple[int, KeysAndValues]]:
        """For each row, how many tokens it has and the keys of the last of those.

        Stock goes on feeding a row that has ended: its last token, and then padding. Those are computed here.
        """
        tails, snapshot = {}, engine.snapshot(self._snapshot)
        for row, (tokens, layers) in enumerate(rows):
            tail = new_tokens[row][len(tokens) - int(self._mask[row].sum()) :]
            if tail and all(0 <= token_id < snapshot.model.vocab_size for token_id in tail):
                tails[row] = request = RequestState(snapshot, Sampler([Prompt(tokens + tail)], SamplingParams()))
                request.final_keys = FinalKeys()
                earlier = self._pasts[row // self._repeats] if self._pasts else []
                request.start_from([_joined(earlier, layers, len(tokens))])
        with engine.submitted(list(tails.values())):
            for row, request in tails.items():
                engine.wait_for(request)
                assert request.final_keys
                tokens, layers = request.final_keys.rows[0]
                rows[row] = (
                    tokens,
                    _joined(rows[row][1], layers, len(rows[row][1][0][0]) + len(tokens) - len(rows[row][0])),
                )
        return [(len(tokens), layers) for tokens, layers in rows]

    def _append(self, rows: list[tuple[int, KeysAndValues]], num_new: int) -> None:
        """Padding gets zeros, and so do the tokens that a window has left behind. No layer will look at either."""
        assert self._layers is not None
        mask, columns = pad(self._mask, (0, num_new), value=True), []
        for kept, (end, layers) in zip(mask, rows, strict=True):
            columns.append(kept.nonzero().flatten()[end - len(layers[0][0]) : end] - self.past_len)
        for index in self._layers:
            pairs = [layers.pop(0) for _, layers in rows]  # Each layer is let go as soon as it has been copied.
            padded = [x.new_zeros(len(rows), x.shape[1], mask.shape[1] - self.past_len, x.shape[2]) for x in pairs[0]]
            for row, pair in enumerate(pairs):
                for table, part in zip(padded, pair, strict=True):
                    table[row, :, columns[row]] = part.transpose(0, 1)
            self._cache.update(*padded, index)

    def _computed_by_stock(self, fed: Tensor, embeddings: Tensor | None) -> Any:
        """For a model whose cache holds something other than the pool does: one stock forward over the final text."""
        model, width = self._snapshot.model, self._mask.shape[1]
        caller, new = model.caller, slice(self.past_len, None)
        mask = pad(self._mask, (0, fed.shape[1] - width), value=True).long().to(fed.device)
        arguments = {caller.cache_argument: self._cache, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, new]}
        if caller.keeps_rows:
            arguments["logits_to_keep"] = 1
        with model.modes():
            if embeddings is None:
                arguments["input_ids"] = fed[:, new]
            else:
                arguments["inputs_embeds"] = torch.cat((embeddings, caller.embedding(fed[:, width:])), dim=1)[:, new]
            output = model.module(**arguments, attention_mask=mask, use_cache=True, return_dict=True)
        return output.get(caller.cache_argument) if self._cache is None else self._cache


def _is_repeated(rows: Tensor, repeats: int) -> bool:
    """Up to rounding, since a batched forward may round equal rows differently."""
    groups = rows.detach().unflatten(0, (-1, repeats))
    tolerance = max(1e-4, 4 * torch.finfo(rows.dtype).eps) * groups.abs().max()
    return bool(((groups - groups[:, :1]).abs() <= tolerance).all())


def _unpadded(heads: Tensor, columns: Tensor, past_len: int) -> Tensor:
    """From `[heads, columns, features]` to `[tokens, heads, features]`. A sliding layer lacks its first columns."""
    tokens, first = heads.detach().transpose(0, 1), past_len - heads.shape[1]
    if len(columns) == len(tokens) == past_len:
        return tokens
    kept = tokens[columns[columns >= first] - first]
    return pad(kept, (0, 0, 0, 0, len(columns) - len(kept), 0))


def _joined(first: KeysAndValues, last: KeysAndValues, length: int) -> KeysAndValues:
    """`length` tokens that start with `first` and end with `last`, with zeros between."""

    def join(start: Tensor, end: Tensor) -> Tensor:
        return torch.cat((start.to(end), end.new_zeros(length - len(start) - len(end), *end.shape[1:]), end))

    first = first or [(key[:0], value[:0]) for key, value in last]
    return [(join(a[0], b[0]), join(a[1], b[1])) for a, b in zip(first, last, strict=True)]
