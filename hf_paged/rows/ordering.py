"""Keeping the batch full from an input of any length, and giving the answers back in its order."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from hf_paged.rows.answer import Answer
from hf_paged.rows.row import JobError
from hf_paged.rows.task import Task

# How many rows, for each that can be in work, may pass a slow one. They wait in memory until it is done.
_LEAD = 32


@dataclass(frozen=True)
class Findings:
    """What checking the rows against the model has shown."""

    warnings: list[str]
    added_columns: list[str]


class Workers(Protocol):
    """One copy of the model, or several."""

    capacity: int  # How many rows to have in work.
    dtype: str
    backend: str

    def check(self, tasks: list[Task]) -> None:
        """Raises for the first that the model cannot take."""

    def findings(self) -> Findings: ...

    def room(self) -> int:
        """How many tasks to add now."""

    def add(self, tasks: list[tuple[int, Task]]) -> None: ...

    def next_done(self) -> tuple[int, Answer | JobError]:
        """Waits for any of the added tasks, and gives the number with which it came."""


def room_in(capacity: int, num_held: int) -> int:
    """Tasks go in by the quarter of the capacity, because each addition has a cost of its own."""
    portion = max(1, capacity // 4)
    return portion if num_held + portion <= capacity else 0


def in_order(tasks: Iterable[Task], workers: Workers) -> Iterator[tuple[Task, Answer]]:
    """A row that fails raises once all before it have been given."""
    unread = enumerate(tasks)
    owed: deque[tuple[int, Task]] = deque()
    done: dict[int, Answer | JobError] = {}
    while True:
        while len(owed) < _LEAD * workers.capacity and (more := list(islice(unread, workers.room()))):
            owed += more
            workers.add(more)
        if not owed:
            return
        number, outcome = workers.next_done()
        done[number] = outcome
        while owed and owed[0][0] in done:
            number, task = owed.popleft()
            if isinstance(outcome := done.pop(number), JobError):
                raise outcome
            yield task, outcome
