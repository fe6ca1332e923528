"""How processors and stopping rules learn a request's tokens: a step at a time, so that none rereads the past."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

from torch import Tensor

FinishReason = Literal["length", "eos_token", "stop_sequence"]
State = TypeVar("State")


class Step(NamedTuple):
    """The newest token of each row. A row that has finished gets padding."""

    token_ids: list[int]
    # For beams, the row of the previous step that each row continues. Otherwise every row continues itself.
    parents: list[int] | None = None

    def inherited(self, states: list[State]) -> list[State]:
        """For each row, what its parent had. Siblings get the same object."""
        return states if self.parents is None else [states[parent] for parent in self.parents]


class Process(ABC):
    """Changes the scores of a request's rows. Each step calls `apply`, and then `follow` with the chosen tokens."""

    @abstractmethod
    def apply(self, scores: Tensor) -> None:
        """Change `scores` in place. A step that ran out of memory asks again, so this must remember nothing."""

    @abstractmethod
    def follow(self, step: Step) -> None:
        """Take note of the tokens with which the rows go on."""


class ProcessRecipe(ABC):
    """What the package's own code may put among a request's logits processors, to have a `Process` run there."""

    @abstractmethod
    def start(self, prompts: list[list[int]], rows_per_prompt: int) -> Process: ...


# Says why each row of a step ends, if it does. It also gets the scores kept so far, if any. In beam search the rows are
# the candidates, so their parents are places among the candidates of the previous call.
Stop = Callable[[Step, list[Tensor] | None], list[FinishReason | None]]
