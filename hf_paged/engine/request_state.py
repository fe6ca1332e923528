"""The engine's one record of a request."""

from collections.abc import Callable
from os import urandom

from hf_paged.decoding.prompt_lookup import PromptLookup
from hf_paged.decoding.strategy import DecodingStrategy
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.scheduling.output import blocks_in_window, blocks_needed
from hf_paged.scheduling.sequence import Sequence, SequenceGroup, Status

_DONE = (Status.FINISHED, Status.ABORTED, Status.FAILED)


class TooLarge(ValueError):
    """The work could never fit the pool."""


class RequestState(SequenceGroup):
    """Making one checks the request. The thread that holds the step lock writes it, and any other may read it."""

    def __init__(self, snapshot: ModelSnapshot, strategy: DecodingStrategy, lookup: PromptLookup | None = None) -> None:
        prompts, limits, max_new_tokens = strategy.prompts, snapshot.limits, strategy.params.max_new_tokens
        sequences = []
        for index, prompt in enumerate(prompts):
            snapshot.model.check_prompt(prompt.token_ids, prompt.embeddings, max_new_tokens)
            # Embeddings' tokens only hold places, and say nothing of what the blocks contain.
            shares_blocks = limits.prefix_caching and prompt.embeddings is None
            sequences.append(Sequence(prompt.tokens, snapshot.namespace if shares_blocks else urandom(16), index))
        super().__init__(sequences, len(strategy.sources))
        self.max_blocks = sum(
            blocks_needed(len(prompt), max_new_tokens, strategy.rows_per_prompt, limits.block_size)
            for prompt in prompts
        )
        if limits.window:
            self.max_blocks = min(self.max_blocks, self.width * blocks_in_window(limits.window, limits.block_size))
        if self.max_blocks > limits.num_blocks:
            raise TooLarge(
                f"{sum(map(len, prompts))} prompt tokens and {max_new_tokens} new ones for each of "
                f"{self.width} sequence(s) need {self.max_blocks} blocks of {limits.block_size} tokens, but "
                f"the cache has {limits.num_blocks}. Ask for fewer tokens, or raise num_blocks or cache_memory"
            )
        self.snapshot = snapshot
        for sequence in sequences:
            self.begin_prefill(sequence)
        self.strategy = strategy
        self.lookup = lookup
        self.has_embeddings = any(prompt.embeddings is not None for prompt in prompts)
        self.scores_prompt = strategy.params.prompt_logprobs
        self.prompt_logprobs: list[float] = []
        self.num_steps = 0  # Set after the strategy's own count, so that a reader sees whole steps only.
        self.error: BaseException | None = None
        self.on_progress: Callable[[], None] | None = None

    @property
    def is_done(self) -> bool:
        return self.status in _DONE

    def begin_prefill(self, sequence: Sequence) -> None:
        """Some kinds of RoPE make a token's keys depend on the length of the prompt, so only like prompts may share."""
        sequence.prefill_len = len(sequence.tokens)
        if (scaling := self.snapshot.model.rope_scaling) and (regime := scaling.regime(sequence.prefill_len)):
            sequence.extend_namespace(b"/%d" % regime)

    def move_to(self, snapshot: ModelSnapshot) -> None:
        """Go on from the tokens so far, with the model as `snapshot` found it."""
        self.snapshot = snapshot
        self.forget_blocks()
        for sequence in self.sequences:
            sequence.extend_namespace(snapshot.fingerprint)

    def report_step(self) -> None:
        self.num_steps = self.strategy.num_steps
        if self.on_progress:
            self.on_progress()

    def finish(self, error: BaseException | None = None, status: Status = Status.FINISHED) -> None:
        """Only the first end counts. A repeat tells the listener again, in case an interrupt kept it from hearing."""
        if not self.is_done:
            if error is None:
                self.num_steps = self.strategy.num_steps
            self.error = error
            self.status = status if error is None else Status.FAILED
        if self.on_progress:
            self.on_progress()
