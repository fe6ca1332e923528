"""Answering tasks with one copy of the model, in its continuous batch."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from hf_paged.chat import ChatTemplate
from hf_paged.engine.request import BadRequest, Details
from hf_paged.engine.request_state import RequestState
from hf_paged.models.errors import Unsupported
from hf_paged.rows.answer import ADDED_TO_BATCH_ROW, Answer, added_columns
from hf_paged.rows.batch_question import BatchQuestion
from hf_paged.rows.no_effect import NoEffect
from hf_paged.rows.ordering import Findings, room_in
from hf_paged.rows.question import PlainQuestion, Question, refuse_chat
from hf_paged.rows.row import JobError, RowFailed
from hf_paged.rows.task import Instructions, Task

_REMEMBERED_CHECKS = 1 << 14


class _Submission(ExitStack):
    """Requests that entered the engine together. Closing it aborts those that are unfinished."""

    def __init__(self, num_running: int) -> None:
        super().__init__()
        self.num_running = num_running


class Answerer:
    """It is one of `ordering.Workers`."""

    def __init__(self, model: Any, tokenizer: Any, instructions: Instructions, model_name: str) -> None:
        if instructions.system and not tokenizer.chat_template:
            raise JobError(
                f"{instructions.spell('system')} needs a chat template, and this model has none. "
                f"Use a chat model, or put the text in a {instructions.spell('template')}"
            )
        self._engine, self._defaults = model.engine, model.generation_config
        self._tokenizer, self._instructions, self._model_name = tokenizer, instructions, model_name
        try:
            paged = self._engine.snapshot().model
        except Unsupported as obstacle:
            raise JobError(f"the engine cannot serve this model: {obstacle}") from obstacle
        except ValueError as error:
            raise JobError(str(error)) from error
        self.capacity = 2 * self._engine.config.max_sequences
        self.dtype = str(model.dtype).removeprefix("torch.")
        self.backend = self._engine.stats().backend
        # A row that ran into a table of positions would stop the job halfway, and again at every --resume.
        self._details = Details(must_fit=paged.max_positions is not None)
        self._vocab_size = paged.num_logits
        self._chat_template = ChatTemplate(tokenizer)
        self._no_effect = NoEffect(instructions, self._defaults)
        self._added: dict[str, None] = {}
        self._passed: set[int] = set()
        self._running: dict[RequestState, tuple[int, Question, _Submission]] = {}
        self._ended: deque[RequestState] = deque()

    def check(self, tasks: list[Task]) -> None:
        """The engine's verdict depends on a prompt only through its length and the range of its ids, so it is asked
        about the first row of each kind."""
        unchecked: dict[int, Question] = {}
        for task in tasks:
            question = self._question(task)
            self._no_effect.see(task, question.shows_tools if isinstance(question, PlainQuestion) else None)
            self._added |= dict.fromkeys(ADDED_TO_BATCH_ROW if task.body else self.columns_for(task.settings))
            if (kind := self._kind(question)) not in self._passed:
                unchecked.setdefault(kind, question)
        self._prepare(list(unchecked.values()))
        if len(self._passed) > _REMEMBERED_CHECKS:
            self._passed.clear()
        self._passed.update(unchecked)

    def findings(self) -> Findings:
        order = [*added_columns(has_beams=True, has_several=True), *ADDED_TO_BATCH_ROW]
        return Findings(self._no_effect.warnings(), [name for name in order if name in self._added])

    def columns_for(self, settings: dict[str, Any]) -> list[str]:
        beams, several = (
            (settings.get(name, getattr(self._defaults, name)) or 1) > 1
            for name in ("num_beams", "num_return_sequences")
        )
        return added_columns(beams, several)

    def room(self) -> int:
        return room_in(self.capacity, len(self._running))

    def add(self, tasks: list[tuple[int, Task]]) -> None:
        self._submit([(number, self._question(task)) for number, task in tasks])

    def next_done(self) -> tuple[int, Answer | JobError]:
        while True:
            self.run_until(lambda: False)
            state = self._ended.popleft()
            number, question, submission = self._running.pop(state)
            submission.num_running -= 1
            if not submission.num_running:
                submission.close()
            if error := state.error:
                return number, RowFailed(f"{question.task.place}: generation failed ({type(error).__name__}: {error})")
            if isinstance(outcome := question.read(state), Answer):
                return number, outcome
            self._submit([(number, outcome)])

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def run_until(self, is_satisfied: Callable[[], bool]) -> bool:
        """Also stops once a request has ended, and returns whether one has."""
        self._engine.wait(lambda: bool(self._ended) or is_satisfied(), self._running)
        return bool(self._ended)

    def close(self) -> None:
        """Drops the tasks that are in work. Others may be added afterwards."""
        for _, _, submission in self._running.values():
            submission.close()
        self._running.clear()
        self._ended.clear()

    def _question(self, task: Task) -> Question:
        if task.body is None:
            return PlainQuestion(task, self._tokenizer, self._instructions, self._details)
        refuse_chat(task, self._tokenizer, self._instructions)
        return BatchQuestion(task, self._chat_template, self._details, self._vocab_size, self._model_name)

    def _kind(self, question: Question) -> int:
        prompt, request = question.prompt, question.request
        is_in_range = bool(prompt) and min(prompt) >= 0 and max(prompt) < self._vocab_size
        return hash((len(prompt) if is_in_range else tuple(prompt), request.details.top_n, repr(request.fields)))

    def _prepare(self, questions: list[Question]) -> list[RequestState]:
        try:
            return self._engine.prepare([question.request for question in questions]) if questions else []
        except BadRequest as refusal:
            raise questions[refusal.index].task.error(refusal.reason) from refusal

    def _submit(self, questions: list[tuple[int, Question]]) -> None:
        states, submission = self._prepare([question for _, question in questions]), _Submission(len(questions))
        for state, (number, question) in zip(states, questions, strict=True):
            state.on_progress = partial(self._note_progress, state)
            self._running[state] = number, question, submission
        submission.enter_context(self._engine.submitted(states))

    def _note_progress(self, state: RequestState) -> None:
        if state.is_done:
            state.on_progress = None  # A request may report its end twice.
            self._ended.append(state)
