"""One `generate()` call on the engine: from its padded inputs to requests, and from those to stock's outputs."""

from collections import deque
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from hf_paged.decoding.beam_search import BeamSearch
from hf_paged.decoding.grammar.matching import Grammar
from hf_paged.decoding.strategy import Prompt
from hf_paged.distributed.shard import shard_of
from hf_paged.engine.engine import Engine
from hf_paged.engine.request_state import RequestState, TooLarge
from hf_paged.models.attention import CACHE_ARGUMENTS
from hf_paged.models.errors import Unsupported
from hf_paged.patching.adapter_names import names_by_prompt
from hf_paged.patching.batch_view import BatchView
from hf_paged.patching.constraints import warn_if_cut_short
from hf_paged.patching.hidden_states import padded_hidden_states, with_earlier_tokens
from hf_paged.patching.request_builder import RequestBuilder
from hf_paged.patching.stock_cache import StockCache

_HONOURED_ARGUMENTS = {
    *CACHE_ARGUMENTS,
    *("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", "streamer", "tokenizer"),
    "inputs_tensor",
    *("assistant_model", "assistant_tokenizer"),
    "output_hidden_states",
}
_CACHE_FIELD = next(name for name in CACHE_ARGUMENTS if name in GenerateDecoderOnlyOutput.__dataclass_fields__)
_IDLE_IF_FALSE = ("synced_gpus", "output_attentions")
# Processors of images and text pass these for text alone too, as zeros.
_MODALITY_ARGUMENTS = ("token_type_ids", "mm_token_type_ids")


class PaddedCall:
    """Raises `Unsupported` before any work if stock must take the call."""

    def __init__(
        self,
        engine: Engine,
        builder: RequestBuilder,
        input_ids: Tensor,
        arguments: dict[str, Any],
        grammars: list[Grammar | None],
    ) -> None:
        _check_arguments(arguments, engine.model.config)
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
        self._embeddings, self._repeats = arguments.get("inputs_embeds"), repeats
        self._mask = _checked_mask(input_ids, arguments, repeats)
        prompts, prompt_ids = _unpad(input_ids, self._embeddings, self._mask, repeats), input_ids[::repeats]
        for prompt, name in zip(prompts, names_by_prompt(engine.model, len(prompts), repeats) or (), strict=False):
            prompt.adapter = name
        for prompt, grammar in zip(prompts, grammars, strict=False):
            prompt.grammar = grammar
        self._grammars = grammars
        self._cache = self._stock_cache(next((arguments[name] for name in CACHE_ARGUMENTS if name in arguments), None))
        self._keeps_hidden_states = config.return_dict_in_generate and config.output_hidden_states
        if self._keeps_hidden_states and shard_of(engine.model):
            raise Unsupported("only rank 0 would get output_hidden_states; leave it out")
        self._check_recomputing()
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
            if self._builder.config.prompt_lookup_num_tokens is None and not self._builder.assistant:
                self._streamer.put(torch.tensor(self._unstreamed.popleft(), device="cpu"))
            else:  # Stock hands over all the tokens that a step has confirmed, as one row.
                tokens = [self._unstreamed.popleft()[0] for _ in range(len(self._unstreamed))]
                self._streamer.put(torch.tensor([tokens], device="cpu"))
        except Exception:
            if shard_of(self._engine.model):  # The other ranks' streamers may not have raised, and they await the rest.
                self._engine.wait(lambda: request.is_done, [request])
            raise

    def _check_recomputing(self) -> None:
        """Stock computes earlier tokens again with `use_cache=False`, and when Phi-3 restarts. That can show."""
        config, model = self._builder.config, self._builder.snapshot.model
        lengths, scaling = self._mask.sum(1).tolist(), model.rope_scaling
        more = self._builder.max_new_tokens - 1
        changes_rope = scaling and any(scaling.regime(length) != scaling.regime(length + more) for length in lengths)
        if changes_rope and not (config.use_cache or model.restart_length):
            raise Unsupported("with use_cache=False this model's RoPE changes for earlier tokens too; set it to True")
        if self._keeps_hidden_states and changes_rope and model.restart_length:
            raise Unsupported(f"this model's hidden states start over at {model.restart_length} tokens; ask for fewer")
        if self._keeps_hidden_states and not config.use_cache and config.num_beams > 1:
            raise Unsupported("with use_cache=False each beam repeats its earlier hidden states; set it to True")

    def _stock_cache(self, cache: Any) -> StockCache | None:
        """None if nobody will see the cache."""
        builder, is_callers = self._builder, getattr(cache, "_is_user_defined", False)
        if is_callers and (shard_of(self._engine.model) or not builder.config.use_cache):
            raise Unsupported("the caller's own cache comes with use_cache=False or a sharded model; leave it out")
        is_returned = builder.config.return_dict_in_generate and builder.config.use_cache
        if not (is_callers or is_returned) or shard_of(self._engine.model):  # A rank has only its own heads.
            return None
        return StockCache(builder.snapshot, cache, self._mask, self._repeats, builder.max_new_tokens)

    def _request(self, view: BatchView, seed: int | None) -> RequestState:
        on_step = None if self._streamer is None else self._unstreamed.append
        too_many = Unsupported(
            "a streamer or a caller's processors or criteria need all rows in the pool at once, and they might not "
            "fit; pass fewer rows, or raise cache_memory"
        )
        try:
            request = self._builder.build(view, seed, self._pad_id, on_step=on_step)
        except TooLarge:
            if self.is_lockstep:
                raise too_many from None
            raise
        if len(view.prompts) > 1 and request.max_blocks > request.snapshot.limits.num_blocks:
            raise too_many
        if self._cache:
            self._cache.attach(request)
        if self._keeps_hidden_states:
            request.keep_hidden_states()
        return request

    def _outputs(self) -> Any:
        config, eos_ids = self._builder.config, self._builder.eos_ids
        rows = [row for request in self._requests for row in request.strategy.outputs]
        per_prompt = config.num_return_sequences
        constrained = [row for index, row in enumerate(rows) if self._grammars and self._grammars[index // per_prompt]]
        warn_if_cut_short(row.finish_reason == "eos_token" for row in constrained)
        prompt_rows, fill = self._input_ids, self._pad_id or 0
        if is_beams := config.num_beams > 1:
            prompt_rows = prompt_rows[:: config.num_beams].repeat_interleave(config.num_return_sequences, dim=0)
            fill = (self._pad_id or eos_ids[0]) if eos_ids else -1
        new_tokens = self._table([row.new_tokens() for row in rows], fill)
        sequences = torch.cat((prompt_rows, new_tokens), dim=1)
        cache = None
        if self._cache:
            cache = self._cache.filled(self._engine, self._requests, self._fed(new_tokens), self._embeddings)
        if is_beams and cache is not None:
            cache.reorder_cache(self._last_parents())
        if not config.return_dict_in_generate:
            return sequences
        fields = {
            "sequences": sequences,
            "scores": self._by_step([request.strategy.scores for request in self._requests]),
            "logits": self._by_step([request.strategy.logits for request in self._requests]),
            _CACHE_FIELD: cache,
        }
        if self._keeps_hidden_states:
            uncached = self._mask[:, self._cache.past_len if self._cache else 0 :]
            steps = padded_hidden_states(self._requests, uncached, self._repeats)
            fields["hidden_states"] = steps if config.use_cache else with_earlier_tokens(steps)
        if not is_beams:
            return GenerateDecoderOnlyOutput(**fields)
        totals = sequences.new_tensor([row.score for row in rows], dtype=torch.float32)
        return GenerateBeamDecoderOnlyOutput(
            **fields,
            sequences_scores=totals if config.output_scores else None,
            beam_indices=self._table([row.beam_indices for row in rows], -1).int(),
        )

    def _fed(self, new_tokens: Tensor) -> Tensor:
        """What stock's cache would hold for each row: its prompt, and all new tokens but the last."""
        if self._builder.config.num_beams > 1:  # Not the beams that are returned, but those that were still running.
            fill = max(0, self._pad_id or 0)
            beams = [tokens for request in self._requests for tokens in _running_beams(request)]
            new_tokens = self._table([[*tokens, fill] for tokens in beams], fill)
        prompts = self._input_ids if self._embeddings is None else self._input_ids.new_zeros(self._mask.shape)
        return torch.cat((prompts, new_tokens[:, :-1]), dim=1)

    def _last_parents(self) -> Tensor:
        parents: list[int] = []
        for request in self._requests:
            assert isinstance(request.strategy, BeamSearch)
            parents += (request.strategy.last_parents() + len(parents)).tolist()
        return self._input_ids.new_tensor(parents, dtype=torch.int64)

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


def _running_beams(request: RequestState) -> list[list[int]]:
    """The new tokens that each beam had when the last step began."""
    strategy = request.strategy
    count, sources = strategy.num_steps - 1, strategy.sources
    return [(tokens := request.sequences[source].tokens)[len(tokens) - count :].tolist() for source in sources]


def _check_arguments(arguments: dict[str, Any], config: Any) -> None:
    for name, value in arguments.items():
        if name in _HONOURED_ARGUMENTS or value is None or (value is False and name in _IDLE_IF_FALSE):
            continue
        is_empty = name == "mm_encoder_outputs" and all(part is None for part in value.values())
        is_all_text = name in _MODALITY_ARGUMENTS and config.get_text_config() is not config and not value.any()
        if not (is_empty or is_all_text):
            raise Unsupported(f"the engine does not take `{name}`; it serves calls with text alone")


def _checked_mask(input_ids: Tensor, arguments: dict[str, Any], repeats: int) -> Tensor:
    """Which of the inputs' places hold tokens, on the host."""
    embeddings, mask, positions = (arguments.get(name) for name in ("inputs_embeds", "attention_mask", "position_ids"))
    shape = (input_ids if embeddings is None else embeddings).shape[:2]
    # Stock drops a mask that hides nothing, and then only the positions show how wide it was.
    if (mask is not None and mask.shape != shape) or (positions is not None and positions.shape[-1] > shape[1]):
        raise Unsupported("attention_mask does not have the shape of the inputs; pass all tokens, cached ones too")
    mask = torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
    if empty := (~mask.any(dim=1)).nonzero().flatten().tolist():
        raise ValueError(f"the prompt in row {empty[0] // repeats} is empty (0 unmasked tokens); give at least 1")
    if not mask[:, -1].all():
        raise Unsupported("the batch is padded on the right; set tokenizer.padding_side = 'left'")
    # A model with an image tower may count along several axes, which agree for text.
    if positions is not None and (
        positions.shape[-2:] not in (shape, (1, shape[1])) or ((positions.cpu() != mask.cumsum(1) - 1) & mask).any()
    ):
        raise Unsupported("position_ids do not count the tokens from 0; leave them out")
    return mask


def _unpad(input_ids: Tensor, embeddings: Tensor | None, mask: Tensor, repeats: int) -> list[Prompt]:
    """Stock has repeated each row for its beams or samples."""
    prompts = []
    for index, (ids, kept) in enumerate(zip(input_ids[::repeats].cpu(), mask[::repeats], strict=True)):
        given = None if embeddings is None else embeddings[index * repeats][kept]
        prompts.append(Prompt((ids[kept] if ids.shape == kept.shape else ids).tolist(), given, index))
    return prompts
