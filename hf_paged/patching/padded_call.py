"""One `generate()` call on the engine: from its padded inputs to requests, and from those to stock's outputs."""

from collections import deque
from contextlib import AbstractContextManager
from math import inf
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from hf_paged.decoding.strategy import Prompt
from hf_paged.distributed.shard import shard_of
from hf_paged.engine.engine import Engine
from hf_paged.engine.request_state import RequestState, TooLarge
from hf_paged.models.errors import Unsupported
from hf_paged.patching.batch_view import BatchView
from hf_paged.patching.request_builder import RequestBuilder

_CACHE_ARGUMENTS = ("cache", "past_key_values")
_HONOURED_ARGUMENTS = {
    *_CACHE_ARGUMENTS,
    *("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", "streamer", "tokenizer"),
    "inputs_tensor",
}
_IDLE_IF_FALSE = ("synced_gpus", "output_attentions", "output_hidden_states")


class PaddedCall:
    """Raises `Unsupported` before any work if stock must take the call."""

    def __init__(self, engine: Engine, builder: RequestBuilder, input_ids: Tensor, arguments: dict[str, Any]) -> None:
        _check_arguments(arguments)
        self._engine = engine
        self._builder = builder
        self._input_ids = input_ids
        self._streamer: Any = arguments.get("streamer")
        self._unstreamed: deque[list[int]] = deque()
        config, stopping = builder.config, builder.stopping
        pad = config._pad_token_tensor
        self._pad_id = int(pad.flatten()[0]) if stopping.pads_finished_rows and pad is not None else None
        self.is_lockstep = bool(
            self._streamer is not None
            or builder.processing.prepared.callers
            or stopping.has_custom
            or (stopping.called and self._pad_id is None)
        )

        repeats = max(config.num_beams, config.num_return_sequences)
        prompts, prompt_ids = _unpad(input_ids, arguments, repeats), input_ids[::repeats]
        if self.is_lockstep:
            views = [BatchView(prompts, prompt_ids)]
        else:
            views = [BatchView([prompt], prompt_ids[row : row + 1]) for row, prompt in enumerate(prompts)]
        random_state, seed = torch.get_rng_state(), builder.draw_seed()
        try:
            self._requests = [self._request(view, seed) for view in views]
        except Unsupported:
            torch.set_rng_state(random_state)  # Stock is to sample as if we had not been here.
            raise

    def submitted(self) -> AbstractContextManager[None]:
        return self._engine.submitted(self._requests)

    def refresh(self) -> None:
        self._engine.refresh(self._requests[0])

    def wait(self) -> Any:
        for request in self._requests:
            self._finish(request)
        if self._streamer is not None:
            self._streamer.end()
        return self._outputs()

    def _finish(self, request: RequestState) -> None:
        # The streamer runs on this thread and outside the steps, so a slow one holds up nobody else.
        while not request.is_done or self._unstreamed:
            self._engine.wait(lambda: request.is_done or bool(self._unstreamed), [request])
            while self._unstreamed:
                self._stream(request)
        if request.error:
            raise request.error

    def _stream(self, request: RequestState) -> None:
        try:
            self._streamer.put(torch.tensor(self._unstreamed.popleft(), device="cpu"))
        except Exception:
            if shard_of(self._engine.model):  # The other ranks' streamers may not have raised, and they await the rest.
                self._engine.wait(lambda: request.is_done, [request])
            raise

    def _request(self, view: BatchView, seed: int | None) -> RequestState:
        on_step = None if self._streamer is None else self._unstreamed.append
        try:
            return self._builder.build(view, seed, self._pad_id, on_step=on_step)
        except TooLarge:
            if self.is_lockstep:
                raise Unsupported("a streamer or a caller's processors or criteria need all rows in the pool at once, "
                                  "and they might not fit") from None  # fmt: skip
            if self._is_only_generous(view):
                raise Unsupported("at its full length a row would not fit the free memory") from None
            raise

    def _is_only_generous(self, view: BatchView) -> bool:
        """Programs often allow the model's whole context and count on an EOS. Unless the user capped the pool, they
        must go on working."""
        context = self._builder.snapshot.model.context_length or inf
        return not self._engine.config._is_sized and len(view.prompts[0]) + self._builder.max_new_tokens <= context

    def _outputs(self) -> Any:
        config, eos_ids = self._builder.config, self._builder.eos_ids
        rows = [row for request in self._requests for row in request.strategy.outputs]
        prompt_rows, fill = self._input_ids, self._pad_id or 0
        if is_beams := config.num_beams > 1:
            prompt_rows = prompt_rows[:: config.num_beams].repeat_interleave(config.num_return_sequences, dim=0)
            fill = (self._pad_id or eos_ids[0]) if eos_ids else -1
        sequences = torch.cat((prompt_rows, self._table([row.new_tokens() for row in rows], fill)), dim=1)
        if not config.return_dict_in_generate:
            return sequences
        scores = self._by_step([request.strategy.scores for request in self._requests])
        logits = self._by_step([request.strategy.logits for request in self._requests])
        if not is_beams:
            return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits)
        totals = sequences.new_tensor([row.score for row in rows], dtype=torch.float32)
        return GenerateBeamDecoderOnlyOutput(
            sequences=sequences,
            sequences_scores=totals if config.output_scores else None,
            scores=scores,
            logits=logits,
            beam_indices=self._table([row.beam_indices for row in rows], -1).int(),
        )

    def _table(self, rows: list[list[int]], fill: int) -> Tensor:
        width = max(map(len, rows))
        return torch.tensor([row + [fill] * (width - len(row)) for row in rows], device=self._input_ids.device)

    def _by_step(self, per_request: list[list[Tensor]]) -> tuple[Tensor, ...] | None:
        """Join the requests' rows, with zeros for those that had finished. The parts are let go as they are used."""
        if not per_request[0]:
            return None
        zeros, steps = torch.zeros_like(per_request[0][0]), []
        while any(per_request):
            steps.append(torch.cat([kept.pop(0) if kept else zeros for kept in per_request]).to(self._input_ids.device))
        return tuple(steps)


def _check_arguments(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name in _CACHE_ARGUMENTS and getattr(value, "_is_user_defined", False):
            raise Unsupported(f"the caller's own cache (`{name}`) must be filled in place")
        if name not in _HONOURED_ARGUMENTS and value is not None and not (value is False and name in _IDLE_IF_FALSE):
            raise Unsupported(f"the engine does not take `{name}`")


def _unpad(input_ids: Tensor, arguments: dict[str, Any], repeats: int) -> list[Prompt]:
    """Stock has repeated each row for its beams or samples."""
    embeddings, mask, positions = (arguments.get(name) for name in ("inputs_embeds", "attention_mask", "position_ids"))
    shape = (input_ids if embeddings is None else embeddings).shape[:2]
    if mask is not None and mask.shape != shape:
        raise Unsupported("attention_mask does not have the shape of the inputs")
    mask = torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
    if empty := (~mask.any(dim=1)).nonzero().flatten().tolist():
        raise ValueError(f"the prompt in row {empty[0] // repeats} is empty (0 unmasked tokens); give at least 1")
    if not mask[:, -1].all():
        raise Unsupported("the batch is padded on the right; set tokenizer.padding_side = 'left'")
    if positions is not None and (
        positions.shape not in (shape, (1, shape[1])) or ((positions.cpu() != mask.cumsum(1) - 1) & mask).any()
    ):
        raise Unsupported("position_ids do not count the tokens from 0")
    prompts = []
    for index, (ids, kept) in enumerate(zip(input_ids[::repeats].cpu(), mask[::repeats], strict=True)):
        given = None if embeddings is None else embeddings[index * repeats][kept]
        prompts.append(Prompt((ids[kept] if ids.shape == kept.shape else ids).tolist(), given, index))
    return prompts
