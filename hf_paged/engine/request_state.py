"""The engine's one record of a request."""

from collections.abc import Callable
from hashlib import sha256
from os import urandom

from hf_paged.decoding.ngram_drafter import NGramDrafter
from hf_paged.decoding.prompt_lookup import PromptLookup
from hf_paged.decoding.scoring import Targets, TokenScores
from hf_paged.decoding.strategy import DecodingStrategy
from hf_paged.engine.extras import FinalKeys, HiddenStates
from hf_paged.engine.scoring import recall_scores
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.runner.admission import admit_unfused
from hf_paged.runner.assistant import Assistant
from hf_paged.runner.kv_cache import KeysAndValues
from hf_paged.scheduling.block_pool import BlockPool
from hf_paged.scheduling.output import blocks_in_window, blocks_needed
from hf_paged.scheduling.sequence import Sequence, SequenceGroup, Status

Drafter = NGramDrafter | PromptLookup | Assistant
_DONE = (Status.FINISHED, Status.ABORTED, Status.FAILED)


class TooLarge(ValueError):
    """The work could never fit the pool."""


class RequestState(SequenceGroup):
    """Making one checks the request. The thread that holds the step lock writes it, and any other may read it."""

    def __init__(
        self,
        snapshot: ModelSnapshot,
        strategy: DecodingStrategy,
        drafter: Drafter | None = None,
        must_fit: bool = False,
    ) -> None:
        prompts, limits, params = strategy.prompts, snapshot.limits, strategy.params
        model, max_new_tokens = snapshot.model, params.max_new_tokens
        # Programs allow any number of tokens and count on an EOS. So unless it `must_fit` at its full length, a
        # request is refused only for what it is certain to need.
        may_stop = (params.eos_ids or params.stop) and not must_fit
        num_certain = min(max_new_tokens, params.min_new_tokens + 1) if may_stop else max_new_tokens
        sequences = []
        for index, prompt in enumerate(prompts):
            model.check_prompt(prompt.token_ids, prompt.embeddings, max_new_tokens, num_certain)
            # Embeddings' tokens only hold places, and say nothing of what the blocks contain.
            shares_blocks = limits.prefix_caching and prompt.embeddings is None
            sequences.append(Sequence(prompt.tokens, snapshot.namespace if shares_blocks else urandom(16), index))
            if prompt.adapter is not None:
                model.lora.check_choice(prompt.adapter)
                sequences[-1].adapter = prompt.adapter
                sequences[-1].extend_namespace(sha256(prompt.adapter.encode()).digest())
        super().__init__(sequences, len(strategy.sources))
        self.snapshot = snapshot
        self.strategy = strategy
        if (needed := self.blocks_for(num_certain)) > limits.num_blocks:
            raise TooLarge(
                f"{sum(map(len, prompts))} prompt tokens and {num_certain} new ones for each of "
                f"{self.width} sequence(s) need {needed} blocks of {limits.block_size} tokens, but "
                f"the cache has {limits.num_blocks}. Ask for fewer tokens, or raise num_blocks or cache_memory"
            )
        self.max_blocks = self.blocks_for(max(num_certain, min(max_new_tokens, model.context_length or 1 << 15)))
        for sequence in sequences:
            self.begin_prefill(sequence)
        self.drafter = None if limits.has_states else drafter  # A wrong guess could not be taken out of a state.
        self.runs_callers_code = False  # Whether recording a step does, and so might change the model for the next.
        self.hidden_states: HiddenStates | None = None
        self.final_keys: FinalKeys | None = None
        self.has_embeddings = any(prompt.embeddings is not None for prompt in prompts)
        self.token_scores: TokenScores | None = None
        self.num_steps = 0  # Set after the strategy's own count, so that a reader sees whole steps only.
        self.num_guessed = 0  # How many of its tokens a draft had right.
        self.error: BaseException | None = None
        self.on_progress: Callable[[], None] | None = None  # Called after each of its steps, and at its end.
        self.on_end: Callable[[], None] | None = None

    @property
    def is_done(self) -> bool:
        return self.status in _DONE

    def blocks_for(self, num_new_tokens: int) -> int:
        """The most that it holds at once on the way to that many tokens."""
        limits, strategy = self.snapshot.limits, self.strategy
        rows, size = strategy.rows_per_prompt, limits.block_size
        whole = sum(blocks_needed(len(prompt), num_new_tokens, rows, size) for prompt in strategy.prompts)
        return min(whole, self.width * blocks_in_window(limits.window, size)) if limits.window else whole

    def room_for_draft(self) -> int:
        """How many tokens of a lone sequence could follow the one that the next step chooses."""
        room = self.strategy.params.max_new_tokens - self.strategy.num_steps - 1
        if max_positions := self.snapshot.model.max_positions:
            return min(room, max_positions - len(self.sequences[0].tokens))
        return room

    def keep_hidden_states(self) -> None:
        admit_unfused(self.snapshot.model, self.snapshot.limits.block_size)
        self.hidden_states, self.drafter = HiddenStates(), None
        for sequence in self.sequences:  # Tokens that were found in the cache would have none.
            sequence.extend_namespace(urandom(16))

    def score_prompt(self, top_n: int) -> None:
        (sequence,) = self.sequences
        self.token_scores = TokenScores(len(sequence.tokens) - 1, top_n, [[Targets(0, sequence.tokens[1:], 0)]])
        self.is_scored, sequence.first_scored = True, 0

    def recall_scores(self, pool: BlockPool) -> bytes | None:
        if self.token_scores and self.chooses_tokens:
            return recall_scores(self.sequences[0], self.token_scores, pool, self.snapshot.limits.block_size)
        return None

    def start_from(self, pasts: list[KeysAndValues]) -> None:
        """Take each prompt's first keys and values from the caller. They need not be what its tokens would give."""
        for sequence, past in zip(self.sequences, pasts, strict=True):
            sequence.past, sequence.past_len = past, len(past[0][0])
            sequence.extend_namespace(urandom(16))

    def begin_prefill(self, sequence: Sequence, length: int = 0) -> None:
        """Some kinds of RoPE make a token's keys depend on the length of the prompt, so only like prompts may share."""
        model, strategy = self.snapshot.model, self.strategy
        sequence.prefill_len = length or len(sequence.tokens)
        if model.rope_scaling and (regime := model.rope_scaling.regime(sequence.prefill_len)):
            sequence.extend_namespace(b"/%d" % regime)
        # No step follows the last token, one past the model's positions, or one that makes the sequence start over.
        end = len(strategy.prompts[sequence.prompt_index]) + strategy.params.max_new_tokens - 1
        if model.restart_length and len(sequence.tokens) < model.restart_length:
            end = min(end, model.restart_length - 1)
        sequence.ahead_end = min(end, model.max_positions or end)

    def move_to(self, snapshot: ModelSnapshot) -> None:
        """Go on from the tokens so far, with the model as `snapshot` found it. It fails if its adapter is gone."""
        self.snapshot = snapshot
        self.forget_blocks()
        if self.is_scored and self.chooses_tokens:  # Others will find its prompt's scores under the new weights' keys.
            self.sequences[0].first_scored = 0
        for sequence in self.sequences:
            sequence.extend_namespace(snapshot.fingerprint)
            try:
                if sequence.adapter is not None:
                    snapshot.model.lora.check_choice(sequence.adapter)
            except ValueError as error:
                self.finish(error)

    def report_step(self) -> None:
        self.num_steps = self.strategy.num_steps
        if self.on_progress:
            self.on_progress()

    def finish(self, error: BaseException | None = None, status: Status = Status.FINISHED) -> None:
        """Only the first end counts. A repeat tells the listener again, in case an interrupt kept it from hearing."""
        if not self.is_done:
            if error is None:
                self.num_steps = self.strategy.num_steps
            self.error, self.drafter = error, None
            self.status = status if error is None else Status.FAILED
        if self.on_progress:
            self.on_progress()
        if self.on_end:
            self.on_end()
