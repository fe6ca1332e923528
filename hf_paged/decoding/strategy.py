"""What sampling and beam search have in common. A strategy knows tokens and scores, never blocks."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from hf_paged.decoding.choice import Candidates, TokenQuery
from hf_paged.decoding.grammar.matching import Grammar, Positions
from hf_paged.decoding.sampling_params import FinishReason, SamplingParams
from hf_paged.decoding.step import Step

# A sequence that goes on: the index of the sequence that it continues, and all its tokens, the new one included.
Continuation = tuple[int, "array[int]"]


class Prompt:
    """A prompt without its padding. The model reads `embeddings`, of shape `[length, width]`, if there are any.

    `tokens` starts as the prompt, and the first continuation grows it in place. The scheduler's sequence and the
    output share that one array.
    """

    def __init__(self, token_ids: Sequence[int], embeddings: Tensor | None = None, index: int = 0) -> None:
        try:
            ids = array("i", token_ids)
        except OverflowError:
            raise ValueError(f"token id {max(token_ids, key=abs)} is outside the vocabulary of any model") from None
        self.embeddings = embeddings
        self.index = index  # Its place in the call, which picks its random streams.
        self.adapter: str | None = None  # The name of its LoRA adapter, unless that is the active one.
        self.grammar: Grammar | None = None  # What its continuations must fit.
        self.tokens = ids if embeddings is None else array("i", [0]) * len(embeddings)
        self._ids, self._num_ids, self._length = ids, len(ids), len(self.tokens)

    def __len__(self) -> int:
        return self._length

    @property
    def token_ids(self) -> list[int]:
        """The ids that the caller gave, which may be none beside embeddings."""
        return self._ids[: self._num_ids].tolist()


@dataclass
class OutputRow:
    """One continuation of a prompt."""

    tokens: "array[int]"  # The prompt's, then the new ones.
    prompt_len: int
    logprobs: list[float] = field(default_factory=list)  # Meaningful if asked for, sampled or from a beam.
    finish_reason: FinishReason | None = None
    score: float | None = None
    beam_indices: list[int] = field(default_factory=list)
    top: list[list[tuple[int, float]]] = field(default_factory=list)

    @property
    def num_new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_len

    def new_tokens(self, first_step: int = 0) -> list[int]:
        return self.tokens[self.prompt_len + first_step :].tolist()


class DecodingStrategy(ABC):
    """Continues one prompt, or several in lockstep. Each step calls `query` and then `advance`."""

    def __init__(self, prompts: list[Prompt], params: SamplingParams, rows_per_prompt: int) -> None:
        self.prompts = prompts
        self.params = params
        self.rows_per_prompt = rows_per_prompt
        self.num_steps = 0
        self.reads_logits = True  # Or follows a grammar. If it does neither, it has `query_early`.
        self.is_plain = False  # Whether it is one row that only an EOS or its length can end, and so has `append`.
        self.fixed_queries: list[TokenQuery] | None = None  # What `query` would say, if that is the same at every step.
        # For each row that is still going, the live sequence whose logits it reads. Rows start on their prompt's.
        self.sources = [index for index in range(len(prompts)) for _ in range(rows_per_prompt)]
        self.outputs: list[OutputRow] = []  # Other threads read these, so tokens are only ever appended.
        self.on_step: Callable[[list[int]], None] | None = None  # Gets each step's tokens, finished rows padded.
        self.scores: list[Tensor] = []
        self.logits: list[Tensor] = []
        self.positions: Positions | None = None  # Where each row stands in its grammar, if any prompt has one.
        if any(prompt.grammar for prompt in prompts):
            self.positions = Positions([prompts[source].grammar for source in self.sources])

    @abstractmethod
    def query(self, logits: Tensor, first_row: int) -> list[TokenQuery]:
        """Say what to pick from the `len(sources)` rows that start at `first_row`. It may rewrite those rows."""

    def query_early(self, is_ahead: bool) -> list[TokenQuery]:
        """`query` without the logits. With `is_ahead`, for the step after the one that `advance` will hear of next."""
        raise NotImplementedError

    @abstractmethod
    def advance(self, picks: list[Candidates]) -> list[Continuation]:
        """Take the answers to the queries, and return the sequences that go on: none once it has finished."""

    def append(self, token_id: int, logprob: float) -> bool:
        """`advance` before the last step, if the row goes on with this token. If not, it does nothing, and says so."""
        raise NotImplementedError

    def _keep(self, kept: list[Tensor], tensor: Tensor) -> None:
        del kept[self.num_steps :]  # A step that ran out of memory is asked again.
        kept.append(tensor.clone())

    def _judge_end(self, row: int, reason: FinishReason) -> FinishReason:
        """Under a grammar, "eos_token" promises a whole answer. But an EOS may be forced, or be ordinary text too."""
        position = self.positions and self.positions.rows[row]
        if reason != "eos_token" or not position or position.is_complete():
            return reason
        return "length" if self.num_steps >= self.params.max_new_tokens else "stop_sequence"

    def _finish_reasons(self, step: Step) -> list[FinishReason | None]:
        """Why each row of the step ends, if it does."""
        params, token_ids = self.params, step.token_ids
        at_limit: FinishReason | None = "length" if self.num_steps >= params.max_new_tokens else None
        if params.stop is None:
            if params.eos_ids.isdisjoint(token_ids):
                return [at_limit] * len(token_ids)
            return ["eos_token" if token_id in params.eos_ids else at_limit for token_id in token_ids]
        stopped = params.stop(step, self.scores if params.keep_scores else None)
        return [
            "eos_token" if token_id in params.eos_ids else reason or at_limit
            for token_id, reason in zip(token_ids, stopped, strict=True)
        ]
