"""The unit of work: a decoder, the group of sequences that it drives, and the call that it came with."""

from collections.abc import Callable
from dataclasses import dataclass
from os import urandom

from hf_paged.cache.sequence import Sequence
from hf_paged.decoding.decoder import Decoder, Prompt
from hf_paged.decoding.prompt_lookup import PromptLookup
from hf_paged.engine.plan import Group, Limits, blocks_needed
from hf_paged.engine.runner import Runner
from hf_paged.models.bound import BoundModel, Unsupported


class TooLarge(ValueError):
    """The work could never fit the pool."""


@dataclass(frozen=True)
class Call:
    """What the requests of one call have in common."""

    model: BoundModel
    runner: Runner
    limits: Limits
    fingerprint: bytes  # Of the model when the call began.
    namespace: bytes

    def is_current(self) -> bool:
        return self.model.fingerprint() == self.fingerprint


class Job:
    """Making one checks it. The thread that runs the steps writes its state, and any other may read it."""

    def __init__(self, call: Call, decoder: Decoder, lookup: PromptLookup | None = None) -> None:
        self.call = call
        self.decoder = decoder
        self.lookup = lookup
        self.num_steps = 0  # Lags the decoder's, so that a reader sees whole steps only.
        self.is_done = False
        self.error: BaseException | None = None
        self.on_progress: Callable[[], None] | None = None

        limits, max_new_tokens = call.limits, decoder.settings.max_new_tokens
        for prompt in decoder.prompts:
            _check_prompt(prompt, max_new_tokens, call.model)
        self.max_blocks = sum(
            blocks_needed(len(prompt), max_new_tokens, decoder.rows_per_prompt, limits.block_size)
            for prompt in decoder.prompts
        )
        if self.max_blocks > limits.num_blocks:
            raise TooLarge(
                f"{sum(map(len, decoder.prompts))} prompt tokens and {max_new_tokens} new ones for each of "
                f"{len(decoder.sources)} sequence(s) need {self.max_blocks} blocks of {limits.block_size} tokens, but "
                f"the cache has {limits.num_blocks}. Ask for fewer tokens, or raise num_blocks or cache_memory"
            )
        sequences = [_first_sequence(prompt, index, call) for index, prompt in enumerate(decoder.prompts)]
        self.group = Group(sequences, len(decoder.sources))
        self.group.scores_prompt = decoder.settings.prompt_logprobs
        self.prompt_logprobs: list[float] = []
        self.has_embeddings = any(prompt.embeddings is not None for prompt in decoder.prompts)

    def move_to(self, call: Call) -> None:
        """Go on from the tokens so far, with the model as `call` found it."""
        self.call = call
        self.group.forget_blocks()
        for sequence in self.group.sequences:
            sequence.extend_namespace(call.fingerprint)

    def report_step(self) -> None:
        self.num_steps = self.decoder.num_steps
        if self.on_progress:
            self.on_progress()

    def finish(self, error: BaseException | None = None) -> None:
        if not self.is_done:
            if error is None:
                self.num_steps = self.decoder.num_steps
            self.error, self.is_done = error, True
            if self.on_progress:
                self.on_progress()


def _first_sequence(prompt: Prompt, index: int, call: Call) -> Sequence:
    if prompt.embeddings is not None:  # Its tokens only hold places, and say nothing of the blocks' contents.
        return Sequence([0] * len(prompt), urandom(16), index)
    return Sequence(prompt.token_ids, call.namespace if call.limits.prefix_caching else urandom(16), index)


def _check_prompt(prompt: Prompt, max_new_tokens: int, model: BoundModel) -> None:
    if not len(prompt):
        raise ValueError("the prompt is empty (0 tokens); give at least 1, such as the tokenizer's BOS")
    for token_id in (min(prompt.token_ids, default=0), max(prompt.token_ids, default=0)):
        if not 0 <= token_id < model.vocab_size:
            raise ValueError(
                f"token id {token_id} is outside the vocabulary of {model.vocab_size} (0 to {model.vocab_size - 1}); "
                "use the model's own tokenizer"
            )
    if prompt.embeddings is not None and prompt.embeddings.shape[1] != (width := model.embedding_width):
        raise ValueError(
            f"inputs_embeds has {prompt.embeddings.shape[1]} features, but the model's embeddings have {width}"
        )
    if (window := model.family.window) is not None and len(prompt) + max_new_tokens - 1 > window:
        raise Unsupported(f"a sequence could outgrow the model's sliding window of {window} tokens")
    max_positions = model.family.max_positions
    if max_positions is not None and len(prompt) + max_new_tokens - 1 > max_positions:  # The last token is never fed.
        raise ValueError(
            f"{len(prompt)} prompt tokens and {max_new_tokens} new ones go past the model's {max_positions} positions; "
            "shorten the prompt or lower max_new_tokens"
        )
